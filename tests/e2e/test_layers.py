"""Each folder includes only the layers below it, and only some may see LibTorch."""

import os
import re
import subprocess

import pytest
from harness import ROOT

USES = {
    "support": [],
    "config": ["support"],
    "graph": ["support"],
    "models": ["graph", "config"],
    "plan": ["graph", "config"],
    "report": ["plan", "config"],
    "data": ["config"],
    "checkpoint": ["plan", "graph", "config"],
    "kernels": ["support"],
    "comm": ["support"],
    "engine": ["comm", "kernels", "checkpoint", "data", "report", "models"],
    "launcher": ["engine"],
}
LIBTORCH = ("ATen/", "c10/", "torch/")
STORE_HEADERS = re.compile(r"torch/csrc/distributed/c10d/\w*Store\.hpp")


def reachable(layer):
    return {layer}.union(*(reachable(below) for below in USES[layer]))


def includes():
    """(layer, file, included name, whether in quotes) for all of the product's code."""
    for top in ("src", "models", "launcher"):
        for file in sorted((ROOT / top).rglob("*")):
            if file.suffix in (".cpp", ".hpp", ".h", ".cu", ".cuh"):
                layer = file.relative_to(ROOT).parts[top == "src"]
                for quote, name in re.findall(r'^\s*#\s*include ([<"])(.+?)[>"]', file.read_text(), re.MULTILINE):
                    yield layer, str(file.relative_to(ROOT)), name, quote == '"'


def test_includes_point_down_the_layers():
    ours = [(layer, file, name) for layer, file, name, quoted in includes() if quoted]
    assert len(ours) > 100
    assert [(file, name) for layer, file, name in ours if name.split("/")[0] not in reachable(layer)] == []


def test_only_the_engine_and_the_communicator_see_libtorch():
    users = [(layer, file, name) for layer, file, name, _ in includes() if name.startswith(LIBTORCH)]
    assert users
    for layer, file, name in users:
        assert layer in ("engine", "comm") or (layer == "launcher" and STORE_HEADERS.match(name)), (file, name)
        assert name not in ("torch/torch.h", "torch/all.h", "ATen/ATen.h"), f"{file}: it triples the build time"


def test_the_verifier_shares_only_the_plans_data_with_the_passes():
    used = {name for _, file, name, _ in includes() if file.startswith("src/plan/verify/") and name.startswith("plan/")}
    assert {name for name in used if not name.startswith("plan/verify/")} == {"plan/plan.hpp"}


def test_below_the_config_the_zero_stage_is_read_in_one_place():
    layers = ("graph", "models", "plan", "checkpoint", "kernels", "comm", "engine")
    files = {file for layer, file, _, _ in includes() if layer in layers}
    readers = [file for file in files for _ in re.findall(r"zero\.stage\b", code_of(file))]
    assert readers == ["src/plan/sharding.cpp"]


def code_of(file):
    return re.sub(r'"(?:\\.|[^"\\\n])*"|//.*', "", (ROOT / file).read_text())


@pytest.mark.parametrize("rule", [None, "fits", "aliases", "cost", "saved", "spread", "differentiate"])
def test_an_op_that_lacks_a_rule_does_not_compile(tmp_path, rule):
    (tmp_path / "graph/ops").mkdir(parents=True)
    op = (ROOT / "src/graph/ops/add.hpp").read_text()
    (tmp_path / "graph/ops/add.hpp").write_text(op.replace(f" {rule}(", " renamed("))
    folders = [
        f"-I{folder}" for folder in (tmp_path, ROOT / "src", os.environ.get("CONDA_PREFIX", "/usr") + "/include")
    ]
    command = [*os.environ.get("CXX", "c++").split(), "-std=c++20", "-fsyntax-only", *folders, "-xc++", "-"]
    done = subprocess.run(command, input='#include "graph/ops/all.hpp"', capture_output=True, text=True, check=False)
    assert (done.returncode == 0) == (rule is None), done.stderr
    assert rule is None or "ForModels<" in done.stderr
