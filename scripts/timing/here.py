"""Measures this CPU, trains varied jobs beside their predictions, and races the layouts that `plan` lists."""

import argparse
import json
import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path

from jobs import Job, Settings, decoder, gpt2


def batch(length: int, micro: int, rows: int) -> Settings:
    return {"data.sequence_length": length, "batch.micro_size": micro, "batch.global_size": rows}


TINY = decoder("llama", 96, 256, 4, 4, 2, 256)
SMALL = decoder("llama", 256, 768, 6, 4, 2, 4096)
WIDE = decoder("qwen3", 768, 2048, 4, 12, 4, 8192) | {"model.head_dim": 64}
ROUTED = decoder("mixtral", 256, 384, 4, 4, 2, 1024) | {"model.num_local_experts": 8, "model.num_experts_per_tok": 2}
# Each has its ranks, and its settings.
JOBS = {
    "tiny": (1, TINY | batch(64, 8, 16) | {"run.threads": 1}),
    "two threads": (1, SMALL | batch(128, 4, 8) | {"run.threads": 2}),
    "ZeRO-1": (2, SMALL | batch(128, 4, 16)),
    "ZeRO-3, few tokens": (2, WIDE | batch(64, 1, 4) | {"zero.stage": 3}),
    "ZeRO-2, bf16": (2, WIDE | batch(128, 2, 4) | {"zero.stage": 2, "precision.dtype": "bf16"}),
    "long rows": (2, SMALL | batch(1024, 1, 2) | {"activation_checkpointing.mode": "full"}),
    "1f1b": (2, SMALL | batch(128, 2, 8) | {"pipeline.stages": 2}),
    "zero_bubble, GPT-2": (
        2,
        gpt2(384, 6, 6, 2048, 128) | batch(128, 1, 8) | {"pipeline.stages": 2, "pipeline.schedule": "zero_bubble"},
    ),
    "tensor": (2, WIDE | batch(256, 1, 2) | {"parallel.tensor": 2}),
    "context": (2, SMALL | batch(512, 1, 2) | {"parallel.context": 2}),
    "experts": (2, ROUTED | batch(128, 4, 16) | {"parallel.expert": 2}),
    "offload": (2, WIDE | batch(128, 1, 4) | {"offload.optimizer": "host", "offload.weights": "host"}),
    "LoRA": (2, WIDE | batch(128, 2, 4) | {"lora.targets": ["all-linear"]}),
    "Muon": (2, SMALL | batch(128, 2, 8) | {"optimizer.type": "muon"}),
    "eager": (2, SMALL | batch(128, 4, 8) | {"compile.mode": "off"}),
    "four ranks": (4, SMALL | batch(128, 2, 16) | {"pipeline.stages": 2}),
}
RACES = {"small": SMALL | batch(128, 1, 16), "wide": WIDE | batch(64, 1, 4), "long": SMALL | batch(768, 1, 2)}


def step_seconds(job: Job, steps: int, *flags: str) -> float:
    """The median, after two steps."""
    job.run(f"--set=run.steps={steps}", *flags)
    lines = (job.folder / "out" / "metrics.jsonl").read_text().splitlines()
    shutil.rmtree(job.folder / "out")
    return float(statistics.median(json.loads(line)["step_seconds"] for line in lines[2:]))


def check_predictions(binary: Path, folder: Path, hardware: Path, steps: int) -> None:
    errors = []
    print(f"\n{'job':<22}{'predicted':>12}{'measured':>12}{'error':>8}")
    for name, (ranks, settings) in JOBS.items():
        job = Job(binary, folder, settings, [f"--nproc-per-node={ranks}"])
        predicted, measured = job.predict(hardware)["predicted_step_seconds"], step_seconds(job, steps)
        errors.append(predicted / measured - 1)
        print(f"{name:<22}{1000 * predicted:>9.1f} ms{1000 * measured:>9.1f} ms{errors[-1]:>+8.0%}", flush=True)
    print(f"median error: {statistics.median(map(abs, errors)):.1%}")


def check_choices(binary: Path, folder: Path, hardware: Path, steps: int, rounds: int) -> None:
    for name, settings in RACES.items():
        job = Job(binary, folder, settings, ["--nproc-per-node=2"])
        layouts = json.loads(job.run("--json", f"--hardware={hardware}", command=("plan",)))["layouts"]
        flags = [[f"--set={one}" for one in layout["set"]] for layout in layouts]
        times = [[step_seconds(job, steps // 2, *own) for own in flags] for _ in range(rounds)]
        # Other programs only ever slow a run down.
        bests = [min(own) for own in zip(*times, strict=True)]
        print(f"\n{name}: the first layout takes {bests[0] / min(bests):.2f} of the fastest one's time")
        for layout, seconds in zip(layouts, bests, strict=True):
            print(f"{1000 * layout['predicted_step_seconds']:>9.1f} ms{1000 * seconds:>9.1f} ms ", *layout["set"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=12, help="in each run")
    parser.add_argument("--rounds", type=int, default=5, help="of each race; 0 leaves the races out")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        hardware = Path(name) / "here.toml"
        subprocess.run([arguments.binary, "doctor", "--device=cpu", "--measure", hardware], check=True)
        check_predictions(arguments.binary, Path(name), hardware, arguments.steps)
        if arguments.rounds > 0:
            check_choices(arguments.binary, Path(name), hardware, arguments.steps, arguments.rounds)


if __name__ == "__main__":
    main()
