"""The CUDA build, where there is no GPU."""

import functools
import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from gpu_jobs import CUDA_BINARY, needs_cuda_binary
from harness import ROOT, config_beside_output, tiny_settings, train, zerotrain
from reference import assert_matches, train_reference
from samples import read_megatron, write
from test_records import delimited, parquet

pytestmark = needs_cuda_binary
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
SPILLING_KERNEL = """
__global__ void __launch_bounds__(1024) spills(volatile float* data) {
  float held[100];
#pragma unroll
  for (int i = 0; i < 100; ++i) held[i] = data[i];
#pragma unroll
  for (int i = 0; i < 100; ++i) data[i] = held[99 - i];
}
"""


@pytest.mark.parametrize(
    "layout",
    [{"zero.stage": 3, "compile.mode": "off"}, {"pipeline.stages": 2, "compile.mode": "reduce-overhead"}],
    ids=["off", "reduce-overhead"],
)
def test_it_matches_pytorch_on_the_cpu(llamas, tmp_path, layout):
    settings = tiny_settings(tmp_path, llamas[True]) | {"optimizer.type": "sgd", "optimizer.lr": 0.1}
    # Gloo is the part of the transport that differs between LibTorch's versions.
    env = {**NO_GPU, "ZEROTRAIN_TRANSPORT": "gloo"}
    run = train({**settings, **layout, "run.device": "auto"}, ranks=2, binary=CUDA_BINARY, env=env)
    assert_matches(run, train_reference(settings))
    assert ('on a CPU it runs as "default"' in run.stderr) == ("pipeline.stages" in layout)


def test_asking_for_cuda_without_a_gpu_is_an_error_that_starts_nothing(settings):
    run = train({**settings, "run.device": "cuda"}, binary=CUDA_BINARY, env=NO_GPU, status=2)
    assert "no NVIDIA GPU is visible" in run.stderr
    assert 'set run.device = "cpu"' in run.stderr
    assert not run.folder.exists()


def test_a_dry_run_plans_for_gpus_that_are_not_here(settings):
    config = config_beside_output({**settings, "run.device": "cuda"})
    done = zerotrain("--config", config, "--dry-run", "--json", "--nproc-per-node", 4, binary=CUDA_BINARY, env=NO_GPU)
    assert json.loads(done.stdout)["world_size"] == 4


def test_the_build_of_every_kernel_fails_on_a_spill(tmp_path):
    """So the binary's kernels have none. One that must spill shows that those flags still bite."""
    rules = (CUDA_BINARY.parent / "build.ninja").read_text()
    commands = [shlex.split(line) for line in re.findall(r"^ COMMAND = (\S*nvcc .*)$", rules, re.MULTILINE)]
    assert len(commands) == len(list((ROOT / "src/kernels/cuda").glob("*.cu")))
    (flags,) = {tuple(command[: command.index("-MD")]) for command in commands}
    assert re.findall(r"code=\[?((?:sm|compute)[\w,]+)", " ".join(flags))[:2] == ["sm_80", "sm_90,compute_90"]
    (tmp_path / "spills.cu").write_text(SPILLING_KERNEL)
    env = {**os.environ, "PATH": f"{Path(flags[0]).parent}:{os.environ['PATH']}"}
    done = subprocess.run(
        [*flags, "-c", "spills.cu"], cwd=tmp_path, env=env, capture_output=True, text=True, check=False
    )
    assert done.returncode != 0
    assert "Registers are spilled to local memory" in done.stderr


def test_no_object_that_depends_on_libtorch_or_arrow_is_shared_with_the_cpu_build():
    """ccache shares the files whose command is the same in both builds, and checks the other build's headers."""

    @functools.cache
    def sees_libtorch(file):
        text = file.read_text()
        ours = [path for name in re.findall(r'#include "(.+)"', text) for path in (ROOT / name, ROOT / "src" / name)]
        return bool(re.search("#include <(ATen|c10|torch)/", text)) or any(sees_libtorch(p) for p in ours if p.exists())

    entries = json.loads((CUDA_BINARY.parent / "compile_commands.json").read_text())
    users = [
        entry
        for entry in entries
        if entry["file"].endswith(".cpp") and sees_libtorch(CUDA_BINARY.parent / entry["file"])
    ]
    assert users
    assert [entry["file"] for entry in users if "-idirafter" not in entry["command"]] == []

    cpu, cuda = (
        dict(re.findall(r"- ([\w-]+)=(\S+)", (ROOT / f"scripts/toolchain/{name}.yml").read_text()))
        for name in ("cpu", "cuda")
    )
    assert {name for name in cpu.keys() & cuda.keys() if cpu[name] != cuda[name]} == {"libtorch", "libparquet"}
    arrow_users = [entry["command"] for entry in entries if "/data/tables/" in entry["file"]]
    assert arrow_users and all(f"={cuda['libparquet'].split('=')[0]} " in command for command in arrow_users)


def test_it_reads_tables_with_its_own_arrow(tmp_path):
    rows = [{"text": "ab"}, {"text": "c"}]
    for name, content in (("a.parquet", parquet(rows)), ("a.csv", delimited(rows))):
        shard = tmp_path / name.replace(".", "-")
        zerotrain(
            "tokenize", write(tmp_path / name, content), "--tokenizer", "bytes", "--to", shard, binary=CUDA_BINARY
        )
        assert read_megatron(shard) == [[97, 98], [99]]
