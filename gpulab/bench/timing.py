"""How everything in the benchmarks is timed, gpulab and its peers alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import gpulab as gl

_ROUNDS, _MOST_CALLS = 5, 4000


@dataclass(frozen=True)
class Row:
    """A measurement beside the peer's, if there is one. `limit` is the hardware's, in the same unit."""

    name: str
    ours: float
    peer: float | None
    unit: str = "us"
    limit: float | None = None
    note: str = ""
    headline: bool = False  # whether it counts in the geometric mean

    @property
    def ratio(self) -> float | None:
        """How many times better than the peer: lower times and sizes are better, and higher rates."""
        if self.peer is None:
            return None
        return self.ours / self.peer if self.unit.endswith("/s") else self.peer / self.ours


def microseconds(
    work: Callable[[], Any], synchronize: Callable[[], None] = gl.synchronize, seconds: float = 0.1
) -> float:
    """The wall time of one call: the median over rounds of about `seconds`, each ending with the device drained."""

    def one_round(calls: int) -> float:
        synchronize()
        started = time.perf_counter()
        for _ in range(calls):
            work()
        synchronize()
        return (time.perf_counter() - started) / calls

    one_round(3)
    calls = 2
    while calls < _MOST_CALLS and one_round(calls) * calls < seconds / 2:
        calls *= 3
    return 1e6 * statistics.median(one_round(calls) for _ in range(_ROUNDS))


def check(name: str, ours: Any, reference: Any, tolerance: float) -> None:
    """Refuses to time a result that is further from the reference than `tolerance` times its norm."""
    ours, reference = (np.asarray(each, np.float64) for each in (ours, reference))
    error, norm = np.linalg.norm(ours - reference), np.linalg.norm(reference)
    if ours.shape != reference.shape or not error <= tolerance * norm:
        raise ArithmeticError(f"{name}: the result differs from the reference by {error:.3g} in a norm of {norm:.3g}")
