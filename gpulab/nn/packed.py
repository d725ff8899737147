"""Sequences of several lengths without their padding, and recurrent layers over them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpulab.ops import dropout as dropouts
from gpulab.ops.joining import cat
from gpulab.ops.recurrent.cells import Weights
from gpulab.ops.recurrent.rnn import recurrent
from gpulab.tensors.tensor import Tensor


class PackedSequence(NamedTuple):
    """`data` has the first step of every sequence, longest sequence first, then every second step, and so on.

    `batch_sizes` counts the sequences at each step. It is a NumPy array, as the host needs it.
    """

    data: Tensor
    batch_sizes: Any
    sorted_indices: Tensor | None = None
    unsorted_indices: Tensor | None = None

    def to(self, *args: Any, **kwargs: Any) -> PackedSequence:
        return self._replace(data=self.data.to(*args, **kwargs))


def reordered(x: Tensor, axis: int, order: Tensor | None) -> Tensor:
    return x if order is None else x.index_select(axis, order)


def recurrent_packed(
    kind: str,
    packed: PackedSequence,
    layers: Sequence[Sequence[Weights]],
    state: Sequence[Tensor | None],
    dropout: float,
) -> tuple[Any, ...]:
    """As `recurrent`. Each stretch of steps at which no sequence ends is a whole batch, and runs as one."""
    stretches = [(len(list(steps)), size) for size, steps in itertools.groupby(packed.batch_sizes.tolist())]
    x, first = packed.data, layers[0][0]
    widths = first.weight_hh.shape[1], (first.weight_hh if first.weight_hr is None else first.weight_hr).shape[1]
    given = [
        x.new_zeros(sum(map(len, layers)), stretches[0][1], width)
        if each is None
        else reordered(each, 1, packed.sorted_indices)
        for each, width in zip(state, widths, strict=False)
    ]
    starts, finals = zip(*(each.split(1) for each in given), strict=True), []
    for depth, directions in enumerate(layers):
        x = dropouts.dropout(x, dropout) if depth and dropout else x
        parts = x.split([steps * size for steps, size in stretches])
        batches, outputs = [part.unflatten(0, shape) for part, shape in zip(parts, stretches, strict=True)], []
        for reverse, weights in enumerate(directions):
            y, *final = _one_direction(kind, batches, weights, list(next(starts)), bool(reverse))
            outputs.append(y)
            finals.append(final)
        x = cat(outputs, 1)
    return packed._replace(data=x), *(
        reordered(cat(each), 1, packed.unsorted_indices) for each in zip(*finals, strict=True)
    )


def _one_direction(
    kind: str, batches: list[Tensor], weights: Weights, state: list[Tensor], reverse: bool
) -> list[Tensor]:
    """The state of a sequence that has ended, or in reverse has not begun, stays as it is."""
    outputs = []
    for batch in reversed(batches) if reverse else batches:
        size = batch.shape[1]
        y, *new = recurrent(kind, batch.flip(0) if reverse else batch, [[weights]], [each[:, :size] for each in state])
        state = [cat([now, before[:, size:].to(now.dtype)], 1) for now, before in zip(new, state, strict=True)]
        outputs.append((y.flip(0) if reverse else y).flatten(0, 1))
    return [cat(outputs[::-1] if reverse else outputs), *state]
