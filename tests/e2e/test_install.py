"""scripts/install, and the toolchain's first step on a machine without conda."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import BINARY, ROOT, Run, environment

MOCK_MICROMAMBA = """#!/bin/sh
while [ "$1" != --prefix ]; do shift; done
mkdir -p "$2/bin"
printf '#!/bin/sh\\necho inside\\n' >"$2/bin/probe"
chmod +x "$2/bin/probe"
"""


def run(*command, status=0, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert done.returncode == status, done.stderr
    return done


@pytest.mark.skipif(
    BINARY.parent != ROOT / "build", reason="it installs the CPU build, which is not the one under test"
)
def test_an_installed_zerotrain_trains_the_example_on_its_own_libraries(tmp_path):
    prefix = tmp_path / "a prefix"
    for _ in range(2):
        run(ROOT / "scripts/install", prefix, env=environment(ZEROTRAIN_DEVICE="cpu"))
    prefix = prefix.rename(tmp_path / "moved")
    assert [path.name for path in (prefix / "lib").iterdir()] == ["zerotrain"]
    for name in ("bash-completion/completions/zerotrain", "zsh/site-functions/_zerotrain"):
        assert "--nproc-per-node" in (prefix / "share" / name).read_text()

    configs = shutil.copytree(prefix / "share/zerotrain/configs", tmp_path / "configs")
    bare = {"PATH": f"{prefix}/bin", "HOME": str(tmp_path), "LD_DEBUG": "libs"}
    # Under autograd the products are MKL's, which opens its kernels by name.
    settings = ["--set", "run.steps=2", "--set", "compile.mode=off"]
    said = run("zerotrain", "--config", "configs/quickstart.toml", *settings, cwd=tmp_path, env=bare).stderr
    assert Run(configs / "runs/quickstart").column("step") == [1, 2]
    found = {path for path in re.findall("trying file=(.*)", said) if Path(path).exists()}
    assert any("libtorch_cpu" in library for library in found)
    foreign = {Path(library).name for library in found if not library.startswith(str(prefix))}
    assert [name for name in foreign if not re.match(r"lib(c|m|dl|rt|pthread|util|resolv|nss_\w+)\.so", name)] == []


def test_a_prefix_that_cannot_be_written_is_refused(tmp_path):
    (tmp_path / "file").touch()
    assert "choose another prefix" in run(ROOT / "scripts/install", tmp_path / "file", status=2).stderr
    assert "usage" in run(ROOT / "scripts/install", status=2).stderr


@pytest.mark.skipif(not shutil.which("curl"), reason="only curl reads file URLs")
def test_without_conda_the_toolchain_fetches_micromamba_once(tmp_path):
    tools = tmp_path / "tools"
    tools.mkdir()
    for name in "basename bash chmod curl cut dirname flock grep mkdir mv readlink rm sha256sum touch uname".split():  # noqa: SIM905
        (tools / name).symlink_to(shutil.which(name))
    mock = tmp_path / "download"
    env = {"PATH": str(tools), "HOME": str(tmp_path), "ZEROTRAIN_MICROMAMBA_URL": mock.as_uri()}
    assert "ZEROTRAIN_MICROMAMBA_URL" in run(ROOT / "scripts/env", "probe", env=env, status=1).stderr

    mock.write_text(MOCK_MICROMAMBA)
    assert run(ROOT / "scripts/env", "probe", env=env).stdout == "inside\n"
    mock.unlink()
    assert run(ROOT / "scripts/env", "--toolchain", "checks", "probe", env=env).stdout == "inside\n"
    assert (tmp_path / ".cache/zerotrain/bin/micromamba").exists()


@pytest.mark.parametrize(
    ("driver", "asked", "toolchain"),
    [
        ("535", "auto", "cuda12"),
        ("580", "auto", "cuda"),
        ("", "auto", "cpu"),
        ("570", "cuda", "cuda12"),
        ("", "cuda", "cuda"),
        ("535", "cuda13", "cuda"),
    ],
)
def test_the_driver_chooses_the_cuda_toolchain(driver, asked, toolchain):
    line = f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {driver}.104.05  Sat Aug 19 2023" if driver else ""
    script = f'source scripts/toolchain/setup.sh; cat() {{ echo "{line}"; }}; ZEROTRAIN_DEVICE={asked} wanted_toolchain'
    assert subprocess.check_output(["bash", "-c", script], cwd=ROOT, text=True).strip() == toolchain
    assert (ROOT / f"scripts/toolchain/{toolchain}.yml").exists()
