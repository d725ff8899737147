"""Packs a plan's temporaries into scratch blocks, so that those that never live together share memory."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


class Lifetime(NamedTuple):
    nbytes: int
    first_level: int
    last_level: int


def place(temporaries: dict[int, Lifetime], block_bytes: int) -> tuple[list[int], dict[int, tuple[int, int]]]:
    """The sizes of the blocks, and each temporary's block and start.

    The longest-lived go first, each to the lowest gap that holds it. Activations then lie as on a stack, and what is
    short-lived goes on top and leaves no holes.
    """
    order = sorted(temporaries.items(), key=lambda item: (item[1].first_level - item[1].last_level, -item[1].nbytes))
    firsts, lasts, starts, ends = np.zeros((4, len(order)), np.int64)
    block_bytes = max([block_bytes, *(each.nbytes for each in temporaries.values())])
    sizes: list[int] = []
    places = {}
    for i, (buffer, (nbytes, first, last)) in enumerate(order):
        rivals = np.flatnonzero((firsts[:i] <= last) & (lasts[:i] >= first))
        rivals = rivals[np.argsort(starts[rivals])]
        lows = np.concatenate([[0], np.maximum.accumulate(ends[rivals])])
        lows += (-lows % block_bytes) * (lows % block_bytes + nbytes > block_bytes)  # none lies across two blocks
        low = int(lows[np.concatenate([lows[:-1] + nbytes <= starts[rivals], [True]]).argmax()])
        firsts[i], lasts[i], starts[i], ends[i] = first, last, low, low + nbytes
        block, start = places[buffer] = divmod(low, block_bytes)
        sizes += [0] * (block + 1 - len(sizes))
        sizes[block] = max(sizes[block], start + nbytes)
    return sizes, places
