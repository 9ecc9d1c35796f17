"""Imports torch once, then forks a set of ranks for each request on stdin, and answers with a line of JSON.

Importing takes longer than a run of a small workload, and short runs in turn are what evens out a machine's drift.
"""

import json
import multiprocessing
import os
import socket
import statistics
import sys
import time
import traceback
from dataclasses import asdict
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from workloads import Measurement, Workload


def peak_rss_bytes() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def measure(request: dict[str, Any], index: int) -> Measurement:
    import ceiling
    import peers
    import torch

    started = time.perf_counter()
    torch.set_num_threads(1)
    device = torch.device("cpu")
    if request["device"] == "cuda":
        device = torch.device("cuda", index)
        torch.cuda.set_device(device)
    workload = Workload(**request["workload"])
    autocast = workload.dtype == "bf16" and request["peer"] == "ddp"
    rank = peers.Rank(workload, device, request["compiled"], autocast, request["expert_loop"])
    tokens = rank.workload.tokens_per_replica * request["replicas"]
    peers.join_ranks(rank, request["peer"].startswith("deepspeed"), request["shared_memory"])
    if request["peer"] == "ceiling":
        return Measurement(tokens / ceiling.seconds_per_step(rank.workload, device))
    step = peers.PEERS[request["peer"]](rank)
    ends = [time.perf_counter()]
    for _ in range(1 + rank.workload.timed_steps):
        step()
        if device.type == "cuda":
            torch.cuda.synchronize()
        ends.append(time.perf_counter())
    torch.distributed.barrier()
    seconds = statistics.median(end - begin for begin, end in zip(ends[1:], ends[2:], strict=False))
    return Measurement(tokens / seconds, peak_rss_bytes(), ends[0] - started)


def run_rank(request: dict[str, Any], index: int, port: int, answer: Connection) -> None:
    os.environ.update(RANK=str(index), LOCAL_RANK=str(index), WORLD_SIZE=str(request["ranks"]), MASTER_PORT=str(port))
    try:
        answer.send(measure(request, index))
    except Exception as error:
        traceback.print_exc()
        answer.send(f"{type(error).__name__}: {error}".splitlines()[0])


def serve(request: dict[str, Any], import_seconds: float) -> dict[str, Any]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    forking = multiprocessing.get_context("fork")
    processes, waiting = [], []
    for index in range(request["ranks"]):
        reader, writer = forking.Pipe(duplex=False)
        processes.append(forking.Process(target=run_rank, args=(request, index, port, writer)))
        processes[-1].start()
        writer.close()
        waiting.append(reader)
    results: list[Measurement] = []
    try:
        while waiting:
            ready = wait(waiting, timeout=1800)
            result = waiting.pop(waiting.index(ready[0])).recv() if ready else "it hung"  # type: ignore[arg-type]
            if isinstance(result, str):
                return {"error": result}
            results.append(result)
    except EOFError:
        return {"error": "a rank died"}
    finally:
        for process in processes:
            process.kill()
            process.join()
    speed = statistics.mean(result.tokens_per_second for result in results)
    first_step = import_seconds + max(result.first_step_seconds for result in results)
    return asdict(Measurement(speed, max(result.peak_rss_bytes for result in results), first_step))


def main() -> None:
    # Libraries print on stdout, which is for the answers.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
    started = time.perf_counter()
    for module in ["peers", *sys.argv[1:]]:
        __import__(module)
    import_seconds = time.perf_counter() - started
    for line in sys.stdin:
        print(json.dumps(serve(json.loads(line), import_seconds)), file=answers)


if __name__ == "__main__":
    main()
