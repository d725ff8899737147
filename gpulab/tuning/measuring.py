"""Times a piece of GPU work as a captured step would run it, whatever its Python does."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

from gpulab.runtime import device as runtime
from gpulab.runtime.stream import Trace

_BURST_SECONDS, _LONGEST_BURST = 0.01, 200
_WARM_UP_SECONDS = 0.4  # an idle H100 runs at a fifth of its speed, and takes 0.3 s of work to recover


class Frozen:
    """The dispatches of one call, planned once. `result` has its values after the first `run`."""

    def __init__(self, work: Callable[[], Any]) -> None:
        stream = runtime.current().stream
        with stream.tracing(trace := Trace()):
            self.result = work()
        stream.flush()
        self.run = stream.prepare(trace.dispatches, stream.fuse, specialise=True)

    def burst(self, runs: int) -> float:
        """The microseconds of one of so many runs in a row."""
        return 1e6 * device_seconds(lambda: [self.run() for _ in range(runs)]) / runs


def device_seconds(work: Callable[[], object]) -> float:
    """How long the work takes alone, by the device's clock if it has one."""
    device = runtime.current()
    with device.lock:
        runtime.synchronize()
        before, started = device.counters.compute, time.perf_counter()
        _held = work()  # work whose result nobody holds would be dropped
        runtime.synchronize()
        return device.counters.compute - before or time.perf_counter() - started


def raise_clocks(work: Callable[[], object]) -> None:
    """Keeps a GPU busy until it runs at full speed. It slows down again after a second or two of rest."""
    until = time.perf_counter() + _WARM_UP_SECONDS * (not runtime.current().info.is_cpu)
    while time.perf_counter() < until:
        _held = work()
        runtime.current().stream.flush()


def microseconds(rivals: Sequence[Frozen], rounds: int = 3, warm: bool = True) -> list[float]:
    """The median time of each. They take turns, so that a change of the clock's rate reaches all alike."""
    if warm:
        raise_clocks(rivals[0].run)
    longest = max(each.burst(2) for each in rivals)
    runs = max(1, min(int(1e6 * _BURST_SECONDS / longest), _LONGEST_BURST))
    times = [[each.burst(runs) for each in rivals] for _ in range(rounds)]
    return [statistics.median(own) for own in zip(*times, strict=True)]
