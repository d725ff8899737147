"""Timings of a run that is still going, from a sample of its steps, at a cost that is a fixed share of its time."""

from __future__ import annotations

import functools
import statistics
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gpulab.inspect.profiler.dispatches import DispatchRow, StepTime, rows_table, typical_times, work_key
from gpulab.inspect.profiler.observing import attach, detach
from gpulab.inspect.profiler.wall_time import WallTime
from gpulab.inspect.text import device_label, format_time
from gpulab.runtime import device as runtime
from gpulab.runtime.compiler.plan import Plan, Step
from gpulab.runtime.counters import Counters
from gpulab.runtime.vulkan.adapters import DeviceInfo
from gpulab.runtime.vulkan.queue import Execution

BURST = 32  # plans watched after each snapshot; between bursts the queue has no observer, and so no cost
_STAMP_SHARE = 0.005  # of the wall time, at most, goes to running steps one dispatch at a time
_RUN_COST, _STAMP_COST = 100e-6, 10e-6  # seconds to record a stamped program, and for each dispatch in it
_FIRST_CREDIT, _MOST_CREDIT = 0.003, 0.03
_REMEMBERED_PLANS = 64
_MOST_AWAITED = 10_000  # plans, after which a step that never comes twice is no longer waited for
_READINGS, _SHORTEST_SPAN = 256, 0.1


class Reading(NamedTuple):
    """Running totals at one moment."""

    seconds: float
    compute: float
    dispatches: int
    live_bytes: int


@dataclass(frozen=True, repr=False)
class Snapshot:
    """The run so far. `wall` and `counters` are exact; times are medians of recent samples, and `calls` estimates."""

    device: DeviceInfo
    wall: WallTime
    counters: Counters
    readings: list[Reading]
    step: StepTime | None  # the work that has taken the most time
    step_rows: list[DispatchRow]  # its dispatches, in order
    other_rows: list[DispatchRow]

    @functools.cached_property
    def rows(self) -> list[DispatchRow]:
        """Every distinct dispatch that was sampled."""
        merged: dict[object, DispatchRow] = {}
        for row in (*self.step_rows, *self.other_rows):
            key = work_key(row.step, row.origin)
            if (known := merged.get(key)) is not None:
                calls = known.calls + row.calls
                row = replace(known, calls=calls, gpu_us=known.gpu_us and (known.total_us + row.total_us) / calls)
            merged[key] = row
        return list(merged.values())

    @property
    def row_numbers(self) -> list[int]:
        """Where each of `step_rows` is in `rows`."""
        numbers: dict[object, int] = {}
        return [numbers.setdefault(work_key(row.step, row.origin), len(numbers)) for row in self.step_rows]

    def table(self, limit: int | None = 20) -> str:
        """The snapshot as text, with the `limit` slowest rows."""
        count = f"{self.counters.dispatches:,} dispatches in {format_time(1e6 * self.wall.total)}"
        lines = [f"{count} on {device_label(self.device)}", str(self.wall)]
        return "\n".join([*lines, f"step: {self.step}", "", rows_table(self.rows, limit)] if self.step else lines)

    def __repr__(self) -> str:
        return self.table()


@dataclass(eq=False)
class _Submission:
    """The recent runs of one part of a plan."""

    steps: list[Step]
    stamped: deque[list[float]] = field(default_factory=lambda: deque(maxlen=5))
    whole_us: deque[float] = field(default_factory=lambda: deque(maxlen=15))
    latest: Execution | None = None

    def rows(self, calls: int) -> list[DispatchRow]:
        if self.latest is None:
            return []
        times: Sequence[float | None] = typical_times(self.stamped) or [None] * len(self.steps)
        return [DispatchRow(step, self.latest, us, calls) for step, us in zip(self.steps, times, strict=True)]


@dataclass(eq=False)
class _Work:
    """What is known of a plan, without the plan, which would keep its pipelines alive."""

    parts: list[_Submission]
    runs: float = 0.0
    runs_in_burst: int = 0
    stamps: int = 0
    due: bool = True
    just_stamped: bool = False

    @property
    def true_us(self) -> float | None:
        known = all(part.whole_us for part in self.parts)
        return sum(statistics.median_low(part.whole_us) for part in self.parts) if known else None

    @property
    def serial_us(self) -> float | None:
        known = all(part.stamped for part in self.parts)
        return sum(sum(typical_times(part.stamped)) for part in self.parts) if known else None

    @property
    def dispatches(self) -> int:
        return sum(len(part.steps) for part in self.parts)

    @functools.cached_property
    def goes_backward(self) -> bool:
        latest = self.parts[-1].latest
        return latest is not None and any(origin.phase == "backward" for origin in latest.origins)

    def stamping_cost(self) -> float:
        """Seconds: the host's work, and the overlap that is lost. A first stamp may have met a cold start."""
        true_us, serial_us = self.true_us, self.serial_us
        lost = max(0.0, serial_us - true_us) / 1e6 if true_us and serial_us and self.stamps > 1 else 0.0
        return _RUN_COST + _STAMP_COST * self.dispatches + lost

    def rows(self) -> list[DispatchRow]:
        return [row for part in self.parts for row in part.rows(max(1, round(self.runs)))]


class Sampler:
    """Watches the current device until `stop`. Each `snapshot`, from any thread, starts another burst of samples.

    The step is the work that takes the most time. With `training`, work that has a backward pass comes first.
    """

    def __init__(self, training: bool = False) -> None:
        self._training, self._awaited = training, 0
        self._lock = threading.Lock()
        self._works: dict[int, _Work] = {}  # these two go by the identity of a list of steps
        self._parts: dict[int, _Submission] = {}
        self._credit, self._left, self._stopped = _FIRST_CREDIT, BURST, False
        self._device = device = runtime.current()
        self._readings = [Reading(0.0, 0.0, 0, device.pool.live)]
        self.started_at = self._credited = time.perf_counter()
        self._baseline = replace(device.counters)
        self._submissions = device.counters.submissions
        attach(device.queue, self)

    def await_step(self, awaits: bool) -> None:
        """While a training step is awaited every plan is watched, so that validation cannot crowd the step out."""
        self._awaited = _MOST_AWAITED * awaits

    def _prolong_burst(self, work: _Work | None) -> None:
        trains = work is not None and work.parts[-1].latest is not None and work.goes_backward
        is_timed = work is not None and work.stamps >= 2 and work.true_us is not None
        self._awaited, self._left = 0 if trains and is_timed else self._awaited - 1, BURST
        if trains and not is_timed:
            self._credit = max(self._credit, 0.0)  # whatever other work has spent

    def wants_each_step(self, plan: Plan) -> bool:
        if not plan.parts:
            return False
        with self._lock:
            if self._awaited:
                self._prolong_burst(self._works.get(id(plan.parts[0].steps)))
            self._left -= 1
            if self._left <= 0:
                detach(self._device.queue, self)
            work = self._works.get(id(plan.parts[0].steps)) or self._meet(plan)
            work.runs_in_burst += 1
            # Never twice in a row, so that the true time is seen too.
            work.just_stamped = work.due and not work.just_stamped and self._earn() > 0
            if work.just_stamped:
                self._credit -= work.stamping_cost()
                work.stamps += 1
                work.due = work.stamps < 3
            return work.just_stamped

    def observe(self, execution: Execution) -> None:
        with self._lock:
            if (part := self._parts.get(id(execution.steps))) is not None:
                part.latest = execution
                if execution.step_us is not None:
                    part.stamped.append(execution.step_us)
                elif execution.gpu_us is not None:
                    part.whole_us.append(execution.gpu_us)

    def _earn(self) -> float:
        now = time.perf_counter()
        self._credit = min(_MOST_CREDIT, self._credit + _STAMP_SHARE * (now - self._credited))
        self._credited = now
        return self._credit

    def _meet(self, plan: Plan) -> _Work:
        if len(self._works) >= _REMEMBERED_PLANS:
            rarest = min(self._works, key=lambda key: self._works[key].runs + self._works[key].runs_in_burst)
            for part in self._works.pop(rarest).parts:
                del self._parts[id(part.steps)]
        work = self._works[id(plan.parts[0].steps)] = _Work([_Submission(part.steps) for part in plan.parts])
        self._parts |= {id(part.steps): part for part in work.parts}
        return work

    def snapshot(self) -> Snapshot:
        """The timings so far. It never waits for the device."""
        with self._lock:
            device = self._device
            totals = replace(device.counters)
            self._count_runs(totals.submissions)
            counters, seconds = totals - self._baseline, time.perf_counter() - self.started_at
            self._read(Reading(seconds, counters.compute, counters.dispatches, device.pool.live))
            works = [work for work in self._works.values() if work.parts[-1].latest]
            works.sort(key=lambda work: -work.runs * (work.true_us or work.serial_us or work.dispatches))
            # One slow first run, which compiled, is not the step.
            works.sort(key=lambda work: (self._training and not work.goes_backward, work.runs < 2))
            step, rows = None, [work.rows() for work in works] or [[]]
            if works:
                main, levels = works[0], len({row.level for row in rows[0]})
                step = StepTime(round(main.runs), main.dispatches, levels, main.serial_us, main.true_us)
            others = [row for each in rows[1:] for row in each]
            wall = WallTime.of(seconds, counters)
            snapshot = Snapshot(device.info, wall, counters, self._spaced_readings(), step, rows[0], others)
            if not self._stopped:
                self._start_burst()
            return snapshot

    def _count_runs(self, submissions: int) -> None:
        """Shares out all the submissions since the last snapshot as those of the burst were shared."""
        seen = sum(work.runs_in_burst * len(work.parts) for work in self._works.values())
        scale = (submissions - self._submissions) / seen if seen and self._left <= 0 else 1.0
        self._submissions = submissions
        for work in self._works.values():
            work.runs += work.runs_in_burst * scale
            work.runs_in_burst, work.due = 0, True

    def _read(self, reading: Reading) -> None:
        readings = self._readings
        if len(readings) > 1:
            earlier, latest = readings[-2].seconds, readings[-1].seconds
            if latest - earlier < max(_SHORTEST_SPAN, reading.seconds / _READINGS):
                readings.pop()
        readings.append(reading)
        if len(readings) > _READINGS:
            del readings[1:-1:2]

    def _spaced_readings(self) -> list[Reading]:
        """The last two may lie so close together that a rate between them would be a spike."""
        readings = self._readings.copy()
        if len(readings) > 2 and readings[-1].seconds - readings[-2].seconds < _SHORTEST_SPAN:
            del readings[-2]
        return readings

    def _start_burst(self) -> None:
        device = runtime.current_if_open()
        if device is not None and device is not self._device:  # the run has chosen another: start again there
            detach(self._device.queue, self)
            self._device, self._baseline, self._submissions = device, Counters(), 0
            self._works, self._parts, self.started_at = {}, {}, time.perf_counter()
            self._readings = self._readings[:1]
        self._left = BURST
        attach(self._device.queue, self)

    def stop(self) -> Snapshot:
        """Waits for the work in flight, leaves the queue and returns the last snapshot."""
        device = runtime.current_if_open()
        try:
            if device is not None and not device.queue.lost:
                if device is not self._device:
                    self.snapshot()
                runtime.synchronize()
        finally:
            with self._lock:
                self._stopped = True
                detach(self._device.queue, self)
        return self.snapshot()
