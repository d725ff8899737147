"""Element-wise dispatches: a function from `shaders_glsl/functions` applied over broadcast tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpulab import dtypes
from gpulab.arithmetic import ceil_div
from gpulab.dtypes import DType
from gpulab.runtime import device as runtime
from gpulab.runtime.compiler import shaders
from gpulab.runtime.compiler.dispatch import ELEMENTWISE, Call, Dispatch
from gpulab.runtime.compiler.expressions import Scalar, mixes_neighbours, scalar
from gpulab.runtime.compiler.views import POSITIONS, View, collapse, extent
from gpulab.runtime.memory.pool import ALIGNMENT
from gpulab.runtime.origin import current_origin
from gpulab.tensors.tensor import Shape, Tensor, allocate, collapsed, contiguous_strides, dense_strides

_TILE = 32
_STEADY_NUMBERS = 16
TILED_COUNT = 1 << 20  # from this many elements on, a transposed operand is visited in tiles


class Layout(NamedTuple):
    """A tensor without its memory. As an argument of `apply`, its elements are their own positions."""

    dtype: DType
    offset: int
    shape: Shape
    strides: Shape


def positions(shape: Shape, strides: Shape | None = None) -> Layout:
    """An int32 argument for `apply` that counts up along `strides` and takes no memory."""
    return Layout(dtypes.int32, 0, shape, contiguous_strides(shape) if strides is None else strides)


def layout_of(x: Tensor) -> tuple[DType, int, Shape, Shape]:
    return x.dtype, x.offset + x.storage.start // x.dtype.itemsize, x.shape, x.strides


def broadcast_shapes(op: str, *shapes: Shape) -> Shape:
    rank = max(map(len, shapes), default=0)
    result = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if size != 1:
                if result[axis] not in (1, size):
                    raise ValueError(f"{op}: the shapes {' and '.join(map(str, shapes))} do not broadcast")
                result[axis] = size
    return tuple(result)


def apply(
    function: str,
    *arguments: Tensor | Layout | float,
    dtype: DType,
    kinds: Sequence[str] | None = None,
    out: Tensor | None = None,
    name: str | None = None,
) -> Tensor:
    """`op_<function>` of the arguments, outside the autograd graph.

    `kinds` are the GLSL types of the arguments and then of the result; by default all are that of `dtype`.
    """
    device = runtime.current()
    kinds = (dtype.kind,) * (len(arguments) + 1) if kinds is None else tuple(kinds)
    origin, buffers = current_origin(), []
    described: list[Any] = []
    for position, argument in enumerate(arguments):
        if kinds[position] == "float" and isinstance(argument, (int, float)) and device.stream.trace is None:
            argument = _number((origin, function, position), argument)
        if isinstance(argument, Tensor):
            if out is not None and argument.storage.buffer is out.storage.buffer and _collides(argument, out):
                argument = apply("copy", argument, dtype=argument.dtype)
            buffers.append(argument.storage.usable_buffer(device))
            described.append(layout_of(argument))
        elif isinstance(argument, Layout):
            described.append((POSITIONS, argument))
        else:
            if dtype.is_integer and kinds[position] == dtype.kind:
                dtypes.check_fits(name or function, argument, dtype)
            described.append(scalar(argument, kinds[position]))
    target = dtype if out is None else layout_of(out)
    limits = device.info.binding_bytes, device.info.threads
    shader = shaders.load(ELEMENTWISE)
    shape, strides, calls = _calls(name or function, function, kinds, tuple(described), target, limits, shader)
    if out is None:
        out = allocate(shape, dtype, strides)
    buffer = out.storage.usable_buffer(device)
    buffer.origin = buffer.origin or origin
    out.storage.changes += 1
    for call in calls:
        device.stream.add(Dispatch(call, (*buffers, buffer), origin))
    return out


def copy(x: Tensor, dtype: DType | None = None, out: Tensor | None = None, name: str = "copy") -> Tensor:
    """x's values in `out`, or in a new contiguous tensor, outside the autograd graph."""
    out = allocate(x.shape, dtype or x.dtype) if out is None else out
    return apply("copy", x, dtype=out.dtype, out=out, name=name)


def fill(out: Tensor, value: Tensor | float, name: str = "fill") -> Tensor:
    return apply("copy", value, dtype=out.dtype, out=out, name=name)


@functools.lru_cache(maxsize=4096)
def _numbers_seen(site: object) -> set[float]:
    return set()


def _number(site: object, value: float) -> Tensor | float:
    """A number is part of a plan. One that keeps changing at the same line is uploaded, so that the plan serves on."""
    if len(seen := _numbers_seen(site)) < _STEADY_NUMBERS:
        seen.add(value)
        return value
    staged = allocate((), dtypes.float32, host=True)
    staged.storage.buffer.host_bytes().view("u4")[0] = scalar(value, "float").bits
    return copy(staged, name="upload")


def _collides(source: Tensor, out: Tensor) -> bool:
    """Whether one thread could overwrite an element of `source` that another has yet to read."""
    if layout_of(source) == layout_of(out):
        return False
    views = (View(0, x.dtype, layout_of(x)[1], collapsed(x.shape, x.strides)) for x in (source, out))
    return View.overlaps(*views)


@functools.lru_cache(maxsize=4096)
def _calls(
    name: str,
    function: str,
    kinds: tuple[str, ...],
    arguments: tuple[Any, ...],
    target: Any,
    limits: tuple[int, int],
    shader: shaders.Shader,
) -> tuple[Shape, Shape, list[Call]]:
    """The result's shape and strides, and the calls that fill it: several if a binding cannot hold an operand."""
    operands: list[Scalar | tuple[int, Layout]] = []
    buffers = 0
    for argument in arguments:
        if isinstance(argument, Scalar) or argument[0] == POSITIONS:
            operands.append(argument)
        else:
            operands.append((buffers, Layout(*argument)))
            buffers += 1
    layouts = [operand[1] for operand in operands if not isinstance(operand, Scalar)]
    if isinstance(target, DType):
        shape = broadcast_shapes(name, *(layout.shape for layout in layouts))
        out = Layout(target, 0, shape, _strides_like(shape, layouts))
    else:
        out = Layout(*target)
        if broadcast_shapes(name, out.shape, *(layout.shape for layout in layouts)) != out.shape:
            raise ValueError(f"{name}: {' and '.join(str(each.shape) for each in layouts)} does not fit in {out.shape}")
        repeats_itself = any(size > 1 and not stride for size, stride in zip(*out[2:], strict=True))
        if repeats_itself and 0 not in out.shape and not mixes_neighbours(function):
            raise ValueError(f"{name}: cannot write to an expanded tensor, whose elements share memory; clone() it")
    order = sorted(range(len(out.shape)), key=lambda axis: -out.strides[axis])  # go through the output as it lies
    crossing = None if mixes_neighbours(function) else _crossing_axis(out, layouts)

    def pieces(starts: list[int], sizes: list[int]) -> list[Call]:
        views: list[View | Scalar] = []
        walk = _walk(sizes, order, crossing)
        for operand in [(buffers, out), *operands]:
            if isinstance(operand, Scalar):
                views.append(operand)
                continue
            buffer, layout = operand
            own = [stride * (size != 1) for size, stride in zip(layout.shape, layout.strides, strict=True)]
            strides = [0] * (len(sizes) - len(own)) + own
            dims = collapse((size, step * strides[axis]) for axis, size, step in walk)
            if buffer != POSITIONS and extent(dims) * layout.dtype.itemsize > limits[0] - 2 * ALIGNMENT:
                axis = max(order, key=lambda axis: (sizes[axis] - 1) * strides[axis])
                half = sizes[axis] // 2 // 128 * 128 or sizes[axis] // 2
                first, rest, later = list(sizes), list(sizes), list(starts)
                first[axis], rest[axis], later[axis] = half, sizes[axis] - half, starts[axis] + half
                return pieces(starts, first) + pieces(later, rest)
            offset = layout.offset + sum(start * stride for start, stride in zip(starts, strides, strict=True))
            views.append(View(buffer, layout.dtype, offset, dims))
        count = math.prod(sizes)
        threads = min(256, limits[1])
        repeats = 2 if count >= 1 << 20 and out.dtype.itemsize < 4 else 1  # narrow types need more loads in flight
        values = ("count", count), ("THREADS", threads), ("REPEATS", repeats)
        grid = ceil_div(count, 4 * threads * repeats), 1, 1
        return [Call(name, shader, tuple(views), values, grid, 0 if function == "copy" else count, function, kinds)]

    return out.shape, out.strides, [] if 0 in out.shape else pieces([0] * len(out.shape), list(out.shape))


def _crossing_axis(out: Layout, sources: list[Layout]) -> int | None:
    """The axis along which a transposed source lies in memory, while neighbours in `out` are far apart in it."""
    for source in sources:
        axes = [axis for axis in range(-len(source.shape), 0) if source.shape[axis] > 1]
        if any(out.strides[axis] == 1 and source.strides[axis] >= _TILE for axis in axes):
            for axis in axes:
                if source.strides[axis] == 1:
                    return axis + len(out.shape)
    return None


def _walk(sizes: list[int], order: list[int], crossing: int | None) -> list[tuple[int, int, int]]:
    """The loops over the elements, outermost first: an axis, a count and a step along that axis.

    With a crossing axis a workgroup takes a square tile, so that it uses whole cache lines of every operand.
    """
    order = [axis for axis in order if sizes[axis] > 1]
    tile = {}
    if crossing is not None and math.prod(sizes) >= TILED_COUNT and crossing != order[-1]:
        tile = {axis: math.gcd(sizes[axis], _TILE) for axis in (crossing, order[-1])}
        tile = tile if min(tile.values()) >= 8 else {}
    between = [(axis, sizes[axis] // tile.get(axis, 1), tile.get(axis, 1)) for axis in order]
    return between + [(axis, side, 1) for axis, side in tile.items()]


def _strides_like(shape: Shape, layouts: list[Layout]) -> Shape:
    """Dense strides in the memory order of the first argument that has the whole shape, so both are read in step."""
    model = next((each for each in layouts if each.shape == shape and 0 not in each.strides), None)
    return contiguous_strides(shape) if model is None else dense_strides(shape, model.strides)
