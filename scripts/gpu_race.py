"""Times one GPU on Qwen2.5-0.5B's shape in bf16: zerotrain beside Transformers under torch.compile."""

import argparse
import array
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

SHAPE: dict[str, int] = {
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
WARM_UP_STEPS = 3
TIMED_STEPS = 8
LR = 1e-4


@dataclass(frozen=True)
class Workload:
    rows: int
    length: int
    micro_batches: int
    packed: bool = False
    published: str = ""

    @property
    def tokens(self) -> int:
        return self.rows * self.length * self.micro_batches


WORKLOADS = {
    "text": Workload(4, 2048, 4),
    "chat": Workload(4, 2048, 4, packed=True),
    # Its steps are of 524,288 tokens.
    "llmq": Workload(32, 1024, 16, published="llmq publishes 149k tokens/s for this on an H100"),
}


OURS: dict[str, dict[str, str]] = {
    "zerotrain default": {},
    "zerotrain reduce-overhead": {"compile.mode": "reduce-overhead"},
    "zerotrain fp8": {"precision.products": "fp8"},
    "zerotrain offload state": {"offload.optimizer": "host"},
    "zerotrain offload all": {f"offload.{what}": "host" for what in ("optimizer", "weights", "activations")},
    "zerotrain qlora": {"lora.base_dtype": "nf4"},
    "zerotrain muon": {"optimizer.type": "muon"},
}


def chat_lengths(count: int) -> list[int]:
    """Mostly a few hundred tokens, with a long tail."""
    draw = random.Random(0)
    return [min(2048, 16 + int(draw.lognormvariate(5.5, 0.8))) for _ in range(count)]


def write_data(folder: Path, workload: Workload) -> dict[str, object]:
    """Returns the keys that name it. A chat has a token for each byte, which costs what any other id does."""
    if workload.packed:
        lines = (json.dumps({"prompt": "q" * (n // 3), "completion": "a" * (n - n // 3)}) for n in chat_lengths(4000))
        (folder / "chats.jsonl").write_text("\n".join(lines))
        return {"data.train": ["chats.jsonl"]}
    tokens = random.Random(0).choices(range(SHAPE["vocab_size"]), k=1_000_000)
    (folder / "tokens.bin").write_bytes(array.array("I", tokens).tobytes())
    return {"data.train": ["tokens.bin"], "data.token_dtype": "uint32"}


@dataclass
class Result:
    step_seconds: float  # The median.
    peak_bytes: int


def time_zerotrain(binary: Path, switches: dict[str, str], device: str, workload: Workload) -> Result:
    with tempfile.TemporaryDirectory(prefix="zerotrain-race-") as name:
        folder = Path(name)
        keys = {
            "run.output_dir": "out",
            "run.steps": 100_000,  # It is ended long before, and so writes no checkpoint.
            "run.device": device,
            "model.type": "qwen2",
            **{f"model.{key}": value for key, value in SHAPE.items()},
            **write_data(folder, workload),
            "data.sequence_length": workload.length,
            "batch.micro_size": workload.rows,
            "batch.accumulation_steps": workload.micro_batches,
            "optimizer.lr": LR,
            "precision.dtype": "bf16",
            **switches,
        }
        (folder / "run.toml").write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items()))
        metrics, log = folder / "out/metrics.jsonl", folder / "log"
        lines: list[str] = []
        with log.open("w") as errors, subprocess.Popen([binary, "--config", folder / "run.toml"], stderr=errors) as run:
            try:
                while len(lines) < WARM_UP_STEPS + TIMED_STEPS:
                    if run.poll() is not None:
                        raise RuntimeError(log.read_text().strip())
                    time.sleep(0.2)
                    lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
            finally:
                run.kill()
    steps = [json.loads(line) for line in lines[WARM_UP_STEPS : WARM_UP_STEPS + TIMED_STEPS]]
    return Result(statistics.median(step["step_seconds"] for step in steps), steps[-1]["peak_tensor_bytes"])


def time_torch_compile(device: str, workload: Workload) -> Result:
    """The same arithmetic: fp32 master weights and gradients, clipping, fused AdamW. Each block is compiled, and so is
    the head with its loss; the blocks share one compilation. Packed examples are told apart by their positions."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.compiler.reset()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen2", **SHAPE), dtype=torch.float32).train()
    for block in model.model.layers:
        block.compile()

    def head(hidden: Any, labels: Any) -> Any:
        return torch.nn.functional.cross_entropy(model.lm_head(hidden).flatten(0, 1).float(), labels.flatten())

    compiled_head = torch.compile(head)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    batches = torch.randint(
        SHAPE["vocab_size"], (workload.micro_batches, workload.rows, workload.length + 1), device=device
    )
    positions = None
    if workload.packed:
        tokens = workload.rows * workload.length
        counted = torch.cat([torch.arange(n) for n in chat_lengths(tokens // 16)])
        positions = counted[:tokens].view(workload.rows, -1).to(device)
    ends = []
    for _ in range(WARM_UP_STEPS + TIMED_STEPS):
        for batch in batches:
            with torch.autocast(device, torch.bfloat16):
                hidden = model.model(input_ids=batch[:, :-1], position_ids=positions, use_cache=False).last_hidden_state
                loss = compiled_head(hidden, batch[:, 1:])
            (loss / workload.micro_batches).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        ends.append(time.perf_counter())
    seconds = [ends[step] - ends[step - 1] for step in range(WARM_UP_STEPS, len(ends))]
    return Result(statistics.median(seconds), torch.cuda.max_memory_allocated())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--only", default="", metavar="REGEX", help="the contestants to run")
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="by default all")
    parser.add_argument("--rows", type=int, help="in a micro-batch; the workloads' own suit 80 GiB")
    arguments = parser.parse_args()
    contestants: dict[str, Callable[[Workload], Result]] = {
        **{name: partial(time_zerotrain, arguments.binary, switches, "cuda") for name, switches in OURS.items()},
        # Last, because this process keeps its GPU memory.
        "torch.compile": partial(time_torch_compile, "cuda"),
    }
    print(f"The median of {TIMED_STEPS} steps; a workload is micro-batches x rows x tokens.")
    status = 0
    for contestant in filter(re.compile(arguments.only).search, contestants):
        for name in arguments.workload or WORKLOADS:
            workload = replace(WORKLOADS[name], rows=arguments.rows or WORKLOADS[name].rows)
            label = f"{contestant:<27}{name} {workload.micro_batches} x {workload.rows} x {workload.length}"
            try:
                result = contestants[contestant](workload)
            except RuntimeError as error:
                lacks_fp8 = "needs compute capability" in str(error)
                print(f"{label:<48}{'skipped' if lacks_fp8 else 'FAILED'}: {error}", flush=True)
                status |= not lacks_fp8
                continue
            figures = f"{workload.tokens / result.step_seconds:>9,.0f} tokens/s {result.peak_bytes / 2**30:>5.1f} GiB"
            print(f"{label:<48}{figures}  {workload.published}", flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
