"""Pooling over blocks of 2 x 2 that tile the image. It is element-wise both ways, and so fuses with a convolution."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gpulab import dtypes
from gpulab.graph import Node, mode, needs_gradient, record, record_linear
from gpulab.ops.windows import allocate_images, in_blocks, is_channels_last
from gpulab.tensors.mapping import apply, positions
from gpulab.tensors.tensor import Tensor, allocate, strided


def _spread(x: Tensor) -> Tensor:
    """Each element repeated over its block."""
    return strided(x, (*x.shape, 2, 2), (*x.strides, 0, 0))


def average_blocks(op: str, x: Tensor) -> Tensor:
    shape, dtype, last = x.shape, x.dtype, is_channels_last(x)

    def average(x: Tensor) -> Tensor:
        out = allocate_images(in_blocks(x).shape[:4], dtype, last)
        apply("block_mean", in_blocks(x), dtype=dtype, out=_spread(out), name=op)
        return out

    def share_out(g: Tensor) -> Tensor:
        dx = allocate_images(shape, dtype, last)
        apply("mul", _spread(g), 0.25, dtype=dtype, out=in_blocks(dx), name=f"{op}_grad")
        return dx

    return record_linear(op, x, average, share_out)


def max_blocks(op: str, x: Tensor, indices: Tensor | None) -> Tensor:
    """Also fills `indices`, if given, with each maximum's position in its image."""
    shape, dtype, blocks, last = x.shape, x.dtype, in_blocks(x), is_channels_last(x)
    out = allocate_images(blocks.shape[:4], dtype, last)
    apply("block_max", blocks, dtype=dtype, out=_spread(out), name=op)
    places = positions(blocks.shape, (0, 0, 2 * shape[3], 2, shape[3], 1))
    if indices is None and needs_gradient(x):  # backward needs only the place in the block, which fits a small type
        indices, places = allocate(out.shape, dtypes.float16, out.strides), positions(blocks.shape, (0, 0, 0, 0, 2, 1))
    if indices is not None:
        into: dict[str, Any] = {"dtype": indices.dtype, "out": _spread(indices), "name": op}
        apply("block_winner", blocks, _spread(out), places, kinds=("float", "float", "int", "int"), **into)
    after_relu = x.node is not None and x.node.name == "relu" and needs_gradient(x)
    announce = _spare_relu_output(x.node, out.detach()) if x.node and after_relu else None

    def backward(g: Tensor, indices: Tensor) -> tuple[Tensor]:
        def only_winners(blocks: Tensor) -> Tensor:
            dx = allocate_images(shape, dtype, last)
            into: dict[str, Any] = {"dtype": dtype, "out": in_blocks(dx), "name": f"{op}_grad"}
            apply("to_winner", blocks, _spread(indices), places, kinds=("float", "int", "int", "float"), **into)
            return dx

        def at_winners(x: Tensor) -> Tensor:
            return in_blocks(only_winners(in_blocks(x))).sum((4, 5))

        dx = record_linear(f"{op}_grad", g, lambda g: only_winners(_spread(g)), at_winners)
        if announce:
            announce(dx)
        return (dx,)

    return record(op, out, (x,), backward, (indices,), differentiable=True)


def _spare_relu_output(relu: Node, maxima: Tensor) -> Callable[[Tensor], None]:
    """Lets the ReLU before a pooling do without its output, so that fusion need never store it.

    The pooling's gradient is zero except at the maxima, where the ReLU's output is the pooling's. So if that very
    gradient reaches the ReLU, with nothing added or changed, the maxima serve as well. The pooling announces it.
    """
    plain, version = relu.backward, maxima.storage.version
    announced: list[tuple[Tensor, int]] = []

    def backward(g: Tensor, y: Tensor) -> Any:
        is_intact = any(g is dx and g.storage.version == then for dx, then in announced)
        announced.clear()
        if not is_intact or mode.recording or maxima.storage.version != version:
            return plain and plain(g, y)
        dx = allocate(g.shape, g.dtype, g.strides)
        apply("relu_grad", in_blocks(g), _spread(maxima), dtype=g.dtype, out=in_blocks(dx))
        return (dx,)

    relu.backward = plain and backward
    return lambda dx: announced.append((dx, dx.storage.version))
