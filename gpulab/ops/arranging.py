"""Other ways to view, split and join tensors, each a few of those in `shapes` and `joining`."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

from gpulab.graph import record_linear
from gpulab.ops.creation import as_shape, integers, zeros
from gpulab.ops.joining import cat, stack
from gpulab.tensors import mapping
from gpulab.tensors.tensor import Size, Tensor, axis_index


def _listed(tensors: tuple[Any, ...]) -> list[Tensor]:
    """Tensors given one by one or as a sequence."""
    return list(tensors[0] if len(tensors) == 1 and isinstance(tensors[0], (tuple, list)) else tensors)


def t(input: Tensor) -> Tensor:
    """A matrix's transpose."""
    if input.ndim > 2:
        raise ValueError(f"t: needs at most two axes, got shape {input.shape}; use transpose")
    return input.transpose(0, -1)


def select(input: Tensor, dim: int, index: int) -> Tensor:
    """A view of one position of an axis, without that axis."""
    return input[(slice(None),) * axis_index("select", dim, input.shape) + (operator.index(index),)]


def broadcast_shapes(*shapes: Any) -> Size:
    """The shape that tensors of these shapes broadcast to."""
    return Size(mapping.broadcast_shapes("broadcast_shapes", *(as_shape("broadcast_shapes", (s,)) for s in shapes)))


def broadcast_to(input: Tensor, size: Sequence[int]) -> Tensor:
    """`expand`."""
    return input.expand(size)


def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Views of the tensors in their common shape."""
    shape = mapping.broadcast_shapes("broadcast_tensors", *(x.shape for x in tensors))
    return tuple(x.expand(shape) for x in tensors)


def meshgrid(*tensors: Tensor | Sequence[Tensor], indexing: str | None = None) -> tuple[Tensor, ...]:
    """Views of n vectors, each along its own axis of an n-dimensional grid. `indexing="xy"` swaps the first two."""
    vectors = _listed(tensors)
    if indexing not in (None, "ij", "xy") or any(x.ndim > 1 for x in vectors):
        raise ValueError(f"meshgrid: needs vectors and 'ij' or 'xy', got {[x.shape for x in vectors]} and {indexing!r}")
    axes = list(range(len(vectors)))
    axes[:2] = axes[1::-1] if indexing == "xy" else axes[:2]
    shapes = [[x.numel() if axis == own else 1 for axis in sorted(axes)] for x, own in zip(vectors, axes, strict=True)]
    return broadcast_tensors(*map(Tensor.reshape, vectors, shapes))


def cartesian_prod(*tensors: Tensor) -> Tensor:
    """A row for each way to pick one element from each vector."""
    return stack(meshgrid(*tensors), -1).flatten(0, -2) if len(tensors) > 1 else tensors[0]


def _at_least(rank: int, x: Tensor) -> Tensor:
    return x if x.ndim >= rank else x[(None,) * (rank - x.ndim)]


def atleast_1d(*tensors: Tensor | Sequence[Tensor]) -> Any:
    """Each tensor with one axis or more."""
    found = tuple(_at_least(1, x) for x in _listed(tensors))
    return found[0] if len(tensors) == 1 and isinstance(tensors[0], Tensor) else found


def atleast_2d(*tensors: Tensor | Sequence[Tensor]) -> Any:
    """Each tensor with two axes or more. A vector becomes a row."""
    found = tuple(_at_least(2, x) for x in _listed(tensors))
    return found[0] if len(tensors) == 1 and isinstance(tensors[0], Tensor) else found


def hstack(tensors: Sequence[Tensor]) -> Tensor:
    """Joins vectors end to end, and other tensors along axis 1."""
    parts = atleast_1d(list(tensors))
    return cat(parts, int(any(x.ndim > 1 for x in parts)))


def vstack(tensors: Sequence[Tensor]) -> Tensor:
    """Joins along axis 0, with vectors as rows."""
    return cat(atleast_2d(list(tensors)))


def dstack(tensors: Sequence[Tensor]) -> Tensor:
    """Joins along axis 2, with matrices as planes."""
    return cat([x if x.ndim > 2 else _at_least(2, x)[..., None] for x in tensors], 2)


def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    """Joins along axis 1, with vectors as columns."""
    return cat([x if x.ndim > 1 else x.reshape(x.numel(), 1) for x in tensors], 1)


def block_diag(*tensors: Tensor) -> Tensor:
    """A matrix with these along its diagonal, and zeros elsewhere."""
    blocks = atleast_2d(list(tensors)) or [zeros(1, 0)]
    ends = list(itertools.accumulate(x.shape[1] for x in blocks))
    sides = [(end - x.shape[1], ends[-1] - end) for x, end in zip(blocks, ends, strict=True)]
    rows = [
        (x.new_zeros(len(x), left), x, x.new_zeros(len(x), right))
        for x, (left, right) in zip(blocks, sides, strict=True)
    ]
    return cat([cat(row, 1) for row in rows])


def tensor_split(input: Tensor, indices_or_sections: Any, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of an axis cut at the given positions, or into so many parts of nearly one size."""
    axis = axis_index("tensor_split", dim, input.shape)
    cuts = indices_or_sections.tolist() if hasattr(indices_or_sections, "tolist") else indices_or_sections
    if not input.ndim or (isinstance(cuts, int) and cuts < 1):
        raise ValueError(f"tensor_split: cannot cut shape {input.shape} into {cuts}")
    if isinstance(cuts, int):
        size, longer = divmod(input.shape[axis], cuts)
        return input.split([size + (part < longer) for part in range(cuts)], axis)
    return tuple(input[(slice(None),) * axis + (slice(*ends),)] for ends in itertools.pairwise([0, *cuts, None]))


def tile(input: Tensor, *dims: Any) -> Tensor:
    """`repeat`, where counts that are left out at the front are 1."""
    counts = as_shape("tile", dims)
    return input.repeat((1,) * (input.ndim - len(counts)) + counts)


def roll(input: Tensor, shifts: int | Sequence[int], dims: int | Sequence[int] | None = ()) -> Tensor:
    """Moves the elements along some axes, or along the flattened tensor. What falls off one end enters at the other."""
    moves, axes = integers("roll", (shifts,)), integers("roll", (() if dims is None else dims,))
    if len(moves) != (len(axes) or 1):
        raise ValueError(f"roll: needs one shift for each axis, got {moves} for {axes}")
    out = input if axes and input.ndim else input.flatten()
    for move, dim in zip(moves, axes or (0,), strict=True):
        size = out.shape[axis_index("roll", dim, out.shape)]
        last = move % (size or 1)
        out = cat(out.split([size - last, last], dim)[::-1], dim)
    return out.reshape(input.shape)


def rot90(input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    """Turns the plane of two axes by k quarters, from the first towards the second."""
    first, second = dims

    def turned(x: Tensor, k: int) -> Tensor:
        """The flip comes last, so that one pass gives a row-major result."""
        return (x.transpose(first, second) if k % 2 else x).flip([(), (first,), (first, second), (second,)][k % 4])

    return record_linear("rot90", input, lambda x: turned(x, k), lambda g: turned(g, -k))


def diff(
    input: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Tensor:
    """Each element minus the one before it along an axis, n times over."""
    if not input.ndim or n < 0:
        raise ValueError(f"diff: needs a tensor with an axis and n >= 0, got shape {input.shape} and {n}")
    parts = [x for x in (prepend, input, append) if x is not None]
    out = cat(parts, dim) if len(parts) > 1 and n else input
    for _ in range(min(n, out.shape[axis_index("diff", dim, out.shape)])):
        later, earlier = (out.narrow(dim, start, out.shape[dim] - 1) for start in (1, 0))
        out = later - earlier if out.dtype.kind != "bool" else later ^ earlier
    return out
