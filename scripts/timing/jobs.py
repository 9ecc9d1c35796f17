"""Runs the binary on a job that is given as keys and values."""

import json
import random
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
Settings = dict[str, Any]


def decoder(kind: str, width: int, inner: int, layers: int, heads: int, kv_heads: int, vocabulary: int) -> Settings:
    return {
        "model.type": kind,
        "model.hidden_size": width,
        "model.intermediate_size": inner,
        "model.num_hidden_layers": layers,
        "model.num_attention_heads": heads,
        "model.num_key_value_heads": kv_heads,
        "model.vocab_size": vocabulary,
    }


def gpt2(width: int, layers: int, heads: int, vocabulary: int, length: int) -> Settings:
    sizes = {"n_embd": width, "n_layer": layers, "n_head": heads, "vocab_size": vocabulary, "n_positions": length}
    sizes |= {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0}
    return {"model.type": "gpt2"} | {f"model.{key}": value for key, value in sizes.items()}


@dataclass
class Job:
    """Its data is a file of tokens, and all its files lie in `folder`."""

    binary: Path
    folder: Path
    settings: Settings
    launch: list[str]

    def __post_init__(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "tokens.bin").write_bytes(
            bytes(byte for token in random.Random(0).randbytes(300_000) for byte in (token, 0))
        )
        fixed = {"run.output_dir": "out", "run.steps": 1, "data.train": ["tokens.bin"], "data.token_dtype": "uint16"}
        lines = [f"{key} = {json.dumps(value)}\n" for key, value in (fixed | self.settings).items()]
        (self.folder / "run.toml").write_text("".join(lines))

    def run(self, *flags: str, command: tuple[str, ...] = ()) -> str:
        """What it prints on stdout. If it fails, a RuntimeError has what it said."""
        words = [str(self.binary), *command, "--config", str(self.folder / "run.toml"), *self.launch, *flags]
        done = subprocess.run(words, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            raise RuntimeError(done.stderr)
        return done.stdout

    def predict(self, hardware: Path, *flags: str) -> Settings:
        report: Settings = json.loads(self.run("--dry-run", "--json", "--fresh", f"--hardware={hardware}", *flags))
        return report
