"""The CUDA binary, and jobs that between them take every route that a GPU has."""

import ctypes
import json
import os
import random
from pathlib import Path

import pytest
from harness import BINARY, TINY_LLAMA, tiny_settings

# On a machine with a GPU, scripts/test's own binary is the CUDA one.
_named = os.environ.get("ZEROTRAIN_CUDA_BINARY") or (BINARY if BINARY.parent.name.startswith("build-cuda") else None)
CUDA_BINARY = Path(_named).resolve() if _named else None
needs_cuda_binary = pytest.mark.skipif(
    CUDA_BINARY is None, reason="needs the CUDA build: set ZEROTRAIN_CUDA_BINARY, as .ci/run does"
)
MODES = ["off", "default", "reduce-overhead"]
# LibTorch's attention takes these heads; TINY_LLAMA's go to our own.
ALIGNED_LLAMA = {**TINY_LLAMA, "hidden_size": 64, "intermediate_size": 88, "head_dim": 32, "num_hidden_layers": 4}


def count_gpus():
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    return count.value if driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 else 0


def write_examples(path, fields=("prompt", "completion")):
    draw = random.Random(0)

    def words():
        return "".join(draw.choices("abc de", k=draw.randint(1, 12)))

    path.write_text("".join(json.dumps({field: words() for field in fields}) + "\n" for _ in range(600)))
    return path


def variant_settings(folder, variant):
    """A 3-step job from a random start, with biases, packed examples, pairs, a sliding window or dropout."""
    settings = {key: value for key, value in tiny_settings(folder).items() if not key.startswith("model.")}
    model = {"type": "qwen2" if variant == "plain" else "qwen3", **ALIGNED_LLAMA}
    if variant == "window":
        model |= {"type": "mistral", "sliding_window": 9}
    elif variant == "dropout":
        model = {"type": "gpt2", "vocab_size": 1031, "n_embd": 64, "n_layer": 2, "n_head": 2, "n_positions": 64}
        model |= {"attn_pdrop": 0.1, "resid_pdrop": 0.1, "embd_pdrop": 0.1}
    elif variant == "packed":
        model["vocab_size"] = 256
        settings["data.train"] = [write_examples(folder / "examples.jsonl")]
    elif variant == "pairs":
        model["vocab_size"] = 256
        settings["data.train"] = [write_examples(folder / "pairs.jsonl", ("prompt", "chosen", "rejected"))]
        settings |= {"dpo.beta": 0.3, "lora.dropout": 0.2, "lora.also_train": ["*embed*"]}
    return {
        **settings,
        **{f"model.{key}": value for key, value in model.items()},
        "run.device": "cuda",
        "data.sequence_length": 40,
        "data.validation": settings["data.train"],
        "data.validation_samples": 5,
        "batch.global_size": 16,
    }
