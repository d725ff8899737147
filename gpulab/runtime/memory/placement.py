"""Finds memory for a plan's temporaries, so that those that never live together share it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


class Lifetime(NamedTuple):
    nbytes: int
    first_level: int
    last_level: int


class Vacancy(NamedTuple):
    """Bytes of a tensor that mean nothing until a level overwrites them, such as a gradient in the forward pass."""

    buffer: int
    start: int
    end: int
    until: int


def inherit(
    temporaries: dict[int, Lifetime], successions: list[tuple[int, int, int]]
) -> tuple[dict[int, Lifetime], dict[int, int]]:
    """Makes one temporary of two, where the first ends and the second begins at a level that can work in place.

    It gives those that remain, and for each of the others whose memory it has. `successions` are in order of level.
    """
    remaining, owners = temporaries.copy(), dict[int, int]()
    for level, old, new in successions:
        owner = owners.get(old, old)
        before, after = remaining.get(owner), remaining.get(new)
        if before and after and before.last_level == level == after.first_level < after.last_level:
            remaining[owner] = Lifetime(max(before.nbytes, after.nbytes), before.first_level, after.last_level)
            owners[new] = owner
            del remaining[new]
    return remaining, owners


def lodge(temporaries: dict[int, Lifetime], vacancies: list[Vacancy]) -> dict[int, tuple[int, int]]:
    """A buffer and a start for those of the temporaries at the peak that fit into vacancies."""
    change = np.zeros(max((each.last_level for each in temporaries.values()), default=0) + 2, np.int64)
    for nbytes, first, last in temporaries.values():
        change[[first, last + 1]] += nbytes, -nbytes
    peak = change.cumsum().argmax()
    vacancies = sorted(each for each in vacancies if each.until > peak)
    small = sum(each.end - each.start for each in vacancies) // 128
    places = {}
    # Those that stay longest have the least choice. Small ones come last, to fill what is left without breaking runs.
    order = sorted(temporaries.items(), key=lambda item: (item[1].nbytes < small, -item[1].last_level, -item[1].nbytes))
    for temporary, (nbytes, first, last) in order:
        if first <= peak <= last and (found := _first_run(vacancies, nbytes, last)):
            buffer, start = places[temporary] = found
            vacancies = [
                each._replace(start=start + nbytes)
                if each.buffer == buffer and start <= each.start < start + nbytes
                else each
                for each in vacancies
            ]
            vacancies = [each for each in vacancies if each.start < each.end]
    return places


def _first_run(vacancies: list[Vacancy], nbytes: int, last_level: int) -> tuple[int, int] | None:
    """Where neighbours that all stay vacant through a level add up to so many bytes."""
    buffer = start = end = -1
    for each in vacancies:
        if each.until > last_level:
            if (each.buffer, each.start) != (buffer, end):
                buffer, start = each.buffer, each.start
            end = each.end
            if end - start >= nbytes:
                return buffer, start
    return None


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
