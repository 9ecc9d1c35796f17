"""Fits the GPUs' efficiencies to a table of published speeds, and gives the error on sources that the fit has not seen.

Each kind of GPU starts from shares that are known of its kernels alone. The fit finds one factor for each share, the
same for all kinds, since a kind may have only one row.
"""

import argparse
import csv
import os
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from jobs import ROOT, Job, Settings, decoder, gpt2

SHARES = ("products", "fp8_products", "attention", "experts", "kernels", "links", "overlap")
# Products: the best of any shape, from Stas Bekman's Machine Learning Engineering Open Book, but for the RTX 4090.
# Attention on Ampere and Hopper: about what FlashAttention-2 reaches. The others are round figures.
STARTS = {
    "a100-80gb": (0.87, 0.0, 0.6, 0.5, 0.7, 0.8, 0.75),
    "h100": (0.80, 0.71, 0.34, 0.4, 0.7, 0.8, 0.75),
    "b200": (0.78, 0.76, 0.45, 0.3, 0.7, 0.8, 0.75),
    "rtx4090": (1.0, 1.0, 0.8, 0.6, 0.7, 0.8, 0.75),
}
# The start of a row's GPU, its hardware file, and the one that has its efficiencies.
GPUS = [
    ("H100-96GB", "h100-96gb", "h100"),
    ("H100", "h100", "h100"),
    ("H200", "h200", "h100"),
    ("A100-40GB", "a100-40gb", "a100-80gb"),
    ("A100", "a100-80gb", "a100-80gb"),
    ("B200", "b200", "b200"),
    ("RTX 4090", "rtx4090", "rtx4090"),
]
# How far a row is expected to lie from the model, and a share from its start, as logarithms.
ROW_SPREAD, SHARE_SPREAD = 0.1, 0.15

TIED = {"model.tie_word_embeddings": True}
ROUTED = {"model.head_dim": 128, "model.num_experts": 128, "model.num_experts_per_tok": 8}
MODELS = {
    "Llama-3-8B": decoder("llama", 4096, 14336, 32, 32, 8, 128256),
    "Llama-3-70B": decoder("llama", 8192, 28672, 80, 64, 8, 128256),
    "Llama-3-405B": decoder("llama", 16384, 53248, 126, 128, 8, 128256),
    "Qwen2.5-0.5B": decoder("qwen2", 896, 4864, 24, 14, 2, 151936) | TIED,
    "Qwen2.5-3B": decoder("qwen2", 2048, 11008, 36, 16, 2, 151936) | TIED,
    "Qwen2.5-7B": decoder("qwen2", 3584, 18944, 28, 28, 4, 152064),
    "Qwen3-30B-A3B": decoder("qwen3_moe", 2048, 6144, 48, 32, 4, 151936)
    | ROUTED
    | {"model.moe_intermediate_size": 768},
    "Qwen3-235B-A22B": decoder("qwen3_moe", 4096, 12288, 94, 64, 4, 151936)
    | ROUTED
    | {"model.moe_intermediate_size": 1536},
    "gpt-oss-120b": decoder("gpt_oss", 2880, 2880, 36, 64, 8, 201088)
    | {"model.head_dim": 64, "model.num_local_experts": 128, "model.num_experts_per_tok": 4},
}


def settings_of(row: dict[str, str]) -> Settings:
    """The row's job. What it does not state is left at our default."""
    note, length = row["note"], int(row["sequence_length"])
    if shape := re.search(r"width (\d+), (\d+) layers, (\d+) heads, vocabulary (\d+)", note):
        width, layers, heads, vocabulary = map(int, shape.groups())
        settings = gpt2(width, layers, heads, vocabulary, length)
    else:
        settings = MODELS[row["model"].replace("3.1", "3")] | {"model.max_position_embeddings": length}
    stated_micro = re.search(r"which gives (\d+)", note)
    settings |= {
        "data.sequence_length": length,
        "batch.global_size": int(row["global_batch"]),
        "batch.micro_size": int(stated_micro[1] if stated_micro else row["micro_batch"]),
        "precision.dtype": "bf16",
        "precision.products": "fp8" if row["precision"] == "fp8" else "dtype",
        "activation_checkpointing.mode": row["activation_checkpointing"] or "none",
        "zero.stage": 3 if re.search(r"ZeRO-3|FSDP(;|=[1-9])", note) else 1,
        "zero.shard_size": int(row["data_shard"]),
        "pipeline.stages": int(row["pipeline"]),
        "pipeline.schedule": row["schedule"] or "1f1b",
        "parallel.tensor": int(row["tensor"]),
        "parallel.context": int(row["context"]),
        # Where a group of experts has the tensor ranks in it, ours has them beside it.
        "parallel.expert": max(1, int(row["expert"]) // int(row["tensor"])),
    }
    if row["compiled"] == "false":
        settings["compile.mode"] = "off"
    if chunks := re.search(r"(\d+) virtual stages", note):
        settings["pipeline.chunks"] = int(chunks[1])
    if "bf16 weights and Adam moments" in note:
        settings |= {"optimizer.state_dtype": "bf16", "precision.main_grad": False}
    if "offloaded" in note:
        settings["offload.optimizer"] = "host"
    return settings


def shares_of(kind: str, factors: np.ndarray) -> dict[str, float]:
    if kind == "rtx4090":  # Its tensor cores are held to half their rate, so they keep that up under load.
        factors = np.where(np.char.endswith(SHARES, "products"), 0, factors)
    scaled = zip(SHARES, np.array(STARTS[kind]) * np.exp(factors), strict=True)
    return {name: min(round(float(share), 3), 1.0) for name, share in scaled if share > 0}


class Row:
    def __init__(self, fields: dict[str, str], binary: Path, folder: Path) -> None:
        self.fields = fields
        self.source = fields["source"]
        self.project = self.source.split(":")[0]
        self.gpus = int(fields["gpus"])
        self.hardware, self.kind = next((name, kind) for start, name, kind in GPUS if fields["gpu"].startswith(start))
        per_node = min(self.gpus, int(fields["gpus_per_node"] or 8))
        launch = [f"--nnodes={self.gpus // per_node}", f"--nproc-per-node={per_node}"]
        self.job = Job(binary, folder, settings_of(fields), launch)

    def log_ratio(self, factors: np.ndarray) -> float:
        """Of the predicted speed to the published one. Whether the job would fit our memory does not count."""
        file = self.job.folder / "hardware.toml"
        shares = "".join(f"efficiency.{name} = {share}\n" for name, share in shares_of(self.kind, factors).items())
        file.write_text(f'version = 1\nbase = "{self.hardware}"\n{shares}')
        speed = self.job.predict(file, "--device-memory=100TiB")["predicted_tokens_per_second"] / self.gpus
        return float(np.log(speed / float(self.fields["tokens_per_s_per_gpu"])))


def fit(errors: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """The likeliest factors, where rows far off count for less."""
    factors = np.zeros(len(SHARES))
    for _ in range(50):
        weights = 1 / (ROW_SPREAD**2 + (errors + slopes @ factors) ** 2)
        weighted = slopes.T * weights
        factors = -np.linalg.solve(weighted @ slopes + np.eye(len(SHARES)) / SHARE_SPREAD**2, weighted @ errors)
    return factors


def write_shares(factors: np.ndarray) -> None:
    for kind in STARTS:
        file = ROOT / "configs" / "hardware" / f"{kind}.toml"
        text = file.read_text()
        for name, share in shares_of(kind, factors).items():
            text = re.sub(rf"^{name} = .*", f"{name} = {share:.2f}", text, flags=re.MULTILINE)
        file.write_text(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, required=True)
    parser.add_argument("table", type=Path, help="a CSV file with the columns that settings_of reads")
    parser.add_argument("--write", action="store_true", help="put the fit to all rows in configs/hardware")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        table = csv.DictReader(arguments.table.read_text(encoding="utf-8-sig").splitlines())
        rows = [Row(fields, arguments.binary, Path(folder) / str(i)) for i, fields in enumerate(table)]

        def errors_at(factors: np.ndarray) -> np.ndarray:
            return np.array(list(pool.map(lambda row: row.log_ratio(factors), rows)))

        step = -0.1
        errors = errors_at(np.zeros(len(SHARES)))
        slopes = np.stack([(errors_at(step * unit) - errors) / step for unit in np.eye(len(SHARES))], axis=1)

        def errors_left_out(groups: list[str]) -> np.ndarray:
            others = {group: np.array(groups) != group for group in groups}
            fits = [fit(errors[others[group]], slopes[others[group]]) for group in groups]
            return np.expm1(list(pool.map(Row.log_ratio, rows, fits)))

        factors = fit(errors, slopes)
        columns = {
            "source left out": errors_left_out([row.source for row in rows]),
            "project left out": errors_left_out([row.project for row in rows]),
            "all fitted": np.expm1(errors_at(factors)),
        }

    print(f"{'':<68}", *columns, sep="  ")
    for i, row in enumerate(rows):
        what = f"{row.project:<28}{row.fields['model']:<17}{f'{row.gpus} {row.hardware}':<16}"
        figures = [f"{column[i]:>+{len(name)}.0%}" for name, column in columns.items()]
        print(f"{what}{row.fields['sequence_length']:>7}", *figures, sep="  ")
    medians = [f"{np.median(abs(column)):>{len(name)}.1%}" for name, column in columns.items()]
    print(f"{'median error':<68}", *medians, sep="  ")
    print("factors:", ", ".join(f"{name} {factor:.2f}" for name, factor in zip(SHARES, np.exp(factors), strict=True)))
    if arguments.write:
        write_shares(factors)


if __name__ == "__main__":
    main()
