"""Chooses and launches the shaders of a convolution. Tensors here have no history, and images have four axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from gpulab import dtypes
from gpulab.ops import tiles
from gpulab.ops.reductions import reduce
from gpulab.ops.shapes import reshaped
from gpulab.ops.windows import Axis, axis_defines, bindable_parts
from gpulab.runtime import device as runtime
from gpulab.tensors.launch import launch, power_of_two_above
from gpulab.tensors.mapping import copy, fill
from gpulab.tensors.tensor import Tensor, allocate, narrowed, permuted

_FEW_FILTERS, _FEW_LINES = 4, 32
_MOST_TURNS = 256  # of one thread: it bounds rounding error, and old lavapipe ends loops after 65,535
TUNE = {"clamped": False, "last": None, "filters": 8, "wfilters": 4, "wthreads": 512, "team": 32}


def _is_thin(filters: int, lines: int) -> bool:
    """Whether one group's weights would leave a tile mostly empty."""
    return lines <= _FEW_LINES or (filters <= _FEW_FILTERS and lines <= 1024)


def prefers_channels_last(x: Tensor, filters: int, groups: int, spots: int) -> bool:
    """Whether each element of x is read often enough to pay for moving the channels innermost."""
    channels = x.shape[1] // groups
    if channels % 8 or _is_thin(filters // groups, channels * spots):
        return False
    if TUNE["last"] is not None:
        return TUNE["last"]
    return _lies_channels_last(x) or (spots > 1 and tiles.matrix_type(x, x) is not None)


def _lies_channels_last(x: Tensor) -> bool:
    return x.strides[1] == 1 and x.shape[1] > 1


def channels_last(x: Tensor) -> Tensor:
    """x with the same shape, and its channels innermost in memory."""
    return (
        x if _lies_channels_last(x) else permuted(copy(permuted(x, (0, 2, 3, 1)), name="channels_last"), (0, 3, 1, 2))
    )


def _geometry(x: Tensor, out_size: Sequence[int], groups: int, axes: Sequence[Axis]) -> dict[str, Any]:
    images, planes, height, width = x.shape
    pointwise = all(axis == Axis() for axis in axes) and (height, width) == tuple(out_size) and height * width % 4 == 0
    return axis_defines(axes) | {
        "images": images, "channels": planes // groups, "height": height, "width": width, "out_height": out_size[0],
        "out_width": out_size[1], "RUN": math.gcd(out_size[1], 4), "POINTWISE": pointwise, "CLAMPED": TUNE["clamped"],
    }  # fmt: skip


def _by_filter(images: Tensor) -> Tensor:
    """[image, filter..., y, x] as the matrix [filter..., pixel]."""
    last = images.ndim - 1
    return permuted(images, (*range(1, last - 1), 0, last - 1, last))


def convolve(name: str, x: Tensor, weight: Tensor, out: Tensor, groups: int, axes: Sequence[Axis]) -> None:
    """Fills `out` [image, filter..., y, x] from `weight` [filter..., channel, y, x]. Filters may take several axes."""
    filters, spots = math.prod(weight.shape[:-3]), math.prod(weight.shape[-2:])
    rows, depth = filters // groups, math.prod(weight.shape[-3:])
    if not (depth and out.numel()):
        fill(out, 0)
        return
    info, last = runtime.current().info, weight.ndim - 1
    if packed := prefers_channels_last(x, filters, groups, spots):
        x, weight = channels_last(x), permuted(weight, (*range(last - 2), last - 1, last, last - 2))
    weight = weight if weight.is_contiguous() else copy(weight, name=f"{name}_filters")
    for images, result in bindable_parts(x, out):
        columns = result.numel() // filters
        shared = _geometry(images, out.shape[-2:], groups, axes) | {"a": weight}
        if _is_thin(rows, depth):
            threads, each = min(128, info.threads), min(rows, TUNE["filters"])
            launch(
                "conv/direct", name, (-(-columns // (4 * threads)), -(-rows // each), groups),
                2 * result.numel() * depth, x=images, c=_by_filter(result), batches=groups, rows=rows,
                columns=columns, THREADS=threads, FILTERS=each, **shared,
            )  # fmt: skip
        else:
            product = tiles.Product(groups, rows, columns, depth, tiles.matrix_type(x, weight))
            _launch_tiled(name, product, images, _by_filter(result), None, packed, B_ALONG_K=packed, **shared)


def _launch_tiled(
    name: str, product: tiles.Product, x: Tensor, out: Tensor, row_sums: Tensor | None, packed: bool, **arguments: Any
) -> None:
    shader, x = ("conv/channels_last", permuted(x, (0, 2, 3, 1))) if packed else ("conv/tiled", x)
    tiles.launch_product(shader, name, product, out, row_sums, x=x, A_ALONG_K=True, **arguments)


def correlate(
    name: str, x: Tensor, g: Tensor, out: Tensor, bias_out: Tensor | None, groups: int, axes: Sequence[Axis]
) -> None:
    """Fills `out` with the weight's gradient, and `bias_out` with the bias's, from the output's gradient g."""
    filters, spots = out.shape[0], math.prod(out.shape[-2:])
    rows, columns = filters // groups, math.prod(out.shape[1:])
    if not (g.numel() and columns):
        fill(out, 0)
        if bias_out is not None:
            reduce("sum", g, [0, 2, 3], bias_out, name)
        return
    packed = prefers_channels_last(x, filters, groups, spots)
    parts = list(bindable_parts(channels_last(x) if packed else x, g))
    results = [_partials(whole, len(parts)) for whole in (out, bias_out)]
    for i, (images, gradients) in enumerate(parts):
        weights, biases = (r if r is None or len(parts) == 1 else _part(r, i) for r in results)
        assert weights is not None
        product = tiles.Product(groups, rows, columns, gradients.numel() // filters, tiles.matrix_type(x, g))
        shared = _geometry(images, g.shape[-2:], groups, axes) | {"a": _by_filter(gradients)}
        if _is_thin(rows, columns):
            _correlate_directly(name, product, weights, biases, x=images, **shared)
        else:
            weights = permuted(weights, (0, 2, 3, 1)) if packed else weights
            _launch_tiled(name, product, images, weights, biases, packed, B_ALONG_K=not packed, **shared)
    _add_partials(name, results, (out, bias_out))


def _correlate_directly(name: str, product: tiles.Product, out: Tensor, bias_out: Tensor | None, **shared: Any) -> None:
    info = runtime.current().info
    groups, rows, columns, depth, _ = product
    filters = min(rows, 2 if info.is_software else TUNE["wfilters"])
    lines = -(-columns // -(-columns // 9))  # blocks of equal size, up to a 3 x 3 window
    blocks, quads = -(-rows // filters) * -(-columns // lines), -(-depth // 4)
    # The threads that share the pixels of one block: enough to fill the device, if each has a few turns to make.
    sharers = max(min(info.cores * TUNE["wthreads"] // (blocks * groups), quads // 2), -(-quads // _MOST_TURNS), 1)
    team = min(power_of_two_above(sharers), info.subgroup_size if info.is_software else TUNE["team"])
    span = -(-quads // (team * -(-sharers // team))) * team * 4
    splits = -(-depth // span)
    threads = min(max(team * power_of_two_above(splits), info.subgroup_size), max(128, team))
    results = [_partials(whole, splits) for whole in (out, bias_out)]
    launch(
        "conv/direct_weights", name, (-(-splits * team // threads), blocks, groups), 2 * out.numel() * depth,
        c=results[0], row_sums=results[1], batches=groups, rows=rows, columns=columns, depth=depth, splits=splits,
        span=span, THREADS=threads, TEAM=team, FILTERS=filters, LINES=lines, **shared,
    )  # fmt: skip
    _add_partials(name, results, (out, bias_out))


def _partials(whole: Tensor | None, count: int) -> Tensor | None:
    """Room for `count` terms of a sum. A single term goes straight to its place."""
    return whole if whole is None or count == 1 else allocate((count, *whole.shape), dtypes.float32)


def _part(partials: Tensor, index: int) -> Tensor:
    return reshaped(narrowed(partials, 0, index, 1), partials.shape[1:])


def _add_partials(name: str, partials: Sequence[Tensor | None], wholes: Sequence[Tensor | None]) -> None:
    for partial, whole in zip(partials, wholes, strict=True):
        if partial is not None and whole is not None and partial is not whole:
            reduce("sum", partial, [0], whole, f"{name}_sum")
