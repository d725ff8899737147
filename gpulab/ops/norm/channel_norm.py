"""The work of batch, group and instance norm. It takes two dispatches each way: partial sums, then all the rest."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from gpulab import dtypes
from gpulab.dtypes import DType
from gpulab.graph import mode, needs_gradient, record
from gpulab.ops.columns import column_launch
from gpulab.ops.norm.normalising import standardising_gradient
from gpulab.ops.windows import bindable_parts, is_channels_last
from gpulab.tensors.launch import launch
from gpulab.tensors.mapping import copy
from gpulab.tensors.tensor import Tensor, allocate, dense_strides, narrowed, permuted

Operands = dict[str, Any]


class _Norm(NamedTuple):
    """`group` is the number of channels that share one example's statistics, or None for those of the whole batch."""

    op: str
    group: int | None
    settings: dict[str, Any]


def per_channel(values: Any, x: Tensor) -> Any:
    """Values for each channel, or a number, as they broadcast against x."""
    return values.reshape(x.shape[1], *[1] * (x.ndim - 2)) if isinstance(values, Tensor) else values


def standardised(
    op: str, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, group: int | None, dtype: DType
) -> tuple[Tensor, Tensor, Tensor]:
    """The result for an x that is not empty. Then the mean and the variance, as [example or 1, channel]."""
    channels, samples = x.shape[1], len(x) if group else 1
    count = x.numel() // (samples * channels) * (group or 1)
    norm = _Norm(op, group, {"count": float(count), "eps": float(eps)})
    out, scale, wants_input = _like(x, dtype), 1.0 if weight is None else weight, needs_gradient(x)
    mean, variance = (allocate((samples, channels), dtypes.float32) for _ in range(2))
    for by_row, by_sample in _independent_parts(norm, {"x": x, "y": out}, {"mean": mean, "variance": variance}):
        partial = _first_pass(
            norm, "norm/channel_moments", "moments", {"x": by_row["x"]}, ("counts", "means", "squares")
        )
        _second_pass(norm, "norm/channel_norm", op, by_row, by_sample, weight=scale, bias=bias, **partial)

    def backward(g: Tensor, x: Tensor, weight: Any, mean: Tensor, variance: Tensor) -> tuple[Any, ...]:
        if mode.recording:
            return _plain_gradients(g, x, weight, eps, group)
        if is_channels_last(g) != is_channels_last(x) and 0 not in g.strides:
            g = copy(g, out=_like(x, g.dtype))
        dx, (dweight, dbias) = _like(x, x.dtype) if wants_input else None, (_like(mean, mean.dtype) for _ in range(2))
        statistics = {"mean": mean, "variance": variance, "dweight": dweight, "dbias": dbias}
        for by_row, by_sample in _independent_parts(norm, {"x": x, "g": g, "dx": dx}, statistics):
            known, inputs = (
                {key: by_sample.pop(key) for key in ("mean", "variance")},
                {key: by_row[key] for key in "xg"},
            )
            partial = _first_pass(
                norm, "norm/channel_sums", "grad_sums", inputs, ("sums", "moments"), mean=known["mean"]
            )
            _second_pass(
                norm, "norm/channel_norm_grad", f"{op}_grad", by_row, by_sample, weight=weight, **known, **partial
            )
        return (dx, dweight, dbias) if samples > 1 else (dx, dweight[0], dbias[0])

    return record(op, out, (x, weight, bias), backward, (x, scale, mean, variance), differentiable=True), mean, variance


def _plain_gradients(g: Tensor, x: Tensor, weight: Any, eps: float, group: int | None) -> tuple[Any, ...]:
    others = [0, *range(2, x.ndim)]
    shape, axes = ((len(x), x.shape[1] // group, -1), [2]) if group else (x.shape, others)
    dx, normalised = standardising_gradient((g * per_channel(weight, x)).reshape(shape), x.reshape(shape), axes, eps)
    return dx.reshape(x.shape), lambda: (g * normalised.reshape(x.shape)).sum(others), lambda: g.sum(others)


def _like(x: Tensor, dtype: DType) -> Tensor:
    return allocate(x.shape, dtype, dense_strides(x.shape, x.strides))


def _independent_parts(norm: _Norm, by_row: Operands, by_sample: Operands) -> Iterator[tuple[Operands, Operands]]:
    """Runs of examples that a shader can bind. Batch norm's are not independent, so its passes cut them instead."""
    tensors = [*by_row.values(), *by_sample.values()]
    for part in bindable_parts(*tensors) if norm.group else [tensors]:
        yield dict(zip(by_row, part, strict=False)), dict(zip(by_sample, part[len(by_row) :], strict=True))


def _pieces(norm: _Norm, by_row: Operands) -> list[tuple[tuple[int, int, int], Operands]]:
    """The grids and arguments that cover tensors of x's shape, each seen as [sample, row, channel]."""
    x, pieces = by_row["x"], []
    channels, order = x.shape[1], (0, *range(2, x.ndim), 1)
    for tensors in bindable_parts(*by_row.values()):
        samples = len(tensors[0]) if norm.group else 1
        rows = tensors[0].numel() // (samples * channels)
        grid, arguments = column_launch(rows, channels, is_channels_last(x), alongside=samples)
        arguments |= {key: None if t is None else permuted(t, order) for key, t in zip(by_row, tensors, strict=True)}
        pieces.append(
            ((*grid, samples), arguments | {"samples": samples, "channels": channels, "GROUP": norm.group or 1})
        )
    return pieces


def _first_pass(
    norm: _Norm, shader: str, name: str, by_row: Operands, keys: tuple[str, ...], **others: Any
) -> Operands:
    """Its partial results, as the second pass takes them."""
    pieces = _pieces(norm, by_row)
    (*_, samples), total, first = pieces[0][0], sum(arguments["parts"] for _, arguments in pieces), 0
    shapes = {key: (1, total) if key == "counts" else (samples, total, by_row["x"].shape[1]) for key in keys}
    partial = {key: allocate(shape, dtypes.float32) for key, shape in shapes.items()}
    for grid, arguments in pieces:
        own = {key: narrowed(each, 1, first, arguments["parts"]) for key, each in partial.items()}
        launch(shader, f"{norm.op}_{name}", grid, 3 * arguments["x"].numel(), **arguments, **own, **others)
        first += arguments["parts"]
    return partial | {"partials": total}


def _second_pass(norm: _Norm, shader: str, name: str, by_row: Operands, results: Operands, **others: Any) -> None:
    """Its first piece stores the `results` that have one number for each sample and channel."""
    for position, (grid, arguments) in enumerate(_pieces(norm, by_row)):
        arguments |= norm.settings | others | ({} if position else results)
        launch(shader, name, grid, 4 * arguments["x"].numel(), **arguments)
