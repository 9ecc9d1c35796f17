"""From files to rows: formats, order, mixing, the cache, and what is refused."""

import array
import gzip
import struct
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import dry_run, random_tokens, refusal, train, write_tokens
from samples import examples_in, jsonl, rows_of, show, stream_of, write, write_megatron

BOM = "\ufeff"


@pytest.fixture
def settings(settings):
    return settings | {"model.vocab_size": 256, "model.num_hidden_layers": 1}


def llm_c_shard(tokens, magic, version, typecode):
    return struct.pack("<3i", magic, version, len(tokens)).ljust(1024, b"\0") + bytes(array.array(typecode, tokens))


def zstd_frames(content):
    """Two Zstandard frames, each of one stored block."""
    halves = content[:9], content[9:]
    return b"".join(b"\x28\xb5\x2f\xfd\0\x38" + (len(half) << 3 | 1).to_bytes(3, "little") + half for half in halves)


def test_text_and_every_kind_of_token_file_form_one_stream_in_the_order_listed(tmp_path, settings):
    ids = [random_tokens(7, seed=seed) for seed in range(7)]
    documents = jsonl([{"text": "one \u00e9", "url": 3}, {"text": "two\r\n"}]).encode()
    write(tmp_path / "texts" / "b.txt", "second")
    write(tmp_path / "texts" / "a.txt", "first ")
    write(tmp_path / "texts" / "deep" / "er" / "c.txt.gz", gzip.compress(b"third"))
    parts = [
        (write_tokens(tmp_path / "plain.bin", ids[0]), ids[0]),
        (tmp_path / "texts" / "**" / "*.txt*", b"first secondthird"),
        (write_megatron(tmp_path / "m16.bin", [ids[1][:3], ids[1][3:]]), ids[1]),
        (write_megatron(tmp_path / "m32.bin", [ids[2]], code=4).with_suffix(""), ids[2]),
        (write_megatron(tmp_path / "m64.bin", [ids[3]], code=5).with_suffix(".idx"), ids[3]),
        (write(tmp_path / "gpt2.bin", llm_c_shard(ids[4], 20240520, 1, "H")), ids[4]),
        (write(tmp_path / "llama3.bin", llm_c_shard(ids[5], 20240801, 7, "I")), ids[5]),
        (write(tmp_path / "d.jsonl", documents), "one \u00e9two\r\n".encode()),
        (write(tmp_path / "d.jsonl.gz", gzip.compress(documents) * 2), "one \u00e9two\r\n".encode() * 2),
        (write(tmp_path / "d.jsonl.zst", zstd_frames(documents)), "one \u00e9two\r\n".encode()),
    ]
    settings["data.train"] = [path for path, _ in parts]
    stream = [token for _, tokens in parts for token in tokens]
    assert stream_of(settings) == stream

    samples = (len(stream) - 1) // 13
    for row in rows_of(settings, 5, "--step", 2):
        first = row["sample"] % samples * 13
        assert (row["tokens"], row["labels"]) == (stream[first : first + 13], stream[first + 1 : first + 14])
        assert row["positions"] == list(range(13))
    assert row["sample"] == 9 > samples


def test_a_large_vocabulary_needs_the_dtype_of_a_headerless_file(tmp_path, settings):
    tokens = [70000, *range(20)]
    settings |= {"model.vocab_size": 70001, "data.train": [write_tokens(tmp_path / "wide.bin", tokens, "I")]}
    assert "data.token_dtype" in refusal(settings)
    assert stream_of(settings | {"data.token_dtype": "uint32"}) == tokens


def test_bom_crlf_and_blank_lines_change_nothing(tmp_path, settings):
    # The line end at byte 2**18 falls between two reads.
    text = "x" * (2**18 - 4) + "\nshort lines\n\nand a lone \r too\n"
    settings |= {"data.sequence_length": 1000, "model.max_position_embeddings": 1000}
    windows = write(tmp_path / "a.txt", BOM + text.replace("\n", "\r\n"))
    same = bytes(stream_of(settings | {"data.train": [windows]})) == text.encode()
    assert same
    lines = jsonl([{"prompt": "1+1=", "completion": "2"}, {"prompt": "2+2=", "completion": "4"}]).splitlines()
    untidy = write(tmp_path / "a.jsonl", f"{BOM}\r\n{lines[0]} \r\n\r\n \t\r\n{lines[1]}")
    expected = [(list(b"1+1=2"), list(b"2")), (list(b"2+2=4"), list(b"4"))]
    assert examples_in(rows_of(settings | {"data.train": [untidy]}, 1)) == expected


def numbered_samples(path, first, count):
    """Sample i, at a sequence length of 2, starts with the token first + i."""
    return write_tokens(path, [first + i // 2 for i in range(2 * count + 1)])


def test_each_epoch_is_a_new_order_of_all_samples_that_depends_on_the_seed_alone(tmp_path, settings):
    files = [numbered_samples(tmp_path / "a.bin", 0, 37)]
    settings |= {"data.train": files, "data.sequence_length": 2, "data.shuffle": True}

    def order(count, *arguments):
        return [row["tokens"][0] for row in rows_of(settings, count, *arguments)]

    both = order(74)
    assert sorted(both[:37]) == sorted(both[37:]) == list(range(37)) != both[:37] != both[37:]
    assert order(12, "--step", 4, "--nproc-per-node", 3) == both[36:48]
    assert order(74, "--set", "run.seed=1") != both


def test_weights_are_shares_of_the_samples_and_each_source_has_its_own_epochs(tmp_path, settings):
    small, large = numbered_samples(tmp_path / "s.bin", 0, 5), numbered_samples(tmp_path / "l.bin", 100, 90)
    sources = [{"path": small, "weight": 7}, {"path": large, "weight": 3}]
    settings |= {"data.train": sources, "data.sequence_length": 2, "data.shuffle": True}
    order = [row["tokens"][0] for row in rows_of(settings, 300)]
    assert Counter(order) == dict.fromkeys(range(5), 42) | dict.fromkeys(range(100, 190), 1)
    assert {sum(token < 100 for token in order[at : at + 10]) for at in range(290)} <= {6, 7, 8}


def test_epochs_are_rounded_up_to_whole_steps(settings):
    # 3,000 tokens are 230 samples, and a quarter of them is 2.4 batches of 24.
    assert train(settings | {"run.steps": None, "run.epochs": 0.25}).column("step") == [1, 2, 3]


def test_the_data_command_needs_no_launch_flags_for_a_file_that_needs_ranks(settings):
    settings |= {"model.num_hidden_layers": 2}
    assert rows_of(settings | {"pipeline.stages": 2, "batch.accumulation_steps": 4}) == rows_of(settings)


def test_the_cache_is_found_by_content_and_never_trusted_when_damaged(tmp_path, settings):
    env = {"ZEROTRAIN_DATA_CACHE": tmp_path / "cache"}

    def read(name, text):
        own = {"data.train": [write(tmp_path / name, text)], "run.output_dir": tmp_path / f"{name}-out"}
        assert bytes(rows_of(settings | own, 1, env=env)[0]["tokens"]).decode() == text[:13]
        return {file: file.stat().st_ino for file in (tmp_path / "cache" / "data-v1").iterdir() if file.is_file()}

    with ThreadPoolExecutor() as pool:
        first, *others = pool.map(read, ["a.txt", "b.txt", "c.txt"], ["the tide comes in"] * 3)
    assert len(first) == 1 and others == [first, first] and read("renamed.txt", "the tide comes in") == first
    (entry,) = first
    whole = entry.read_bytes()
    for damaged in (b"T" + whole[1:], whole[:-1]):
        entry.write_bytes(damaged)
        read("a.txt", "the tide comes in")
        assert entry.read_bytes()[:17] == whole[:17]
    assert len(read("a.txt", "the tide goes out")) == 2


def test_a_dry_run_writes_no_cache_and_one_that_cannot_be_written_is_an_error(tmp_path, settings, monkeypatch):
    settings["data.train"] = [write(tmp_path / "a.txt", "the tide comes in")]
    monkeypatch.setenv("ZEROTRAIN_DATA_CACHE", str(tmp_path / "cache"))
    dry_run(settings)
    assert not (tmp_path / "cache").exists()
    write(tmp_path / "cache", "a file is in the way")
    assert "ZEROTRAIN_DATA_CACHE" in refusal(settings)


GOOD_LINE = '{"prompt": "a", "completion": "b"}\n'
BAD_FILES = {
    "late.jsonl": (GOOD_LINE * 9000 + "\n{broken\n" + GOOD_LINE * 9000 + "[\n", "late.jsonl:9002: not valid JSON"),
    "shape.jsonl": (GOOD_LINE + '{"question": "a"}', 'shape.jsonl:2: its fields ("question")'),
    "type.jsonl": (GOOD_LINE + '{"prompt": "a", "completion": 3}', 'type.jsonl:2: "completion" is a JSON number'),
    "mixed.jsonl": (GOOD_LINE + '{"text": "a"}', "mixed.jsonl:2: the file mixes"),
    "deep.jsonl": ('{"text": ' + "[" * 10**5, "deep.jsonl:1: the JSON nests deeper than the limit of 64"),
    "latin.jsonl": (GOOD_LINE.encode() + b'{"prompt": "\xe9", "completion": "b"}', "latin.jsonl:2:"),
    "role.jsonl": ('{"messages": [{"role": "judge", "content": "a"}]}', 'role.jsonl:1: unknown role "judge"'),
    "tool.jsonl": (GOOD_LINE + '{"messages": [{"role": "assistant", "tool_calls": [1]}]}', "tool.jsonl:2: a tool call"),
    "cut.jsonl.gz": (gzip.compress(GOOD_LINE.encode() * 50)[:-9], "cut.jsonl.gz: cannot decompress"),
    "utf16.txt": ("the tide".encode("utf-16"), "iconv -f UTF-16"),
    "short.txt": ("thirteen long", "short.txt: it has 13 tokens, and one sample needs 14"),
    "empty.jsonl": ("", "empty.jsonl: it has 0 tokens"),
    "odd.bin": (bytes(99), "odd.bin: its 99 bytes"),
    "ids.bin": (bytes(array.array("H", [1] * 40 + [256])), "ids.bin: token 40 has id 256"),
    "cut.bin": (llm_c_shard([1] * 40, 20240520, 1, "H")[:-2], "cut.bin: its llm.c header promises 40 tokens"),
    "newer.bin": (llm_c_shard([1] * 40, 20240520, 2, "H"), "newer.bin: it is an llm.c shard of version 2"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_data_is_refused_by_file_and_line(tmp_path, settings, name):
    content, message = BAD_FILES[name]
    assert message in refusal(settings | {"data.train": [write(tmp_path / name, content)]})


def test_every_wrong_path_is_reported_at_once(tmp_path, settings):
    settings |= {"data.train": [tmp_path / "lost.txt", tmp_path], "data.validation": [tmp_path / "*.jsonl"]}
    error = refusal(settings, "--dry-run")
    assert all(cause in error for cause in ("lost.txt does not exist", "is a folder", "*.jsonl matches no file"))


def test_the_data_command_marks_what_is_trained_and_lets_no_control_code_through(tmp_path, settings):
    records = [{"prompt": "Q\x1b", "completion": "y\u00e9s"}, {"prompt": "Why", "completion": "no"}]
    one_row = {"batch.global_size": 1, "batch.micro_size": 1}
    assert "\n== sample 1: 13 of 13 positions trained\n" in show(settings | one_row, "--step", 2).stdout
    settings |= {"data.train": [write(tmp_path / "a.jsonl", jsonl(records))], **one_row}
    assert show(settings).stdout.splitlines()[2:] == [
        "== sample 0: 6 of 13 positions trained, 2 examples, 4 of padding",
        "Q\\x1b\u27e6y\u00e9s\u27e7",
        "-- next example",
        "Why\u27e6no\u27e7",
    ]
    assert "87 104 121 \u27e6110 111\u27e7" in show(settings, "--ids").stdout
    assert "--step" in show(settings, "--step", 0, status=2).stderr
    assert not settings["run.output_dir"].exists()
