"""The kernels that set the pace of large models, against PyTorch and against the hardware's limits."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

import gpulab as gl
from gpulab.bench.case import GPULAB, Library
from gpulab.bench.timing import Row, check, microseconds

_SAMPLE = 8  # rows of each result that are checked


def _times(name: str, run: Any, arrays: list[np.ndarray], dtype: gl.DType, expected: np.ndarray, peer: Any) -> Any:
    """Microseconds here and for the peer, each in a graph of ten runs, so that launching it counts for little."""

    def ten(lib: Library, inputs: list[Any]) -> Any:
        return lambda: [run(lib, *inputs) for _ in range(10)]

    ours = gl.capture(ten(GPULAB, [gl.tensor(array, dtype) for array in arrays]))
    check(name, ours()[0][:_SAMPLE].float(), expected, 1e-5 if dtype is gl.float32 else 2e-3)
    if not peer:
        return microseconds(ours) / 10, None
    theirs = peer.in_graph(ten(peer.TORCH, [peer.on_device(array, dtype.name) for array in arrays]))
    return microseconds(ours) / 10, microseconds(theirs, peer.synchronize) / 10


def matmuls(peer: Any) -> Iterator[Row]:
    limits, rng = gl.ceilings(), np.random.default_rng(0)
    for size in (256,) if gl.device_info().is_software else (1024, 4096):
        a, b = rng.standard_normal((2, size, size), np.float32)
        expected = a[:_SAMPLE].astype(np.float64) @ b.T
        for dtype, limit in ((gl.float32, limits.flops), (gl.float16, limits.matrix_flops or limits.flops)):
            name = f"matmul {size}, {dtype.name}"
            times = _times(name, lambda lib, a, b: a @ b.T, [a, b], dtype, expected, peer)
            ours, theirs = (us and 2e-6 * size**3 / us for us in times)
            yield Row(name, ours, theirs, "TFLOP/s", limit / 1e12)


def bandwidth(peer: Any) -> Iterator[Row]:
    rows, size = (512 if gl.device_info().is_software else 16384), 4096
    x = np.random.default_rng(0).standard_normal((rows, size), np.float32)
    top, ones = x[:_SAMPLE].astype(np.float64), np.ones(size, np.float32)
    cases = {
        "rms_norm": (lambda lib, x, w: lib.F.rms_norm(x, (size,), w), top / np.sqrt((top**2).mean(1, keepdims=True))),
        "layer_norm": (lambda lib, x, w: lib.F.layer_norm(x, (size,), w), ((top.T - top.mean(1)) / top.std(1)).T),
        "softmax": (lambda lib, x, w: lib.softmax(x, -1), np.exp(top) / np.exp(top).sum(1, keepdims=True)),
        "silu": (lambda lib, x, w: lib.F.silu(x), top / (1 + np.exp(-top))),
    }
    for op, (run, expected) in cases.items():
        name = f"{op} {rows}x{size}"
        ours, theirs = (us and 2e-3 * x.nbytes / us for us in _times(name, run, [x, ones], gl.float32, expected, peer))
        yield Row(name, ours, theirs, "GB/s", gl.ceilings().bandwidth / 1e9)


def transfers(peer: Any) -> Iterator[Row]:
    array = np.arange(1 << 24, dtype=np.float32)
    there, landed = gl.tensor(array), np.zeros_like(array)
    check("a round trip", there.numpy(), array, 0)
    works: dict[str, list[Any]] = {"from": [lambda: gl.tensor(array)], "to": [there.numpy]}
    if peer and peer.HAS_CUDA:
        host, theirs = peer.TORCH.from_numpy(landed), peer.on_device(array)
        works["from"].append(lambda: theirs.copy_(host))
        works["to"].append(lambda: host.copy_(theirs))
    for direction, (ours, *other) in works.items():
        rate = 1e-3 * array.nbytes / microseconds(other[0], peer.synchronize) if other else None
        yield Row(f"64 MiB {direction} a NumPy array", 1e-3 * array.nbytes / microseconds(ours), rate, "GB/s")
