"""The time of a step's linear-layer products alone, each in the fastest library at hand."""

import ctypes
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from workloads import Workload

# out = a x b, added to what `out` holds if the last argument is 1. `a` and `b` may be transposed views.
Product = Callable[[Any, Any, Any, float], None]


def aten_product(out: Any, a: Any, b: Any, keep: float) -> None:
    out.addmm_(a, b, beta=keep)


def onednn_product(library: Path) -> Product:
    sgemm = ctypes.CDLL(str(library)).dnnl_sgemm
    size, address, number = ctypes.c_int64, ctypes.c_void_p, ctypes.c_float
    sgemm.argtypes = [*[ctypes.c_char] * 2, *[size] * 3, number, address, size, address, size, number, address, size]

    def product(out: Any, a: Any, b: Any, keep: float) -> None:
        forms = [b"N" if matrix.is_contiguous() else b"T" for matrix in (a, b)]
        operands = (a.data_ptr(), max(a.stride()), b.data_ptr(), max(b.stride()))
        if sgemm(*forms, *out.shape, a.shape[1], 1, *operands, keep, out.data_ptr(), out.shape[1]) != 0:
            raise RuntimeError("dnnl_sgemm failed")

    return product


def seconds_per_step(workload: Workload, device: Any) -> float:
    libraries: list[Product] = [aten_product]
    if device.type == "cpu" and (onednn := Path(sys.base_prefix, "lib/libdnnl.so")).exists():
        libraries.append(onednn_product(onednn))
    hidden, tokens = workload.hidden, workload.micro * workload.sequence
    qkv = hidden + 2 * hidden * workload.kv_heads // workload.heads
    # Each is (rows, outputs, inputs). Experts have even shares of the tokens' choices.
    block = [(tokens, qkv, hidden), (tokens, hidden, hidden)]
    rows, width = tokens, workload.intermediate
    if workload.experts:
        rows = tokens * workload.own_keys["num_experts_per_tok"] // workload.experts
        width = workload.own_keys["moe_intermediate_size"]
        block.append((tokens, workload.experts, hidden))
    block += [(rows, 2 * width, hidden), (rows, hidden, width)] * max(workload.experts, 1)
    shapes = [*block * workload.layers, (tokens, workload.vocabulary, hidden)]

    def filled(*shape: int) -> Any:
        return torch.full(shape, 0.01, device=device)

    def clock() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    # Every layer has its own weights and gradient, as in training, where they do not stay in the cache.
    layers = [(shape, filled(*shape[1:]), filled(*shape[1:])) for shape in shapes]
    activations = {(rows, out, inner): [filled(rows, n) for n in (inner, out) * 2] for rows, out, inner in set(shapes)}
    best: dict[tuple[Any, int], float] = defaultdict(lambda: float("inf"))
    for product in libraries * 2:
        spent: dict[tuple[Any, int], float] = defaultdict(float)
        for shape, weight, gradient in layers:
            x, y, dx, dy = activations[shape]
            for form, operands in enumerate([(y, x, weight.T, 0), (dx, dy, weight, 0), (gradient, dy.T, x, 1)]):
                started = clock()
                product(*operands)
                spent[shape, form] += clock() - started
        for key, seconds in spent.items():
            best[key] = min(best[key], seconds)
    return sum(best.values()) * workload.accumulation
