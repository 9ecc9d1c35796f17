"""A hub id is fetched into the Hugging Face cache, from a stand-in for the hub on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from harness import config_beside_output, refusal, tiny_settings, train, zerotrain
from huggingface_hub import scan_cache_dir, try_to_load_from_cache
from tokenizer_kinds import save_tokenizer

COMMIT = "ab" * 20


class Handler(BaseHTTPRequestHandler):
    """As on the hub, weights lie on another host, and a small file is a redirect away."""

    def log_message(self, *_):
        pass

    def reply(self, status, headers=(), body=b"", sent=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent])

    def do_GET(self):
        hub = self.server.hub
        place, _, name = self.path.removeprefix("/acme/tiny/resolve").lstrip("/").partition("/")
        token, part = self.headers["Authorization"], self.headers["Range"]
        hub.requests.append((self.command, place, name, token, part))
        if place != "store" and hub.token and token != f"Bearer {hub.token}":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        if place not in ("main", COMMIT, "store", "small"):
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        if name in hub.lost:
            return self.reply(404)
        if not (hub.folder / name).is_file():
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        content = (hub.folder / name).read_bytes()
        if place == "small":
            return self.reply(
                200, {"ETag": f'W/"{hashlib.sha1(content).hexdigest()}"', "X-Repo-Commit": COMMIT}, content
            )
        if place != "store" and not name.endswith(".safetensors"):
            return self.reply(307, {"Location": f"/small/{name}"})
        if place != "store":
            facts = {"X-Linked-Etag": f'"{hashlib.sha256(content).hexdigest()}"', "X-Linked-Size": len(content)}
            return self.reply(302, facts | {"X-Repo-Commit": COMMIT, "Location": f"{hub.urls[1]}/store/{name}"})
        fault = hub.faults.pop(0) if hub.faults else None
        first = int(part[6:-1]) if part and fault != "no ranges" else 0
        if fault in (403, 503):
            return self.reply(fault)
        body = bytes(len(content) - first) if fault == "zeros" else content[first:]
        return self.reply(206 if first else 200, body=body, sent=1000 if fault == "cut" else None)

    do_HEAD = do_GET  # noqa: N815


class Hub:
    def __init__(self, folder, home):
        self.folder, self.cache, self.requests, self.faults, self.token = folder, home / "hub", [], [], None
        self.lost = []
        self.servers = [ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)]
        self.urls = [f"http://127.0.0.1:{server.server_port}" for server in self.servers]
        self.env = {"HF_ENDPOINT": self.urls[0] + "/", "HF_HOME": home, "PATH": "", "no_proxy": "127.0.0.1"}
        self.env |= dict.fromkeys(("HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN", "HF_TOKEN_PATH"), "")
        for server in self.servers:
            server.hub = self
            threading.Thread(target=server.serve_forever, args=[0.01]).start()

    def weights_sent(self):
        return [request for request in self.requests if request[1] == "store"]


@pytest.fixture
def hub(llamas, tmp_path):
    folder = shutil.copytree(llamas[False], tmp_path / "model")
    save_tokenizer(folder, "qwen")
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    made = Hub(folder, tmp_path / "home")
    yield made
    for server in made.servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def settings(tmp_path):
    return tiny_settings(tmp_path, "acme/tiny") | {"run.steps": 1}


def test_a_model_is_fetched_once_into_a_cache_that_python_reads(hub, settings, tmp_path):
    report = zerotrain("--config", config_beside_output(settings), "--dry-run", "--json", env=hub.env).stdout
    assert "fetched when training starts" in json.loads(report)["notices"][0] and not hub.weights_sent()
    run = train(settings, ranks=2, env=hub.env)
    assert (
        run.weight_bytes
        == train(tiny_settings(tmp_path / "local", hub.folder) | {"run.steps": 1}, ranks=2).weight_bytes
    )
    assert len(hub.weights_sent()) == len(list(hub.folder.glob("*.safetensors"))) > 1
    for file in hub.folder.iterdir():
        with open(try_to_load_from_cache("acme/tiny", file.name, hub.cache), "rb") as cached:
            assert cached.read() == file.read_bytes()
    assert scan_cache_dir(hub.cache).warnings == []
    hub.requests.clear()
    assert "notice" not in train(settings | {"run.steps": 2}, env=hub.env).stderr and not hub.requests


def test_the_token_goes_to_the_hub_alone(hub, settings, tmp_path):
    hub.token = "hf_secret"
    assert "it is gated (HTTP 401): accept its terms" in refusal(settings, env=hub.env)
    error = refusal(settings, env=hub.env | {"HF_TOKEN": "hf_wrong"})
    assert "has access" in error and "hf_wrong" not in error
    (tmp_path / "home").mkdir(exist_ok=True)
    (tmp_path / "home/token").write_text("hf_secret\r\n")
    train(settings, env=hub.env)
    assert {token for _, _, _, token, _ in hub.weights_sent()} == {None}


def test_a_broken_download_goes_on_where_it_stopped_and_a_damaged_one_is_not_kept(hub, settings):
    hub.faults = ["zeros"]
    assert "arrived damaged" in refusal(settings, env=hub.env)
    hub.faults = ["cut", 503, "cut", 403]
    assert "the same command goes on from what has come" in refusal(settings, env=hub.env)
    hub.faults = ["cut", "no ranges"]
    train(settings, env=hub.env)
    parts = [part for *_, part in hub.weights_sent()[1:7]]
    assert parts == [None, "bytes=1000-", "bytes=1000-", "bytes=2000-", "bytes=2000-", "bytes=3000-"]
    assert not list(hub.cache.glob("**/*.incomplete"))


def test_a_snapshot_is_completed_from_its_own_commit(hub, settings):
    repository = hub.cache / "models--acme--tiny"
    shutil.copytree(
        hub.folder, repository / "snapshots" / COMMIT, ignore=shutil.ignore_patterns("tokenizer*", "*.jinja")
    )
    assert "cache lacks this model's tokenizer.json" in train(settings, env=hub.env | {"HF_HUB_OFFLINE": 1}).stderr
    assert not hub.requests
    run = train(settings | {"run.steps": 2}, env=hub.env)
    assert (run.final / "chat_template.jinja").read_text() == "{{ messages }}" and "cache lacks" not in run.stderr
    assert {place for _, place, *_ in hub.requests} == {COMMIT, "small"}


def test_a_mirrors_bare_404_is_told_and_not_remembered(hub, settings):
    hub.lost = ["chat_template.jinja"]
    assert "lacks this model's chat_template.jinja" in train(settings, env=hub.env).stderr
    hub.lost = []
    assert (train(settings | {"run.steps": 2}, env=hub.env).final / "chat_template.jinja").exists()


def test_what_cannot_be_fetched_is_refused_with_its_cause(hub, settings):
    assert "has no such model" in refusal(settings | {"model.from": "acme/other"}, env=hub.env)
    assert "no such folder" in refusal(settings | {"model.from": "./acme/tiny"}, env=hub.env)
    assert "HF_HUB_OFFLINE forbids" in refusal(settings, env=hub.env | {"HF_HUB_OFFLINE": 1})
    for file in hub.folder.glob("model*"):
        file.unlink()
    assert "pickled ones are refused" in refusal(settings, env=hub.env)
    hub.servers[0].shutdown()
    hub.servers[0].server_close()
    assert "cannot be reached" in refusal(settings | {"model.from": "acme/other"}, env=hub.env)
