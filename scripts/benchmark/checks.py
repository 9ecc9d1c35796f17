"""zerotrain's targets that need no training peer. Each prints its figures, and compares within one run."""

import array
import json
import os
import random
import re
import statistics
import string
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from ours import Run, Zerotrain
from race import MIB, median_ratio, run_in_turn, verdict
from workloads import WORKLOADS, Measurement, Workload

SMALL, LARGER = WORKLOADS["small"], WORKLOADS["135m"]
ONE_MICRO_BATCH = replace(SMALL, micro=1, accumulation=1)
IDLE = Workload(8, 8, 1, 1, 1, 64, sequence=8, micro=1, accumulation=1, timed_steps=1)
ROOT = Path(__file__).resolve().parents[2]


def compare(ours: Zerotrain, rounds: int, ranks: int, key: str, values: tuple[object, object], target: float) -> None:
    def runner(value: object) -> Callable[[], Run]:
        return lambda: ours.train(SMALL, ranks, {key: value})

    base, other = runner(values[0]), runner(values[1])
    results = run_in_turn({"base": lambda: base().measurement(), "other": lambda: other().measurement()}, rounds)
    ratio = median_ratio(results["other"], results["base"])
    print(f"{key} = {values[1]} against {values[0]}: {ratio:.2f}x (target {target}x: {verdict(ratio >= target)})")


def threads(ours: Zerotrain, rounds: int) -> None:
    compare(ours, rounds, 1, "run.threads", (1, 2), 1.7)


def scaling(ours: Zerotrain, _rounds: int) -> None:
    def cost(workload: Workload, settings: dict[str, object]) -> tuple[float, float]:
        run = ours.train(workload, 2, {"zero.stage": 3, **settings})
        return run.first_step_seconds + sum(step["step_seconds"] for step in run.steps), run.steps[-1]["peak_rss_bytes"]

    def show(what: str, base: tuple[float, float], grown: tuple[float, float]) -> None:
        print(f"ten times the {what}: {grown[0] / base[0]:.1f}x the time, {grown[1] / base[1]:.2f}x the peak RSS")

    base = cost(ONE_MICRO_BATCH, {})
    show("layers", base, cost(replace(ONE_MICRO_BATCH, layers=40), {}))
    show("steps", base, cost(ONE_MICRO_BATCH, {"run.steps": 40}))
    with tempfile.TemporaryDirectory() as folder:
        costs = []
        for millions in (10, 100):
            file = Path(folder, f"{millions}.bin")
            file.write_bytes(array.array("H", range(8000)).tobytes() * (125 * millions))
            costs.append(cost(ONE_MICRO_BATCH, {"data.train": [str(file)]}))
        show("data", *costs)
    runs = [ours.train(replace(ONE_MICRO_BATCH, sequence=n, timed_steps=0), 2, {}) for n in (640, 1280, 2560)]
    peaks = [run.steps[-1]["peak_rss_bytes"] for run in runs]
    growth = f"{(peaks[1] - peaks[0]) / 640 / 1024:.0f} and then {(peaks[2] - peaks[1]) / 1280 / 1024:.0f}"
    print(f"from sequence 640 to 1,280 to 2,560, RSS grows by {growth} KiB a token")


def linear_layers(ours: Zerotrain, _rounds: int) -> None:
    settings = {"model.layer_types": ["linear_attention"] * 4}
    for length in (1024, 2048, 4096, 8192):
        run = ours.train(replace(WORKLOADS["qwen3.5"], sequence=length, accumulation=1), 1, settings)
        speed, peak = run.measurement().tokens_per_second, run.steps[-1]["peak_tensor_bytes"] / MIB
        print(f"qwen3.5 with only DeltaNet layers, rows of {length:,}: {speed:,.0f} tokens/s, {peak:,.0f} MiB")


def prediction(ours: Zerotrain, _rounds: int) -> None:
    settings = {"zero.stage": 3, "run.steps": 2}
    idle = ours.train(IDLE, 2, settings).steps[-1]["peak_rss_bytes"]
    growth = ours.train(LARGER, 2, settings).steps[-1]["peak_rss_bytes"] - idle
    ratio = growth / ours.predicted_peak_bytes(LARGER, 2, settings)
    met = verdict(abs(ratio - 1) <= 0.15)
    print(f"135m, RSS growth over an idle rank / predicted peak: {ratio:.3f} (within 15%: {met})")
    for stage in (1, 3):
        eager = {"compile.mode": "off", "zero.stage": stage, "run.steps": 1}
        ratio = ours.predicted_peak_bytes(SMALL, 2, eager) / ours.train(SMALL, 2, eager).steps[-1]["peak_tensor_bytes"]
        print(f"small, ZeRO-{stage}, compile off, predicted / measured peak: {ratio:.3f}")


def offload(ours: Zerotrain, rounds: int) -> None:
    """Its folder is in TMPDIR, which should be on the disk in question."""
    workload = replace(SMALL, layers=32, micro=1, accumulation=4, timed_steps=2)
    variants: dict[str, dict[str, object]] = {
        "none": {},
        "optimizer on disk": {"offload.optimizer": "disk"},
        "all on the host": {f"offload.{what}": "host" for what in ("optimizer", "weights", "activations")},
    }

    def measure(keys: dict[str, object]) -> Measurement:
        return ours.train(workload, 1, {"run.threads": 0, **keys}).measurement()

    results = run_in_turn({name: partial(measure, keys) for name, keys in variants.items()}, rounds)
    moments = 8 * ours.dry_run(workload, 1, {})["parameters"]
    for name in list(variants)[1:]:
        saved = (results["none"][0].peak_rss_bytes - results[name][0].peak_rss_bytes) / moments
        speed = median_ratio(results[name], results["none"])
        print(
            f"offload, {name}: {speed:.2f}x the speed; RSS falls by {saved:.0%} of the moments' {moments / MIB:.0f} MiB"
        )


def save(ours: Zerotrain, _rounds: int) -> None:
    run = ours.train(replace(LARGER, accumulation=1, timed_steps=2), 2, {"checkpoint.every": 1})
    saves = [(float(a), float(b)) for a, b in re.findall(r"in ([\d.]+)s, training paused for ([\d.]+)s", run.log)]
    write, pause = (statistics.mean(times) for times in zip(*saves, strict=True))
    met = verdict(pause < write / 5)
    print(f"135m, a save pauses for {pause:.2f} s and writes for {write:.2f} s (under a fifth: {met})")


def dry_run(ours: Zerotrain, _rounds: int) -> None:
    widest = ["model.hidden_size=16384", "model.intermediate_size=53248", "model.num_hidden_layers=126"]
    widest += [
        "model.num_attention_heads=128",
        "pipeline.stages=16",
        "pipeline.chunks=2",
        "batch.accumulation_steps=32",
    ]
    for name, nodes, sets in (("70B", 128, []), ("405B", 2048, widest)):
        command = [str(ours.binary), "--config", str(ROOT / "configs/llama3-70b.toml"), "--dry-run", "--json"]
        started = time.monotonic()
        with tempfile.TemporaryFile() as report:
            process = subprocess.Popen(
                [*command, "--nnodes", str(nodes), *(f"--set={key}" for key in sets)], stdout=report
            )
            usage = os.wait4(process.pid, 0)[2]
            seconds, peak = time.monotonic() - started, usage.ru_maxrss * 1024 / MIB
            report.seek(0)
            ranks = json.load(report)["world_size"]
        met = verdict(seconds < 5 and peak < 1024)
        print(
            f"Llama 3 {name} on {ranks} ranks, verified dry-run: {seconds:.1f} s, {peak:.0f} MiB (5 s and 1 GiB: {met})"
        )


def clocks() -> tuple[float, float]:
    """Wall time, and the processor time of this process and its children."""
    return time.monotonic(), sum(os.times()[:4])


def tokenizer(ours: Zerotrain, rounds: int) -> None:
    from tokenizers import ByteLevelBPETokenizer, Tokenizer

    draw = random.Random(0)
    words = ["".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 10))) for _ in range(100_000)]
    text = draw.choices(words, [1 / rank for rank in range(1, len(words) + 1)], k=3_000_000)
    documents = [" ".join(text[start : start + 300]) + "." for start in range(0, len(text), 300)]
    with tempfile.TemporaryDirectory() as folder:
        trained = ByteLevelBPETokenizer()
        trained.train_from_iterator(documents[:2000], 16_000, show_progress=False, special_tokens=["<|endoftext|>"])
        trained.save(f"{folder}/tokenizer.json")
        Path(folder, "tokenizer_config.json").write_text('{"eos_token": "<|endoftext|>"}')
        Path(folder, "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
        ratios = []
        for number in range(rounds):
            started = clocks()
            theirs = Tokenizer.from_file(f"{folder}/tokenizer.json").encode_batch_fast(documents)
            middle = clocks()
            command = [str(ours.binary), "tokenize", "text.jsonl", "--tokenizer", ".", "--to", f"shard{number}"]
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
            ratios.append([(b - a) / (c - b) for a, b, c in zip(started, middle, clocks(), strict=True)])
        expected = array.array("H", (token for document in theirs for token in (*document.ids, 0)))
        if Path(folder, "shard0.bin").read_bytes() != expected.tobytes():
            raise RuntimeError("zerotrain and the tokenizers library gave different ids")
    wall, processor = (statistics.median(column) for column in zip(*ratios, strict=True))
    print(
        f"tokenize, {len(expected):,} tokens, the whole command against the tokenizers library in memory: "
        f"{wall:.1f}x its speed, {processor:.1f}x by processor time (target 1x: {verdict(wall >= 1)})"
    )


CHECKS = {
    check.__name__: check for check in (threads, scaling, linear_layers, prediction, offload, save, dry_run, tokenizer)
}
