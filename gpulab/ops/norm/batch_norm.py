"""Batch normalisation. In training it takes two dispatches each way: partial sums, and then all the rest."""

from __future__ import annotations

import math
from typing import Any

from gpulab import dtypes
from gpulab.errors import NeedsFloatsError
from gpulab.graph import mode, needs_gradient, no_grad, record
from gpulab.ops.columns import column_launch
from gpulab.ops.creation import as_tensor
from gpulab.ops.norm.normalising import standardising_gradient
from gpulab.ops.windows import bindable_parts, is_channels_last
from gpulab.tensors.launch import launch
from gpulab.tensors.mapping import apply, copy
from gpulab.tensors.tensor import Tensor, allocate, dense_strides, narrowed, permuted


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """(x - mean) / sqrt(var + eps) * weight + bias for each channel of [batch, channels, ...].

    In `training` the statistics are the batch's, and the running ones, if given, move `momentum` of the way to them.
    Otherwise the running ones are used.
    """
    x = as_tensor(input)
    _check(x, training, running_mean=running_mean, running_var=running_var, weight=weight, bias=bias)
    if not training:
        assert running_mean is not None and running_var is not None
        return _with_statistics(x, running_mean, running_var, weight, bias, eps)
    if not x.numel():
        return _with_statistics(x, x.new_zeros(x.shape[1]), x.new_ones(x.shape[1]), weight, bias, eps)
    out, (mean, variance) = _like(x), (allocate(x.shape[1:2], dtypes.float32) for _ in range(2))
    count, scale = x.numel() // x.shape[1], 1.0 if weight is None else weight
    settings = {"count": float(count), "eps": float(eps)}
    partial = _partial_sums("norm/batch_moments", "batch_norm_moments", {"x": x}, ("counts", "means", "squares"))
    results = {"mean": mean, "variance": variance}
    _finish(
        "norm/batch_norm", "batch_norm", {"x": x, "y": out}, results, weight=scale, bias=bias, **partial, **settings
    )
    with no_grad():
        for average, value in ((running_mean, mean), (running_var, variance * (count / (count - 1)))):
            if average is not None:
                apply("move_towards", average, value, momentum, dtype=average.dtype, out=average)
    wants_input = needs_gradient(x)

    def backward(g: Tensor, x: Tensor, weight: Any, mean: Tensor, variance: Tensor) -> tuple[Any, ...]:
        if mode.recording:
            axes, h = _other_axes(x), g * (_per_channel(weight, x) if isinstance(weight, Tensor) else weight)
            dx, standardised = standardising_gradient(h, x, axes, eps)
            return dx, lambda: (g * standardised).sum(axes), lambda: g.sum(axes)
        if is_channels_last(g) != is_channels_last(x) and 0 not in g.strides:
            g = copy(g, out=allocate(g.shape, g.dtype, dense_strides(x.shape, x.strides)))
        by_row: dict[str, Tensor | None] = {"x": x, "g": g}
        partial = _partial_sums("norm/batch_norm_sums", "batch_norm_grad_sums", by_row, ("sums", "moments"), mean=mean)
        results = {key: allocate(mean.shape, dtypes.float32) for key in ("dweight", "dbias")}
        by_row["dx"] = _like(x) if wants_input else None
        known = {"weight": weight, "mean": mean, "variance": variance}
        _finish("norm/batch_norm_grad", "batch_norm_grad", by_row, results, **known, **partial, **settings)
        return by_row["dx"], *results.values()

    return record("batch_norm", out, (x, weight, bias), backward, (x, scale, mean, variance), differentiable=True)


def _like(x: Tensor) -> Tensor:
    return allocate(x.shape, x.dtype, dense_strides(x.shape, x.strides))


def _other_axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(x.shape[1], *[1] * (x.ndim - 2))


def _with_statistics(
    x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """It is element-wise, and so joins the convolution before it."""
    scale = (variance.detach().float() + eps).rsqrt()
    mean, scale = _per_channel(mean.detach().clone(), x), _per_channel(scale if weight is None else scale * weight, x)
    shift = 0.0 if bias is None else _per_channel(bias, x)
    out = apply("standardise", x, mean, scale, shift, dtype=x.dtype, name="batch_norm")

    def backward(g: Tensor, x: Tensor, mean: Tensor, scale: Tensor) -> tuple[Any, ...]:
        return lambda: g * scale, lambda: g * (x.float() - mean), g

    saved = x if needs_gradient(scale) else None, mean, scale
    return record("batch_norm", out, (x, scale, shift), backward, saved, differentiable=True)


def _pieces(by_row: dict[str, Tensor | None]) -> list[tuple[tuple[int, int], dict[str, Any]]]:
    """The grids and arguments that cover tensors of x's shape, each seen as the matrix [row, channel]."""
    x, pieces = by_row["x"], []
    assert x is not None
    for tensors in bindable_parts(*by_row.values()):
        rows, order = tensors[0].numel() // x.shape[1], (*_other_axes(x), 1)
        grid, arguments = column_launch(rows, x.shape[1], is_channels_last(x))
        matrices = {
            key: None if each is None else permuted(each, order) for key, each in zip(by_row, tensors, strict=True)
        }
        pieces.append((grid, arguments | matrices | {"channels": x.shape[1]}))
    return pieces


def _partial_sums(
    shader: str, name: str, by_row: dict[str, Any], keys: tuple[str, ...], **others: Any
) -> dict[str, Any]:
    """Runs a first pass, and gives its results as the second pass takes them."""
    pieces, channels = _pieces(by_row), by_row["x"].shape[1]
    total, first = sum(arguments["parts"] for _, arguments in pieces), 0
    partial = {key: allocate((total,) if key == "counts" else (total, channels), dtypes.float32) for key in keys}
    for grid, arguments in pieces:
        own = {key: narrowed(each, 0, first, arguments["parts"]) for key, each in partial.items()}
        launch(shader, name, grid, 3 * arguments["x"].numel(), **arguments, **own, **others)
        first += arguments["parts"]
    return partial | {"partials": total}


def _finish(shader: str, name: str, by_row: dict[str, Any], results: dict[str, Tensor], **others: Any) -> None:
    """Runs a second pass. Its first piece stores the `results` that have one number for each channel."""
    for position, (grid, arguments) in enumerate(_pieces(by_row)):
        launch(shader, name, grid, 4 * arguments["x"].numel(), **arguments, **others, **({} if position else results))


def _check(x: Tensor, training: bool, **per_channel: Tensor | None) -> None:
    if x.ndim < 2:
        raise ValueError(f"batch_norm: needs an input of shape [batch, channels, ...], got {x.shape}")
    if not x.dtype.is_floating_point:
        raise NeedsFloatsError("batch_norm", x.dtype)
    for name, each in per_channel.items():
        if each is not None and each.shape != x.shape[1:2]:
            raise ValueError(f"batch_norm: {name} of shape {each.shape} does not fit the channels of shape {x.shape}")
        if each is None and name.startswith("running") and not training:
            raise ValueError(f"batch_norm: needs {name} unless training=True")
    if training and x.shape[0] * math.prod(x.shape[2:]) == 1:
        raise ValueError(f"batch_norm: training needs more than one value for each channel, got shape {x.shape}")
