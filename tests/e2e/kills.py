"""Gives a job accidents at seeded random moments, runs the same command after each, and compares with an unbroken run.

An accident is a SIGKILL, a SIGHUP, or a disk that is full for a moment or for good, on one node or on two.
"""

import argparse
import contextlib
import os
import random
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

from harness import Run, build_shim, tiny_settings, train
from jobs import PATIENCE_SECONDS, Jobs, is_alive, kill_all, logged_steps, wait_until

STEPS = 16
RANKS = 2
ACCIDENTS = ["SIGKILL", "SIGHUP", "full for a moment", "full for good"]
# A node that is killed before it has met the other leaves that one waiting.
PATIENCE = ["--rdzv-conf", "timeout=10"]


def wait_for_a_moment(nodes, folder, draw, start_seconds, step_seconds):
    if draw.random() < 0.2:
        time.sleep(draw.uniform(0.05, start_seconds))
        return
    # Until this job's first step, the metrics may still be the last one's.
    wait_until(lambda: f"/{STEPS}  loss" in nodes[0].said or not nodes[0].running)
    target = min(logged_steps(folder) + draw.randint(0, 5), STEPS)
    wait_until(lambda: logged_steps(folder) >= target or not nodes[0].running)
    time.sleep(draw.uniform(0, step_seconds))


def suffer(accident, nodes, folder, draw, full_flag):
    """Checks how the job ends. Returns whether the accident found it running."""
    victim = draw.choice(nodes)
    struck = victim.running
    ranks = victim.children
    pids = draw.choice([[victim.pid], [victim.pid, *ranks], ranks[:1], ranks[-1:]]) or [victim.pid]
    if accident.startswith("full"):
        full_flag.touch()
        if accident == "full for a moment":
            time.sleep(draw.uniform(0.1, 1))
            full_flag.unlink()
    elif struck and accident == "SIGKILL":
        kill_all(pids)
    elif struck:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGHUP)
    statuses = {node.process.wait(PATIENCE_SECONDS) for node in nodes}
    wait_until(lambda: not any(map(is_alive, ranks)))
    full_flag.unlink(missing_ok=True)
    said = "".join(node.said for node in nodes)
    assert "damaged" not in said, said
    story = f"{accident}: exit {statuses}:\n{said}"
    if accident == "SIGKILL":
        assert statuses <= {0, 1, -signal.SIGKILL}, story
        assert 1 not in statuses or -signal.SIGKILL in statuses or "SIGKILL" in said, story
    elif accident == "SIGHUP":
        assert statuses in ({0}, {75}), story
        assert (folder / f"checkpoints/step-{logged_steps(folder)}").exists(), story
    else:
        assert statuses == {0} or (accident == "full for good" and statuses == {1} and "No space left" in said), story
    return struck


def survive_kills(folder, kills, seed):
    """Returns counts of what happened. A run that reaches its end is compared, and a new one takes its place."""
    settings = tiny_settings(folder) | {
        "run.steps": STEPS,
        "run.eval_every": 4,
        "model.attention_dropout": 0.1,
        "data.validation": [folder / "tokens.bin"],
        "data.validation_samples": 8,
        "data.shuffle": True,
        "batch.global_size": 8,
        "lr_schedule.type": "cosine",
        "lr_schedule.warmup_steps": 5,
        "zero.stage": 3,
        "precision.dtype": "bf16",
        "checkpoint.every": 1,
        "checkpoint.keep": 1,
    }
    began = time.monotonic()
    unbroken = train(settings, ranks=RANKS)
    steps_seconds = sum(unbroken.column("step_seconds"))
    start_seconds = time.monotonic() - began - steps_seconds
    draw = random.Random(seed)
    full_flag = folder / "full"
    disk = {"LD_PRELOAD": build_shim("faulty_disk", folder), "FAULT": "full", "FAULT_WHILE": full_flag}
    counts = Counter()
    while counts["accidents"] < kills:
        counts["runs"] += 1
        output = settings["run.output_dir"] = folder / f"struck-{counts['runs']}"
        env = disk | {"FAULT_PATH": f"{output}/*"}
        while counts["accidents"] < kills and not Run(output).final.exists():
            accident, two_nodes = ACCIDENTS[counts["accidents"] % len(ACCIDENTS)], draw.random() < 0.5
            with Jobs() as jobs:
                if two_nodes:
                    nodes = jobs.train_on_nodes(settings, *PATIENCE, env=env)
                else:
                    nodes = [jobs.train(settings, "--nproc-per-node", RANKS, env=env)]
                wait_for_a_moment(nodes, output, draw, start_seconds, steps_seconds / STEPS)
                if suffer(accident, nodes, output, draw, full_flag):
                    counts.update({"accidents": 1, accident: 1, "on two nodes": int(two_nodes)})
            assert Run(output).weight_bytes in ([], unbroken.weight_bytes)
        run = train(settings, ranks=RANKS)
        assert run.weight_bytes == unbroken.weight_bytes != []
        assert [line["step"] for line in run.lines] == [line["step"] for line in unbroken.lines]
        assert run.validation == unbroken.validation
        for field in ("loss", "grad_norm", "lr"):
            assert run.column(field) == unbroken.column(field), field
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/kill-test", description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        outcome = survive_kills(Path(scratch), options.kills, options.seed)
    print(", ".join(f"{count} {what}" for what, count in outcome.items()) + "; all bit-identical to an unbroken run")
