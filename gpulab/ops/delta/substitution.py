"""The triangular solve inside a chunk of the delta rule, as an op of its own."""

from __future__ import annotations

import math
from typing import Any

from gpulab import dtypes
from gpulab.arithmetic import power_of_two_above
from gpulab.errors import LimitError
from gpulab.graph import record
from gpulab.ops.creation import as_tensor
from gpulab.ops.matmul.linear import multiply, swapped
from gpulab.runtime import device as runtime
from gpulab.tensors.launch import fits_binding, launch
from gpulab.tensors.tensor import Tensor, allocate, narrowed


def chunk_substitution(akk: Tensor, rhs_k: Tensor, rhs_v: Tensor) -> tuple[Tensor, Tensor]:
    """`w_wy, u`: (I - akk)^-1 times each right side, by forward substitution in float32.

    akk is [batch, heads, chunks, C, C], and only its strictly lower triangle is read. The right sides are
    [batch, heads, chunks, C, K] and [batch, heads, chunks, C, V]. Any other leading axes work too.
    """
    akk, rhs_k, rhs_v = as_tensor(akk), as_tensor(rhs_k), as_tensor(rhs_v)
    if akk.ndim < 2 or akk.shape[-1] != akk.shape[-2]:
        raise ValueError(f"chunk_substitution: akk must end in square matrices, got shape {akk.shape}")
    for name, x in {"akk": akk, "rhs_k": rhs_k, "rhs_v": rhs_v}.items():
        if not x.dtype.is_floating_point:
            raise TypeError(f"chunk_substitution: {name} must be floating-point, got {x.dtype}; convert with float()")
        if x.shape[:-1] != akk.shape[:-1]:
            raise ValueError(
                f"chunk_substitution: {name} {x.shape} and akk {akk.shape} may differ only in the last axis"
            )
    if akk.shape[-1] > (most := 4 * runtime.current().info.threads):
        raise LimitError(f"chunk_substitution: akk has shape {akk.shape}, and the device solves up to {most} rows")
    return _solved(akk, rhs_k), _solved(akk, rhs_v)


def _solved(a: Tensor, y: Tensor) -> Tensor:
    x = _solve(a, y, allocate(y.shape, dtypes.promote(a.dtype, y.dtype)), transposed=False)

    def backward(g: Tensor, a: Tensor, x: Tensor) -> tuple[Any, ...]:
        y_grad = _solve(a, g, allocate(x.shape, x.dtype), transposed=True)
        return lambda: multiply(y_grad, swapped(x), dtypes.float32, "chunk_substitution_grad_akk").tril(-1), y_grad

    return record("chunk_substitution", x, (a, y), backward, (a, x))


def _solve(a: Tensor, y: Tensor, x: Tensor, transposed: bool) -> Tensor:
    """Fills x with (I - A)^-1 y, or with (I - A^T)^-1 y."""
    axis = next((axis for axis, size in enumerate(a.shape[:-2]) if size > 1), None)
    if axis is not None and not fits_binding(a, y, x):
        half = a.shape[axis] // 2
        for place in ((0, half), (half, a.shape[axis] - half)):
            _solve(narrowed(a, axis, *place), narrowed(y, axis, *place), narrowed(x, axis, *place), transposed)
    elif x.numel():
        systems, size, columns = math.prod(y.shape[:-2]), *y.shape[-2:]
        steps, vectors = math.ceil(size / 4), math.ceil(columns / 4)
        lanes = min(32, power_of_two_above(vectors))
        while lanes > 1 and lanes * steps > min(256, runtime.current().info.threads):
            lanes //= 2
        launch(
            "delta/substitution",
            "chunk_substitution" + "_grad" * transposed,
            (math.ceil(vectors / lanes), systems),
            x.numel() * size,
            a=a,
            y=y,
            x=x,
            systems=systems,
            size=size,
            columns=columns,
            STEPS=steps,
            LANES=lanes,
            TRANSPOSED=transposed,
        )
    return x
