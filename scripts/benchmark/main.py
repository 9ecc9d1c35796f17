"""Runs zerotrain and its peers in turn, and prints medians, ratios and targets. All of it takes hours on two cores;
for the headline alone: scripts/bench small --only 'zerotrain-1|ddp'"""

import argparse
import os
import re
import tempfile
from dataclasses import replace
from pathlib import Path

from checks import CHECKS
from ours import Zerotrain
from race import AVX2_ONLY, Peers, contestants, report, run_in_turn
from workloads import WORKLOADS


def describe_processor() -> str:
    """A virtual machine's name for it may leave the generation out, which the family and the model give."""
    text = Path("/proc/cpuinfo").read_text()
    names, families, models = (
        re.findall(rf"^{key}\s*: (.*)", text, re.MULTILINE) for key in ("model name", "cpu family", "model")
    )
    units = [flag for flag in ("avx2", "avx512f", "avx512_bf16") if flag in text.split()]
    return f"{len(names)} x {names[0]} (family {families[0]}, model {models[0]}; {', '.join(units)})"


def main() -> None:
    parts = [*WORKLOADS, *CHECKS]
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}; by default all")
    parser.add_argument(
        "--only", default=".*", metavar="REGEX", help="the contestants to run, such as 'ddp(\\+compile)?'"
    )
    parser.add_argument("--rounds", type=int, default=5, help="runs of each contestant (default 5)")
    parser.add_argument("--steps", type=int, help="timed steps in a run, after one that warms up")
    parser.add_argument("--ranks", type=int, default=2, help="each has one thread, or one GPU (default 2)")
    parser.add_argument("--avx2", action="store_true", help="hold every contestant, and the ceiling, to AVX2")
    for given_by_the_script in ("--binary", "--device", "--peer-python", "--onednn-blas"):
        parser.add_argument(given_by_the_script, required=True, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"there is no part {', '.join(sorted(unknown))}; choose from {', '.join(parts)}")

    if arguments.avx2:
        os.environ.update(AVX2_ONLY)
    ours = Zerotrain(Path(arguments.binary), arguments.device)
    with tempfile.NamedTemporaryFile("w", prefix="zerotrain-peers-", suffix=".log", delete=False) as log:
        print(f"{arguments.device}; {describe_processor()}; the peers log to {log.name}", flush=True)
        peers = Peers(Path(arguments.peer_python), Path(arguments.onednn_blas), arguments.device, log)
        for part in arguments.parts or parts:
            if part in CHECKS:
                CHECKS[part](ours, arguments.rounds)
                continue
            workload = replace(WORKLOADS[part], timed_steps=arguments.steps or WORKLOADS[part].timed_steps)
            runs = contestants(workload, arguments.ranks, ours, peers)
            chosen = {name: run for name, run in runs.items() if re.fullmatch(arguments.only, name)}
            report(part, run_in_turn(chosen, arguments.rounds))
        peers.close()


if __name__ == "__main__":
    main()
