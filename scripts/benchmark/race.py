"""zerotrain and its peers, in turn, on one workload."""

import json
import os
import re
import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import IO

from ours import Zerotrain
from workloads import PIPELINE_MICRO_BATCHES, WORKLOADS, Measurement, Workload

MIB = 2**20

# By workload: ours, the peers of which the best counts, and the ratio aimed for.
LLAMA_TARGETS = [
    ("zerotrain-2", "deepspeed-2|fsdp2", 1.7),
    ("zerotrain-2", "ddp", 1.0),
    ("zerotrain-3", "deepspeed-3|fsdp2", 1.7),
    ("zerotrain-3", "ddp", 1.0),
    ("zerotrain-pipeline", "deepspeed-pipeline|torch-pipeline", 1.4),
    ("zerotrain-tensor", "torch-tensor", 1.5),
    ("zerotrain-bf16", r"(ddp|fsdp2|deepspeed-1)-bf16", 1.0),
]
SPEED_TARGETS = {
    "small": [("zerotrain-1", "ceiling", 0.85), ("zerotrain-1", "ddp", 1.3), *LLAMA_TARGETS],
    "135m": [("zerotrain-1", "ceiling", 0.8), ("zerotrain-1", "ddp", 1.5), *LLAMA_TARGETS],
    "qwen3.5": [("zerotrain-1", r"ddp|fsdp2|deepspeed-\d", 2.0)],
    "routed": [("zerotrain-1", r"ddp|fsdp2|deepspeed-\d", 2.0), ("zerotrain-1", "ceiling", 0.75)],
}
# glibc otherwise hands large tensors back to the system, and takes a page fault for each page of the next.
TUNED_ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
# What holds zerotrain, oneDNN, MKL and PyTorch's own kernels to AVX2.
AVX2_ONLY = {
    "ZEROTRAIN_CPU_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
}
SHARDED_PEERS = r"fsdp2|deepspeed-\d"


@dataclass
class Peers:
    """The peers' servers: DeepSpeed has its own, so that its modules weigh on no other peer's memory."""

    python: Path
    onednn_blas: Path
    device: str
    log: IO[str]
    prefer_onednn: bool | None = None
    servers: dict[tuple[bool, bool, bool], "subprocess.Popen[str]"] = field(default_factory=dict)

    def faster_with_onednn(self, ranks: int) -> bool:
        """Every peer gets the library of fp32 products with which DDP is faster."""
        if self.prefer_onednn is None and self.device == "cpu":
            trial = replace(WORKLOADS["small"], accumulation=2)
            runs = {name: partial(self.run, name, trial, ranks) for name in ("ddp+onednn", "ddp+mkl")}
            ratio = median_ratio(*run_in_turn(runs, 3).values())
            self.prefer_onednn = ratio > 1
            print(f"with oneDNN, DDP has {ratio:.2f}x its speed with MKL; the peers get the faster", flush=True)
        return bool(self.prefer_onednn)

    def server(self, deepspeed: bool, onednn: bool, tuned: bool) -> "subprocess.Popen[str]":
        key = (deepspeed, onednn, tuned)
        if key not in self.servers:
            preloaded = {"LD_PRELOAD": str(self.onednn_blas)} if onednn else {}
            self.servers[key] = subprocess.Popen(
                [self.python, Path(__file__).with_name("peer_server.py"), *["deepspeed"] * deepspeed],
                env={**os.environ, **preloaded, **(TUNED_ALLOCATOR if tuned else {}), "DS_ACCELERATOR": self.device},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self.log,
                text=True,
            )
        return self.servers[key]

    def run(self, name: str, workload: Workload, ranks: int) -> Measurement:
        peer, *options = name.split("+")
        onednn = "onednn" in options or ("mkl" not in options and self.faster_with_onednn(ranks))
        server = self.server(peer.startswith("deepspeed"), onednn, "lean" not in options)
        request = {
            "peer": peer.removesuffix("-bf16"),
            "workload": asdict(workload),
            "device": self.device,
            "ranks": ranks,
            "replicas": 1 if peer.endswith(("pipeline", "tensor")) else ranks,
            "compiled": "compile" in options,
            "shared_memory": "shm" in options,
            "expert_loop": "loop" in options,
        }
        assert server.stdin and server.stdout
        if server.poll() is None:
            print(json.dumps(request), file=server.stdin, flush=True)
        answer = json.loads(server.stdout.readline() or '{"error": "its libraries could not be imported"}')
        if "error" in answer:
            raise RuntimeError(answer["error"])
        return Measurement(**answer)

    def close(self) -> None:
        for server in self.servers.values():
            server.communicate()


def contestants(workload: Workload, ranks: int, ours: Zerotrain, peers: Peers) -> dict[str, Callable[[], Measurement]]:
    """In the order in which they run, which keeps each of ours near the peers that it is held against."""
    piped = replace(workload, accumulation=PIPELINE_MICRO_BATCHES)
    found: dict[str, Callable[[], Measurement]] = {}
    if workload.model_type == "llama" or workload.experts:
        # The ceiling calls oneDNN itself, and tries MKL too.
        found["ceiling"] = partial(peers.run, "ceiling+mkl", workload, ranks)

    def add(name: str, shape: Workload, settings: dict[str, object], rivals: list[str]) -> None:
        found[name] = lambda: ours.train(shape, ranks, settings).measurement()
        for rival in rivals:
            shared_memory = ["+shm"] if rival.startswith("deepspeed") and ours.device == "cpu" else []
            for variant in ["", "+compile", *shared_memory, *["+loop"] * bool(workload.experts)]:
                found[rival + variant] = partial(peers.run, rival + variant, shape, ranks)

    add("zerotrain-1", workload, {"zero.stage": 1}, ["ddp", "deepspeed-1"])
    add(
        "zerotrain-bf16",
        replace(workload, dtype="bf16"),
        {"zero.stage": 1},
        ["ddp-bf16", "fsdp2-bf16", "deepspeed-1-bf16"],
    )
    add("zerotrain-2", workload, {"zero.stage": 2}, ["deepspeed-2", "fsdp2"])
    add("zerotrain-3", workload, {"zero.stage": 3}, ["deepspeed-3"])
    # The tuned allocator keeps what it has had, so memory is compared without it.
    for rival in ("fsdp2+lean", "deepspeed-3+lean"):
        found[rival] = partial(peers.run, rival, workload, ranks)
    if workload.experts:
        add("zerotrain-expert", workload, {"parallel.expert": ranks}, [])
    if ranks == 2 and workload.model_type == "llama":
        pipeline: dict[str, object] = {"pipeline.stages": 2, "pipeline.schedule": "zero_bubble"}
        add("zerotrain-pipeline", piped, pipeline, ["deepspeed-pipeline", "torch-pipeline"])
        if workload.heads % ranks == 0:
            add("zerotrain-tensor", workload, {"parallel.tensor": ranks}, ["torch-tensor"])
            add("zerotrain-context", workload, {"parallel.context": ranks}, [])
    return found


def run_in_turn(runs: Mapping[str, Callable[[], Measurement]], rounds: int) -> dict[str, list[Measurement]]:
    results: dict[str, list[Measurement]] = {name: [] for name in runs}
    for number in range(1, rounds + 1):
        for name in list(results):
            try:
                results[name].append(runs[name]())
                print(f"round {number}: {name}: {results[name][-1].tokens_per_second:,.0f} tokens/s", file=sys.stderr)
            except RuntimeError as error:
                print(f"{name} did not run: {error}", flush=True)
                del results[name]
    return results


def median_ratio(ours: list[Measurement], theirs: list[Measurement]) -> float:
    """Of speeds, round by round, so that the machine's drift cancels."""
    return statistics.median(a.tokens_per_second / b.tokens_per_second for a, b in zip(ours, theirs, strict=True))


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def report(workload_name: str, results: dict[str, list[Measurement]]) -> None:
    def rss(name: str) -> float:
        return statistics.median(run.peak_rss_bytes for run in results[name])

    def variants(pattern: str) -> list[str]:
        return [name for name in results if re.fullmatch(rf"({pattern})(\+.*)?", name)]

    print(f"\n| {workload_name} | tokens/s | lowest-highest | of ceiling | peak RSS, MiB | first step, s |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, runs in results.items():
        speeds = [run.tokens_per_second for run in runs]
        cells = [name, f"{statistics.median(speeds):,.0f}", f"{min(speeds):,.0f}-{max(speeds):,.0f}"]
        cells.append(f"{median_ratio(runs, results['ceiling']):.0%}" if "ceiling" in results else "")
        first_step = statistics.median(run.first_step_seconds for run in runs)
        cells += ["", ""] if name == "ceiling" else [f"{rss(name) / MIB:,.0f}", f"{first_step:.1f}"]
        print("| " + " | ".join(cells) + " |")
    print()
    for name, pattern, target in SPEED_TARGETS[workload_name]:
        if name in results and variants(pattern):
            ratio, best = min((median_ratio(results[name], results[rival]), rival) for rival in variants(pattern))
            print(f"{name} / {best}: median ratio {ratio:.2f}x (target {target}x: {verdict(ratio >= target)})")
    if {"zerotrain-bf16", "zerotrain-1"} <= results.keys():
        ratio = median_ratio(results["zerotrain-bf16"], results["zerotrain-1"])
        print(f"zerotrain-bf16 / zerotrain-1: median ratio {ratio:.2f}x (target with bf16 units 1.5x)")
    if "zerotrain-3" in results and variants(SHARDED_PEERS):
        leanest = min(variants(SHARDED_PEERS), key=rss)
        ratio = rss("zerotrain-3") / rss(leanest)
        print(f"zerotrain-3 / {leanest}: peak RSS {ratio:.2f}x (target 0.6x: {verdict(ratio <= 0.6)})", flush=True)
