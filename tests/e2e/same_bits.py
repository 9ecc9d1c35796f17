"""Trains a spread of tiny jobs with this checkout and with another binary, and compares the final weights' hashes.

It is for changes that must leave every result as it was. Bits depend on the processor, so both run here.
"""

import argparse
import hashlib
import random
import sys
import tempfile
from pathlib import Path

from harness import BINARY, tiny_settings, train

CHOICES = {
    "model.type": ["llama", "mistral", "qwen2", "qwen3"],
    "model.tie_word_embeddings": [False, True],
    "model.attention_dropout": [0, 0.1],
    "model.freeze": [[], ["model.layers.0.*"]],
    "optimizer.type": ["adamw", "sgd"],
    "precision.dtype": ["fp32", "bf16", "fp16"],
    "precision.main_grad": [False, True],
    "compile.mode": ["off", "default", "default"],
    "activation_checkpointing.mode": ["none", "selective", "full"],
    "zero.stage": [0, 1, 2, 3],
    "zero.round_robin_gradients": [False, True],
    "zero.overlap_comm": [False, True],
    "zero.contiguous_gradients": [False, True],
    "zero.reduce_bucket_size": [300, 3000, 1_000_000],
    "pipeline.stages": [1, 2],
    "pipeline.schedule": ["gpipe", "1f1b", "interleaved", "zero_bubble"],
}


def draw_job(seed):
    draw = random.Random(seed)
    job = {key: draw.choice(values) for key, values in CHOICES.items()}
    if job["pipeline.stages"] == 1 or job["compile.mode"] == "off":
        del job["pipeline.schedule"]
    if job["precision.dtype"] == "fp16":
        job["precision.initial_loss_scale"] = 64
    if draw.random() < 0.25:
        job["lora.rank"] = 4
    return job, draw.choice([1, 2, 3] if job["pipeline.stages"] == 1 else [2, 4])


def hash_of(binary, job, ranks):
    with tempfile.TemporaryDirectory() as scratch:
        run = train(tiny_settings(Path(scratch)) | job, ranks=ranks, binary=binary)
        assert run.weight_bytes, "the run exported no weights"
        return hashlib.sha256(b"".join(run.weight_bytes)).hexdigest()[:16]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/same-bits", description=__doc__)
    parser.add_argument("other", type=Path, help="a zerotrain binary from before the change")
    parser.add_argument("--jobs", type=int, default=40)
    options = parser.parse_args()
    differing = 0
    for seed in range(options.jobs):
        job, ranks = draw_job(seed)
        before, after = (hash_of(binary, job, ranks) for binary in (options.other.resolve(), BINARY))
        differing += before != after
        print(seed, before, "same" if before == after else f"is now {after}, on {ranks} ranks with {job}", flush=True)
    print(f"{differing} of {options.jobs} jobs differ")
    sys.exit(differing > 0)
