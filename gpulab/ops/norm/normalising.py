"""Softmax, and the norms that work along the last axes."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpulab import dtypes
from gpulab.arithmetic import ceil_div
from gpulab.dtypes import DType
from gpulab.graph import mode, needs_gradient, record
from gpulab.ops.creation import as_shape, as_tensor
from gpulab.ops.elementwise.operators import floating
from gpulab.ops.norm.rows import launch_rows, row_defines, row_groups
from gpulab.ops.reductions import reduce
from gpulab.runtime import device as runtime
from gpulab.tensors.launch import fits_binding
from gpulab.tensors.mapping import apply
from gpulab.tensors.tensor import Shape, Tensor, allocate, axis_index

_LONGEST_ROW = 1 << 18  # for one workgroup; a longer one goes through the reductions, which share it out
# Of a norm's gradient that also sums over rows. Fewer threads take more rows each, and leave fewer partial sums.
_THREADS_PER_CORE = 768
_MOST_ROWS_PER_TEAM = 64  # it bounds rounding error


def _softmax(op: str, x: Tensor, dim: int | None, dtype: DType | None, temperature: float) -> Tensor:
    if not temperature > 0:
        raise ValueError(f"{op}: the temperature must be positive, got {temperature}")
    if dim is None:
        dim = 0 if x.ndim in (0, 1, 3) else 1
        if x.ndim > 2:
            warnings.warn(f"{op}: with no dim, takes axis {dim} of shape {x.shape}, as PyTorch does", stacklevel=3)
    axis, shape = axis_index(op, dim, x.shape), x.shape
    dtype = dtype or (dtypes.float32 if mode.autocast else floating(x.dtype))
    if x.numel() and (not shape or math.prod(shape[axis + 1 :]) > 1 or shape[axis] > _LONGEST_ROW):
        z = (x.float() - x.detach().amax(axis, keepdim=True)) / temperature
        total = z.exp().sum(axis, keepdim=True)
        return (z.exp() / total if op == "softmax" else z - total.log()).to(dtype)

    out, rows, size, input_type = allocate(shape, dtype), math.prod(shape[:axis]), math.prod(shape[axis:]), x.dtype
    settings = {"scale": 1 / temperature, "LOGARITHM": op == "log_softmax"}
    launch_rows("norm/softmax", op, rows, size, {"x": x, "y": out}, **settings)

    def backward(g: Tensor, y: Tensor) -> tuple[Tensor]:
        if mode.recording:
            dx = y * (g - (g * y).sum(axis, True)) if op == "softmax" else g - y.exp() * g.sum(axis, True)
            return (dx / temperature,)
        dx = allocate(shape, input_type)
        launch_rows("norm/softmax_grad", f"{op}_grad", rows, size, {"g": g, "y": y, "dx": dx}, **settings)
        return (dx,)

    return record(op, out, (x,), backward, (out,), differentiable=True)


def softmax(input: Tensor, dim: int | None = None, dtype: DType | None = None, *, temperature: float = 1.0) -> Tensor:
    """exp(x / temperature), scaled to sum to one along an axis."""
    return _softmax("softmax", as_tensor(input), dim, dtype, temperature)


def log_softmax(
    input: Tensor, dim: int | None = None, dtype: DType | None = None, *, temperature: float = 1.0
) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""
    return _softmax("log_softmax", as_tensor(input), dim, dtype, temperature)


def normalize(input: Tensor, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Tensor:
    """x divided by its p-norm along an axis, or by eps if that is larger."""
    x = as_tensor(input)
    return (x / x.float().norm(p, dim, keepdim=True).clamp(min=eps)).to(floating(x.dtype))


def standardising_gradient(
    g: Tensor, x: Tensor, axes: Sequence[int], eps: float, centred: bool = True
) -> tuple[Tensor, Tensor]:
    """In plain ops, for second derivatives: the gradient through (x - mean) / sqrt(var + eps), and that value."""
    g, x, axes = g.float(), x.float(), tuple(axes)
    g, x = (g - g.mean(axes, True), x - x.mean(axes, True)) if centred else (g, x)
    rstd = (x.square().mean(axes, True) + eps).rsqrt()
    standardised = x * rstd
    return rstd * (g - standardised * (g * standardised).mean(axes, True)), standardised


def _summing_launch(rows: int, size: int) -> tuple[int, int] | None:
    """The workgroups and each team's rows for a norm_grad.comp that makes partial sums, if it has room for those."""
    info, defines = runtime.current().info, row_defines(rows, size)
    shared_bytes = 16 * defines["THREADS"] * (defines["CACHED"] + 1)  # the sums, and at most what team.glsl takes
    registers = 16 * defines["CACHED"]  # g, x and two sums
    if not 0 < registers <= info.registers or shared_bytes > info.shared_bytes:
        return None
    per_team = min(ceil_div(rows * defines["TEAM"], info.cores * _THREADS_PER_CORE), _MOST_ROWS_PER_TEAM)
    return row_groups(rows, defines, per_team), per_team


def _norm(
    op: str,
    x: Tensor,
    residual: Tensor | None,
    row_shape: Shape,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> list[Tensor]:
    """The normalised tensor and, if there is a residual, the sum that was normalised."""
    weight, bias = (None if p is None else as_tensor(p) for p in (weight, bias))
    shape, lead = x.shape, x.ndim - len(row_shape)
    if lead < 0 or shape[lead:] != row_shape or any(p is not None and p.shape != row_shape for p in (weight, bias)):
        given = [p.shape for p in (weight, bias) if p is not None]
        raise ValueError(f"{op}: an input of shape {shape} and parameters of {given} must all end in {row_shape}")
    rows, size, centred = math.prod(shape[:lead]), math.prod(row_shape), op == "layer_norm"
    dtype = floating(x.dtype if residual is None else dtypes.promote(x.dtype, residual.dtype))
    out = allocate(shape, dtypes.float32 if mode.autocast else dtype)
    total = None if residual is None else allocate(shape, dtype)
    statistics_shape = shape[:lead] + (1,) * len(row_shape)
    rstds = allocate(statistics_shape, dtypes.float32) if needs_gradient(x, residual, weight, bias) else None
    means = allocate(statistics_shape, dtypes.float32) if centred and rstds is not None else None
    operands = {"x": x, "residual": residual, "y": out, "total": total, "means": means, "rstds": rstds}
    scale = 1.0 if weight is None else weight
    launch_rows("norm/norm", op, rows, size, operands, weight=scale, bias=bias, eps=float(eps), CENTRED=centred)

    def backward(*arguments: Any) -> tuple[Any, ...]:
        g, *g_total, x, weight, means, rstds = arguments
        dx = g_total[0] if g_total else None
        if g is None:
            return dx, dx, None, None
        if mode.recording:
            own, standardised = standardising_gradient(g * weight, x, range(lead, len(shape)), eps, centred)
            dx = own if dx is None else own + dx
            return dx, dx, lambda: g * standardised, g
        partial_sums: dict[str, Tensor] = {}
        if wants_input:
            own = allocate(shape, dtype)
            summing = _summing_launch(rows, size) if learned and own.numel() and fits_binding(g, x, own) else None
            partials, per_team = summing or (0, 1)
            partial_sums = {key: allocate((partials, *row_shape), dtypes.float32) for key in learned if summing}
            launch_rows(
                "norm/norm_grad",
                f"{op}_grad",
                rows,
                size,
                {"g": g, "x": x, "means": means, "rstds": rstds, "dx": own},
                weight=weight,
                partial_dweight=partial_sums.get("weight"),
                partial_dbias=partial_sums.get("bias"),
                partials=partials,
                ROWS_PER_TEAM=per_team,
                CENTRED=centred,
            )
            dx = own if dx is None else own + dx

        def over_rows(key: str) -> Tensor:
            parts = partial_sums.get(key, g)
            if key == "weight" and not partial_sums:
                parts = apply("norm_weight_grad", g, x, 0.0 if means is None else means, rstds, dtype=dtypes.float32)
            axes = range(parts.ndim - len(row_shape))
            return reduce("sum", parts, axes, allocate(row_shape, dtypes.float32), f"{op}_grad_{key}")

        return dx, dx, lambda: over_rows("weight"), lambda: over_rows("bias")

    wants_input = needs_gradient(x, residual)
    learned = [key for key, parameter in (("weight", weight), ("bias", bias)) if needs_gradient(parameter)]
    outputs = [out] if total is None else [out, total]
    saved = x if total is None else total, scale, means, rstds
    return record(op, outputs, (x, residual, weight, bias), backward, saved, differentiable=True)


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """(x - mean) / sqrt(variance + eps) * weight + bias, over the last axes."""
    return _norm("layer_norm", as_tensor(input), None, as_shape("layer_norm", (normalized_shape,)), weight, bias, eps)[
        0
    ]


def _default_eps(eps: float | None) -> float:
    return float(np.finfo(np.float32).eps) if eps is None else eps


def rms_norm(
    input: Tensor, normalized_shape: int | Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """x / sqrt(mean of x squared + eps) * weight, over the last axes."""
    return _norm(
        "rms_norm", as_tensor(input), None, as_shape("rms_norm", (normalized_shape,)), weight, None, _default_eps(eps)
    )[0]


def residual_rms_norm(
    residual: Tensor, hidden: Tensor, weight: Tensor | None = None, eps: float | None = None
) -> tuple[Tensor, Tensor]:
    """`rms_norm(residual + hidden)` over the last axis, and then the sum itself, from one dispatch."""
    residual, hidden = as_tensor(residual), as_tensor(hidden)
    if residual.shape != hidden.shape:
        raise ValueError(f"residual_rms_norm: the shapes {residual.shape} and {hidden.shape} differ")
    out, total = _norm("residual_rms_norm", hidden, residual, hidden.shape[-1:], weight, None, _default_eps(eps))
    return out, total
