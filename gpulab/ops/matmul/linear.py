"""Matmuls. Transposed, sliced and broadcast operands are read where they lie."""

from __future__ import annotations

import math
from typing import Any

from gpulab import dtypes
from gpulab.arithmetic import ceil_div, round_up
from gpulab.dtypes import DType
from gpulab.graph import StandIn, matmul_operands, needs_gradient, record
from gpulab.ops.creation import as_tensor
from gpulab.ops.matmul.gemm import Gemm, launch_gemm
from gpulab.ops.matmul.precision import matrix_form
from gpulab.ops.matmul.stages import by_rows
from gpulab.ops.reductions import record_sum, reduce
from gpulab.ops.shapes import reshaped
from gpulab.runtime import device as runtime
from gpulab.tensors.launch import fits_binding, launch, team_launch
from gpulab.tensors.mapping import apply, broadcast_shapes, copy, fill
from gpulab.tensors.repeating import repeatable
from gpulab.tensors.tensor import Tensor, allocate, expanded, narrowed, span_bytes, strided

_FEW_ROWS = 4
_FEW_ROWS_ON_A_CPU, _LARGE_MATRIX = 16, 1 << 18  # against so many elements, a mostly empty tile costs more
_WORTH_ALIGNING = 1 << 28  # multiplications
_MOST_FOLDED = 1 << 31  # multiplications on cooperative matrices, above which row sums are faster apart
_WORTH_COLUMNS = 1 << 16  # elements of a matrix for each core, from which a team of gemv.comp takes four columns


def swapped(x: Tensor) -> Tensor:
    """The last two axes swapped, outside the autograd graph."""
    shape, strides = x.shape, x.strides
    return strided(x, (*shape[:-2], shape[-1], shape[-2]), (*strides[:-2], strides[-1], strides[-2]))


def _is_row_major(x: Tensor) -> bool:
    if 1 in x.shape[-2:]:
        return x.shape[-1] > 1
    return (x.strides[-1] or math.inf) <= (x.strides[-2] or math.inf)


def multiply(a: Tensor, b: Tensor, dtype: DType, name: str = "matmul", row_sums: Tensor | None = None) -> Tensor:
    """a @ b for matrices with broadcast batches, outside the autograd graph. It fills `row_sums` with a.sum(-1)."""
    if a.ndim > 2 or b.ndim > 2:
        batch = broadcast_shapes(name, a.shape[:-2], b.shape[:-2])
        a, b = expanded(a, batch + a.shape[-2:]), expanded(b, batch + b.shape[-2:])
    out = allocate((*a.shape[:-1], b.shape[-1]), dtype)
    multiply_into(a, b, out, name, row_sums)
    return out


@repeatable
def multiply_into(a: Tensor, b: Tensor, out: Tensor, name: str, row_sums: Tensor | None = None) -> None:
    """`multiply` for operands with the same batch axes as `out`, which must not overlap them."""
    m, k, n = *a.shape[-2:], b.shape[-1]
    batches = math.prod(out.shape[:-2])
    a_k_major, b_k_major = _is_row_major(a), _is_row_major(swapped(b))
    whole = fits_binding(a, b, out)
    large_on_a_cpu = k * n >= _LARGE_MATRIX and runtime.current().info.is_software
    few_rows = m <= (_FEW_ROWS_ON_A_CPU if large_on_a_cpu else _FEW_ROWS) and b_k_major and k <= 1 << 16
    few_columns = n <= _FEW_ROWS and a_k_major and k <= 1 << 16
    one_line = 1 in (m, n) and m * k * n >= _LARGE_MATRIX
    tiled = whole and k and out.numel() and not (few_rows or few_columns or one_line)
    half, in_parts = matrix_form("matmul", a.dtype, b.dtype)
    if row_sums is not None and not (tiled and _worth_folding(batches * m, n, k, half)):
        reduce("sum", a, [a.ndim - 1], row_sums, f"{name}_bias")
        row_sums = None

    if tiled:
        gemm = Gemm("matmul/tiled", batches, m, n, k, half, a_k_major, b_k_major, in_parts=in_parts)
        a, b = a if a_k_major else swapped(a), swapped(b) if b_k_major else b
        if batches * m * n * k >= _WORTH_ALIGNING and min(m, n) >= 256:
            a, b = _aligned(a, name), _aligned(b, name)
        sizes = {"a_outer": a.shape[-2], "a_inner": a.shape[-1], "b_outer": b.shape[-2], "b_inner": b.shape[-1]}
        launch_gemm(name, gemm, out, row_sums, by_rows, a=a, b=b, **sizes)
    elif not (k and out.numel()):
        fill(out, 0)
    elif not whole:
        _multiply_halves(a, b, out, name)
    elif few_rows:
        info = runtime.current().info
        columns = 4 if n * k >= info.cores * _WORTH_COLUMNS and not (info.is_software or info.has_few_registers) else 1
        _, defines = team_launch(batches * ceil_div(n, columns), k, each=16 * columns)
        unroll = 1 if info.is_software else min(4, ceil_div(k, 4 * defines["TEAM"]))
        # Every team repeats a folded norm's work, which pays only while that costs less than a barrier.
        defines |= {"COLUMNS": columns, "TAKES_NORM": out.numel() * k <= columns * info.cores << 16}
        sizes = {"batches": batches, "M": m, "N": n, "K": k}
        launch("matmul/gemv", name, grid=None, a=a, b=swapped(b), c=out, UNROLL=unroll, **sizes, **defines)
    elif few_columns:
        multiply_into(swapped(b), swapped(a), swapped(out), name)
    else:  # a weighted sum of a matrix's lines, which runs at the speed of reading it
        matrix, weights = (b, swapped(a)) if m == 1 else (a, swapped(b))
        terms = apply("mul", matrix, weights, dtype=dtypes.float32, name=name)
        reduce("sum", terms, [out.ndim - 1 - (m == 1)], out, name)


def _aligned(x: Tensor, name: str) -> Tensor:
    """x, or a copy padded with zeros so that each line starts on 16 bytes and can be read in wide loads."""
    width, size = 16 // x.dtype.itemsize, x.shape[-1]
    if 0 in x.strides or (x.strides[-1] == 1 and not any(n % width for n in (x.offset, size, *x.strides[:-1]))):
        return x
    padded = allocate((*x.shape[:-1], round_up(size, width)), x.dtype)
    if not fits_binding(padded):
        return x
    fill(narrowed(padded, x.ndim - 1, size, padded.shape[-1] - size), 0)
    copy(x, out=narrowed(padded, x.ndim - 1, 0, size), name=f"{name}_align")
    return padded


def _worth_folding(m: int, n: int, k: int, half: DType | None) -> bool:
    """A reduction costs a dispatch and a second read. Folded in, it holds up a column of workgroups or adds one."""
    return m * n * k <= _MOST_FOLDED if half else n % 64 != 0 or m * k <= 1 << 20


def _multiply_halves(a: Tensor, b: Tensor, out: Tensor, name: str) -> None:
    """Halves the axis that spreads the largest tensor widest, for when a binding cannot hold it."""
    tensors, last = (a, b, out), out.ndim - 1
    which = max(range(3), key=lambda i: span_bytes(tensors[i]))
    x = tensors[which]
    axis = max(range(x.ndim), key=lambda axis: (x.shape[axis] - 1) * x.strides[axis])
    along_m, along_k, along_n = (last - 1, None, last - 1), (last, last - 1, None), (None, last, last)
    axes = (axis,) * 3 if axis < last - 1 else next(each for each in (along_m, along_k, along_n) if each[which] == axis)
    half = x.shape[axis] // 2 // 128 * 128 or x.shape[axis] // 2
    partial = []
    for place in ((0, half), (half, x.shape[axis] - half)):
        left, right, target = (t if i is None else narrowed(t, i, *place) for t, i in zip(tensors, axes, strict=True))
        if axes == along_k:
            partial.append(target := allocate(out.shape, dtypes.float32))
        multiply_into(left, right, target, name)
    if partial:
        apply("add", *partial, dtype=out.dtype, out=out)


def _transposed(x: Tensor) -> Tensor:
    return record("transpose", swapped(x), (x,), lambda g: (_transposed(g),), differentiable=True)


def _like(x: Tensor, left: Tensor, right: Tensor, dtype: DType, name: str) -> Tensor:
    """left @ right, laid out as x is, so that the gradient of a transposed weight needs no transposing."""
    if _is_row_major(x):
        return _product(left, right, dtype, name)
    return _transposed(_product(_transposed(right), _transposed(left), dtype, name))


def _product(left: Tensor, right: Tensor, dtype: DType, name: str, row_sums: Tensor | None = None) -> Tensor:
    """`multiply`, in the autograd graph."""
    out = multiply(left, right, dtype, name, row_sums)
    if not needs_gradient(left, right):
        return out
    return _record_product(out, StandIn(left, left), StandIn(right, right))


def _record_product(out: Tensor, a: StandIn, b: StandIn) -> Tensor:
    types = a.input.dtype, b.input.dtype

    def backward(g: Tensor, left: Tensor, right: Tensor) -> tuple[Any, ...]:
        return (
            lambda: _like(left, g, _transposed(right), types[0], "matmul_grad_a"),
            lambda: _like(right, _transposed(left), g, types[1], "matmul_grad_b"),
        )

    return record("matmul", out, (a.input, b.input), backward, (a, b), differentiable=True)


def matmul(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The matrix product. Vectors and broadcast batches work as in NumPy."""
    a, b = as_tensor(input), as_tensor(other)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-2 if b.ndim > 1 else 0]:
        raise ValueError(f"matmul: cannot multiply shapes {a.shape} and {b.shape}")
    if b.ndim == 1:
        result = matmul(a, b.unsqueeze(1)).squeeze(-1)
    elif b.ndim == 2 and a.ndim != 2:
        result = matmul(a.reshape(math.prod(a.shape[:-1]), a.shape[-1]), b).reshape(*a.shape[:-1], b.shape[1])
    elif a.ndim == 1:
        result = matmul(a.unsqueeze(0), b).squeeze(-2)
    else:
        left, right = matmul_operands("matmul", a, b)
        result = _record_product(multiply(left, right, left.dtype), StandIn(left, a), StandIn(right, b))
    if out is not None and out.shape != result.shape:
        raise ValueError(f"matmul: the result has shape {result.shape}, but out has {out.shape}")
    return result if out is None else out.copy_(result)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias, over the last axis of x. The bias and its gradient share the matmuls' dispatches."""
    x, weight, bias = as_tensor(input), as_tensor(weight), None if bias is None else as_tensor(bias)
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ValueError(f"linear: an input of shape {x.shape} does not fit a weight of shape {weight.shape}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"linear: a bias of shape {bias.shape} does not fit a weight of shape {weight.shape}")
    inputs, weights = matmul_operands("linear", x, weight)
    shape, rows, features = x.shape, math.prod(x.shape[:-1]), weight.shape[0]
    inputs = reshaped(inputs, (rows, shape[-1]))
    out = multiply(inputs, swapped(weights), inputs.dtype if bias is None else dtypes.float32, "linear")
    if bias is not None:
        out = apply("add", out, bias, dtype=inputs.dtype, name="bias")
    weight_type, wants_weight, wants_bias = weight.dtype, needs_gradient(weight), needs_gradient(bias)

    def backward(g: Tensor, inputs: Tensor, weights: Tensor) -> tuple[Any, ...]:
        g = g if g.ndim == 2 else g.reshape(rows, features)
        bias_grad = allocate((features,), dtypes.float32) if wants_bias else None
        weight_grad = None
        if wants_weight:
            weight_grad = _product(_transposed(g), inputs, weight_type, "linear_grad_weight", bias_grad)
        elif bias_grad is not None:
            reduce("sum", g, [0], bias_grad, "linear_grad_bias")

        def input_grad() -> Tensor:
            by_row = _product(g, weights, g.dtype, "linear_grad_input")
            return by_row if len(shape) == 2 else by_row.reshape(shape)

        return input_grad, weight_grad, None if bias_grad is None else record_sum(bias_grad, g, [0])

    saved = StandIn(inputs, x) if wants_weight else None, StandIn(weights, weight) if needs_gradient(x) else None
    out = reshaped(out, (*shape[:-1], features))
    return record("linear", out, (x, weight, bias), backward, saved, differentiable=True)


def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """Every element of one vector times every element of another."""
    a, b = as_tensor(input), as_tensor(vec2)
    if a.ndim != 1 or b.ndim != 1:
        raise ValueError(f"outer: needs two vectors, got shapes {a.shape} and {b.shape}")
    return a.unsqueeze(1) * b
