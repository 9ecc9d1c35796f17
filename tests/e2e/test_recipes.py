"""Each recipe of the manual runs as it is written, but for a tiny model and fewer steps."""

import json
import re
import shutil
import tomllib

import pytest
from harness import ROOT, TINY_LLAMA, Run, zerotrain
from reference import save_random_model
from samples import write
from tokenizer_kinds import save_tokenizer

TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SECTIONS = dict(section.split("\n", 1) for section in (ROOT / "docs/recipes.md").read_text().split("\n## ")[1:])


def block(section, language):
    found = re.search(rf"```{language}\n(.*?)```", section, re.DOTALL)
    return found and found[1]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_tokenizer(folder, "qwen", chat_template=TEMPLATE, eos_token="<|im_end|>")
    sizes = {"vocab_size": 600, "num_hidden_layers": 1, "max_position_embeddings": 8192}
    return save_random_model(folder, keys=TINY_LLAMA | sizes)


@pytest.mark.parametrize("name", SECTIONS)
def test_a_recipe_runs(model, tmp_path, name):
    config = write(tmp_path / "run.toml", block(SECTIONS[name], "toml"))
    keys = tomllib.loads(config.read_text())
    line = block(SECTIONS[name], "json") or block(SECTIONS["Chats"], "json")
    for source in keys["data"]["train"]:
        lines = [line.replace("tide", f"tide {n}", 1) for n in range(400)]
        write(tmp_path / (source if isinstance(source, str) else source["path"]), "".join(lines))
    flags = ["--config", config, f"--set=model.from={model}", "--set=run.steps=2", "--set=run.device=cpu"]
    flags += ["--unset=run.epochs"] * ("epochs" in keys["run"])
    if name == "A cluster":
        report = json.loads(zerotrain(*flags, "--dry-run", "--json", "--nnodes=4", "--nproc-per-node=8").stdout)
        assert report["data_parallel"] == 32
        flags += ["--set=zero.shard_size=2", "--nproc-per-node=2", "--set=data.sequence_length=256"]
    said = zerotrain(*flags).stderr
    run = Run(tmp_path / keys["run"]["output_dir"])
    assert len(run.steps) == 2 and (run.final / "model.safetensors").exists()
    assert "notice:" not in said or name == "One small GPU", said
    if name == "Chats":
        assert zerotrain("generate", run.folder / "best", "--prompt", "tide", "--max-new-tokens=2").stdout
    shutil.rmtree(run.folder)
