"""Runs zerotrain on a workload."""

import array
import json
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workloads import Measurement, Workload


@dataclass
class Run:
    steps: list[dict[str, Any]]  # The lines of metrics.jsonl.
    first_step_seconds: float
    log: str

    def measurement(self) -> Measurement:
        speed = statistics.median(step["tokens_per_second"] for step in self.steps[1:])
        return Measurement(speed, self.steps[-1]["peak_rss_bytes"], self.first_step_seconds)


@dataclass
class Zerotrain:
    binary: Path
    device: str

    @contextmanager
    def command(
        self, workload: Workload, ranks: int, settings: Mapping[str, object]
    ) -> Iterator[tuple[list[str], Path]]:
        """The command line of a job in a temporary folder, and its output_dir."""
        with tempfile.TemporaryDirectory(prefix="zerotrain-bench-") as name:
            folder = Path(name)
            tokens = random.Random(0).choices(range(workload.vocabulary), k=200_000)
            (folder / "tokens.bin").write_bytes(array.array("H", tokens).tobytes())
            keys = {
                "run.output_dir": "out",
                "run.steps": 1 + workload.timed_steps,
                "run.device": self.device,
                "run.threads": 1,
                "model.type": workload.model_type,
                **{f"model.{key}": value for key, value in workload.model_keys().items()},
                "data.train": ["tokens.bin"],
                "data.sequence_length": workload.sequence,
                "batch.micro_size": workload.micro,
                "batch.accumulation_steps": workload.accumulation,
                "precision.dtype": workload.dtype,
                **settings,
            }
            (folder / "run.toml").write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items()))
            yield [str(self.binary), "--config", f"{folder}/run.toml", "--nproc-per-node", str(ranks)], folder / "out"

    def train(self, workload: Workload, ranks: int, settings: Mapping[str, object]) -> Run:
        with self.command(workload, ranks, settings) as (command, output), tempfile.TemporaryFile("w+") as errors:
            metrics = output / "metrics.jsonl"
            started = time.monotonic()
            with subprocess.Popen(command, stderr=errors) as process:
                while process.poll() is None and not (metrics.exists() and metrics.stat().st_size > 0):
                    time.sleep(0.02)
                first_step_ended = time.monotonic() - started
            if process.returncode != 0:
                errors.seek(0)
                raise RuntimeError(errors.read().strip().splitlines()[-1])
            steps = [json.loads(line) for line in metrics.read_text().splitlines()]
            return Run(steps, first_step_ended - steps[0]["step_seconds"], (output / "logs/rank-0.log").read_text())

    def dry_run(self, workload: Workload, ranks: int, settings: Mapping[str, object]) -> Any:
        with self.command(workload, ranks, settings) as (command, _):
            return json.loads(subprocess.check_output([*command, "--dry-run", "--json"]))

    def predicted_peak_bytes(self, workload: Workload, ranks: int, settings: Mapping[str, object]) -> int:
        return max(int(rank["peak_tensor_bytes"]) for rank in self.dry_run(workload, ranks, settings)["ranks"])
