"""Input past a limit is refused within a cap on processor time and memory, which a busy machine does not change."""

import json
import os
import resource
import subprocess

import pytest
from harness import BINARY, config_beside_output, environment, train

MOST_SECONDS = 5
MOST_BYTES = 10**9


def capped_refusal(settings, *arguments):
    with subprocess.Popen(
        [BINARY, "--config", config_beside_output(settings), *map(str, arguments)],
        env=environment(),
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        resource.prlimit(process.pid, resource.RLIMIT_CPU, (MOST_SECONDS, MOST_SECONDS))
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
        said = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(status) == 2, said
    print(f"{usage.ru_utime + usage.ru_stime:.1f} s, {usage.ru_maxrss // 1024} MiB")
    return said


@pytest.mark.parametrize(
    "body",
    [
        "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
        "{% set r = range(999) | list %}" + "{% for a in r %}" * 3 + "{% endfor %}" * 3,
        "{% macro f() %}{% endmacro %}{% for a in range(9999) %}" + "{{ f() }}" * 3000 + "{% endfor %}",
    ],
    ids=["ranges", "lists", "macros"],
)
def test_a_template_that_spins(settings, tmp_path, body):
    (text := tmp_path / "text.txt").write_text("Some words. " * 99)
    settings |= {"model.vocab_size": 256}
    tokenizer = train(settings | {"data.train": [text], "run.output_dir": tmp_path / "base", "run.steps": 1}).final
    (tokenizer / "chat_template.jinja").write_text(
        body + "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
    )
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]
    (chats := tmp_path / "chats.jsonl").write_text(json.dumps({"messages": turns}))
    assert "steps to run" in capped_refusal(settings | {"data.train": [chats], "data.tokenizer": tokenizer})


def test_a_pipeline_too_long_to_plan(settings):
    settings |= {
        "model.num_hidden_layers": 4096,
        "pipeline.stages": 1024,
        "pipeline.schedule": "interleaved",
        "pipeline.chunks": 4,
        "batch.global_size": 2048,
    }
    assert "too long to plan" in capped_refusal(settings, "--dry-run", "--nproc-per-node", 1024)


def test_a_line_of_countless_values(settings, tmp_path):
    (lines := tmp_path / "lines.jsonl").write_text('{"text": "a"}\n{"messages": [' + "{}," * 20_000_000 + "{}]}\n")
    assert "lines.jsonl:2: the JSON has more than" in capped_refusal(
        settings | {"data.train": [lines], "model.vocab_size": 256}
    )


def test_a_header_of_countless_values(settings, tmp_path):
    model = train(settings | {"run.output_dir": tmp_path / "base"}).final
    header = b"[" + b"{}," * 20_000_000 + b"{}]"
    (model / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    assert "model.safetensors" in capped_refusal(settings | {"model.from": model})
