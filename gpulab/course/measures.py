"""What a budget can limit, and how each is read from a trace."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpulab.kernels import Trace


class Measure(NamedTuple):
    label: str
    count: Callable[[Trace], int]


def accesses_by_thread(trace: Trace) -> tuple[np.ndarray, np.ndarray]:
    """For each access a number that stands for its thread, and how many each thread made, shared memory included."""
    _, threads = np.unique(trace.accesses.workgroup << 32 | trace.accesses.thread, return_inverse=True)
    return threads, np.bincount(threads, minlength=1)


MEASURES = {
    "reads": Measure("reads of global memory", lambda trace: sum(trace.loads.values())),
    "writes": Measure("writes to global memory", lambda trace: sum([*trace.stores.values(), *trace.atomics.values()])),
    "transactions": Measure("memory transactions", lambda trace: trace.transactions),
    "conflicts": Measure("bank conflicts", lambda trace: trace.conflicts),
    "per_thread": Measure("accesses by the busiest thread", lambda trace: int(accesses_by_thread(trace)[1].max())),
}
