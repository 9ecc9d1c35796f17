"""Runs the binary as a user would. It imports nothing slow; the PyTorch side is in reference.py."""

import array
import json
import os
import random
import subprocess
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("ZEROTRAIN_BINARY", ROOT / "build" / "zerotrain"))

# No size divides by 3 or 4 ranks, or by a vector's width.
VOCABULARY = 101
TINY_LLAMA = {
    "vocab_size": VOCABULARY,
    "hidden_size": 44,
    "intermediate_size": 53,
    "num_hidden_layers": 6,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 10,
    "initializer_range": 0.1,
}


def toml_value(value):
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {toml_value(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(toml_value(item) for item in value) + "]"
    return json.dumps(str(value) if isinstance(value, Path) else value, ensure_ascii=False)


def write_config(path, settings):
    """Writes {"table.key": value} as TOML, leaving out keys whose value is None."""
    tables = {}
    for name, value in settings.items():
        if value is not None:
            table, key = name.split(".", 1)
            tables.setdefault(table, []).append(f"{key} = {toml_value(value)}\n")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(f"[{table}]\n{''.join(lines)}" for table, lines in tables.items()), encoding="utf-8")
    return path


def random_tokens(count, vocabulary=VOCABULARY, seed=0):
    """Skewed towards low ids, so that there is something to learn."""
    draw = random.Random(seed)
    return [int(vocabulary * draw.random() ** 2) for _ in range(count)]


def write_tokens(path, tokens, typecode="H"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(array.array(typecode, tokens).tobytes())
    return path


def tiny_settings(folder, model=None):
    """A 3-step job on `folder`/tokens.bin, which this writes. `model` is a Hugging Face folder, or None for a random
    start. The global batch splits over 1, 2, 3 or 4 replicas."""
    start = {"model.from": model} if model else {f"model.{k}": v for k, v in {"type": "llama", **TINY_LLAMA}.items()}
    return {
        "run.output_dir": folder / "out",
        "run.steps": 3,
        "run.device": os.environ.get("ZEROTRAIN_TEST_DEVICE", "cpu"),
        "run.threads": 1,
        **start,
        "data.train": [write_tokens(folder / "tokens.bin", random_tokens(3000))],
        "data.sequence_length": 13,
        "data.shuffle": False,
        "batch.global_size": 24,
        "batch.micro_size": 2,
        "optimizer.lr": 0.003,
    }


def in_turn(choices, name):
    """One of the choices, by a name, or all of them in scripts/random-jobs."""
    return choices if "ZEROTRAIN_LONG_SWEEPS" in os.environ else [choices[sum(name.encode()) % len(choices)]]


def build_shim(name, folder):
    """Compiles NAME.cpp, beside this file, to a library that can be preloaded."""
    library = folder / f"{name}.so"
    source = Path(__file__).with_name(f"{name}.cpp")
    subprocess.run(
        [*os.environ.get("CXX", "c++").split(), "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True
    )
    return library


def environment(**more):
    """This process's, less whatever would make the binary take itself for a rank."""
    ranks = ("RANK", "WORLD_SIZE", "LOCAL_", "MASTER_", "SLURM_", "OMPI_", "PMI", "TORCHELASTIC_", "PET_")
    return {**{k: v for k, v in os.environ.items() if not k.startswith(ranks)}, **{k: str(v) for k, v in more.items()}}


def zerotrain(*arguments, status=0, cwd=None, env=None, binary=BINARY, timeout=300):
    """Runs the binary, and checks its exit status unless `status` is None."""
    done = subprocess.run(
        [str(binary), *map(str, arguments)],
        cwd=cwd,
        env=environment(**(env or {})),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=timeout,
        check=False,
    )
    assert status is None or done.returncode == status, f"exit {done.returncode}:\n{done.stdout}\n{done.stderr}"
    return done


@dataclass
class Run:
    """An output_dir, and what the command that wrote it printed."""

    folder: Path
    stderr: str = ""

    @property
    def lines(self):
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]

    @property
    def steps(self):
        return [line for line in self.lines if "loss" in line]

    @property
    def validation(self):
        return {line["step"]: line["val_loss"] for line in self.lines if "val_loss" in line}

    def column(self, field):
        return [step[field] for step in self.steps]

    @property
    def final(self):
        return self.folder / "final"

    @property
    def weight_bytes(self):
        return [file.read_bytes() for file in sorted(self.final.glob("*.safetensors"))]


def config_beside_output(settings):
    output = Path(settings["run.output_dir"])
    return write_config(output.parent / f"{output.name}.toml", settings)


def train(settings, *arguments, ranks=1, **options):
    """Writes the config and trains. `options` are those of zerotrain()."""
    launch = ["--nproc-per-node", ranks] if ranks > 1 else []
    done = zerotrain("--config", config_beside_output(settings), *launch, *arguments, **options)
    return Run(Path(settings["run.output_dir"]), done.stderr)


def refusal(settings, *arguments, **options):
    """What training says as it exits 2, having written nothing."""
    run = train(settings, *arguments, status=2, **options)
    assert not run.folder.exists()
    return run.stderr


def dry_run(settings, *arguments, ranks=1):
    """The report of --dry-run --json."""
    config = config_beside_output(settings)
    return json.loads(
        zerotrain("--config", config, "--dry-run", "--json", "--nproc-per-node", ranks, *arguments).stdout
    )


def assert_close(ours, theirs, relative, what="values"):
    assert len(ours) == len(theirs) > 0, f"{what}: {ours} against {theirs}"
    for a, b in zip(ours, theirs, strict=True):
        assert abs(a - b) <= relative * abs(b), f"{what}: {ours} against {theirs}"


def assert_same_run(ours, theirs, relative=1e-4):
    """Both have column(); the norm counts too, because Adam hides a wrongly scaled gradient."""
    for field in ("loss", "grad_norm"):
        assert_close(ours.column(field), theirs.column(field), relative, field)
