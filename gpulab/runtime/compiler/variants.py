"""Picks between ways to run a dispatch that give the same bits, once it is known what runs beside it.

Alone, a small GEMM wants many small tiles, to reach every core. Four side by side are better off with large ones.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

_MOST_TOGETHER = 8  # dispatches, above which changing one at a time takes too long
_MICROSECONDS_A_TERM = 0.012  # of an epilogue, for each result of a thread


class Load(NamedTuple):
    """What a dispatch asks of the device, in microseconds."""

    groups: int
    start: float  # mostly fetching the code
    serial: float  # of a core's time, for each workgroup
    busy: float  # likewise, but it can hide latency
    latency: float  # that one workgroup waits


class Variant(NamedTuple):
    grid: tuple[int, int, int]
    defines: tuple[tuple[str, Any], ...]
    load: Load
    results_each: float = 0  # of one thread


@dataclass(frozen=True, eq=False)  # by identity, because a plain loop hashes its calls at every step
class Variants:
    """The first is the best one to run alone."""

    options: tuple[Variant, ...]


class Stage(NamedTuple):
    """How a dispatch runs inside a chain, where one workgroup does `each` of its `grid`'s in turn.

    The times are those of one block of rows, as in a `Load`.
    """

    grid: tuple[int, int, int]
    each: int
    values: tuple[tuple[str, Any], ...]
    busy: float
    latency: float
    tile_bytes: int = 0  # of its shared array `tiles`, which all stages use in turn
    own_bytes: int = 0  # of other shared memory


@dataclass(frozen=True, eq=False)
class ByRows:
    """The offer of a dispatch that makes each row of its results from the same row of some inputs."""

    rows: int
    operands: frozenset[str]  # whose leading indices count those rows
    alone: Load
    stage: Callable[[int, int], Stage | None]  # for so many rows and threads in a workgroup


@functools.lru_cache(maxsize=4096)
def with_epilogue(offer: Variants, terms: int) -> Variants:
    """The offer once a formula of so many loads, functions and stores has been fused into its store.

    A thread works through its results one after another, so a long formula wants more threads than a plain store does.
    """

    def slowed(variant: Variant) -> Variant:
        latency = variant.load.latency + _MICROSECONDS_A_TERM * terms * variant.results_each
        return variant._replace(load=variant.load._replace(latency=latency))

    return Variants(tuple(map(slowed, offer.options)))


def microseconds(loads: Sequence[Load], cores: int) -> float:
    """The time of dispatches that run side by side. Their workgroups are dealt to the cores in turn."""
    firsts = [0, *itertools.accumulate(load.groups for load in loads)]
    slowest = 0.0
    for core in {first % cores for first in firsts[:-1]}:  # the busiest is the first core of some dispatch
        serial = busy = latency = 0.0
        for load, first in zip(loads, firsts, strict=False):
            if count := load.groups // cores + ((core - first) % cores < load.groups % cores):
                serial += count * load.serial
                busy += count * load.busy
                latency = max(latency, load.latency)
        slowest = max(slowest, serial + math.hypot(busy, latency))
    return max(load.start for load in loads) + slowest


@functools.lru_cache(maxsize=1024)
def pick(level: tuple[Variants, ...], cores: int) -> tuple[Variant, ...]:
    """A variant for each dispatch of a level. It starts from each size of workgroup, and changes one at a time."""

    def time(picks: tuple[Variant, ...]) -> float:
        return microseconds([variant.load for variant in picks], cores)

    best = tuple(each.options[0] for each in level)
    for share in range(1, min(len(level), _MOST_TOGETHER) + 1):
        best = min(best, tuple(_best_of_equals(each, share, cores) for each in level), key=time)
    if 1 < len(level) <= _MOST_TOGETHER:
        for i, each in [*enumerate(level)] * 2:
            best = min(best, *((*best[:i], variant, *best[i + 1 :]) for variant in each.options), key=time)
    return best


@functools.lru_cache(maxsize=4096)
def _best_of_equals(offer: Variants, count: int, cores: int) -> Variant:
    return min(offer.options, key=lambda variant: microseconds([variant.load] * count, cores))
