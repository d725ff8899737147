"""`gl.profile`: every dispatch of a block of code, with its GPU time and its origin."""

from __future__ import annotations

import functools
import os
import statistics
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from gpulab.inspect.profiler import trace
from gpulab.inspect.profiler.comparison import Comparison
from gpulab.inspect.profiler.dispatches import (
    DispatchRecord,
    DispatchRow,
    StepTime,
    rows_table,
    typical_times,
    work_key,
)
from gpulab.inspect.profiler.observing import attach, detach
from gpulab.inspect.profiler.wall_time import WallTime
from gpulab.inspect.text import device_label, format_time, read_code
from gpulab.runtime import device as runtime
from gpulab.runtime.compiler.plan import Plan, Step
from gpulab.runtime.counters import Counters
from gpulab.runtime.vulkan.adapters import DeviceInfo
from gpulab.runtime.vulkan.queue import Execution, Queue

_OVERLAPPED_EVERY = 4  # the third run of a plan, and every fourth from there, gives its true time


class _Layout(NamedTuple):
    """Where a submission lies in its plan. It keeps nothing of the device alive."""

    plan: int
    steps: list[Step]
    earlier_us: float | None  # its true time when it last ran before the profile


class _Recorder:
    def __init__(self, queue: Queue, limit: int) -> None:
        self.queue, self.room = queue, limit
        self.executions: list[Execution] = []
        self.layouts: dict[int, _Layout] = {}  # by the identity of the list of steps
        self.runs: Counter[Plan] = Counter()

    def wants_each_step(self, plan: Plan) -> bool:
        if plan not in self.runs:
            for part in plan.parts:
                self.layouts[id(part.steps)] = _Layout(len(self.runs), part.steps, part.warm_us)
        self.runs[plan] += 1
        self.room -= sum(len(part.steps) for part in plan.parts)
        if self.room <= 0:
            detach(self.queue, self)
        return self.runs[plan] % _OVERLAPPED_EVERY != 3

    def observe(self, execution: Execution) -> None:
        self.executions.append(execution)


class Profile:
    """What ran inside `with gl.profile()`. It is filled when the block ends, and holds no GPU memory.

    `dispatches` has every execution in order, `rows` gathers their repeats, `steps` has the true time of the work
    that was submitted together, and `wall` says where the host's time went.
    """

    def __init__(self, device: DeviceInfo) -> None:
        self.device = device
        self.counters = Counters()
        self.wall = WallTime.of(0.0, self.counters)
        self.started_at = time.perf_counter()
        self.executions: list[Execution] = []
        self._layouts: dict[int, _Layout] = {}
        self._code: dict[str, list[str]] = {}  # each file as it was, since a profile is kept while its code is edited

    def _fill(self, recorder: _Recorder, counters: Counters) -> None:
        self.counters, self.wall = counters, WallTime.of(time.perf_counter() - self.started_at, counters)
        self.executions, self._layouts = recorder.executions, recorder.layouts
        distinct = {id(execution.origins): execution.origins for execution in self.executions}.values()
        self._code = {file: read_code(file) for file in {origin.file for origins in distinct for origin in origins}}
        for name in ("dispatches", "rows", "steps"):
            self.__dict__.pop(name, None)

    @functools.cached_property
    def dispatches(self) -> list[DispatchRecord]:
        """Every dispatch, with `name`, `layer`, `phase`, `line`, `gpu_us`, `flops`, `bytes`, `source` and more."""
        records = []
        last_stamped: dict[int, list[float]] = {}
        for run, (execution, start) in enumerate(zip(self.executions, self._starts(), strict=True)):
            times: list[Any] = [None] * len(execution.steps)
            if execution.step_us is not None:
                times = last_stamped[id(execution.steps)] = execution.step_us
            elif execution.gpu_us is not None:
                shares = last_stamped[id(execution.steps)]
                scale = execution.gpu_us / (sum(shares) or 1)
                times = [share * scale for share in shares]
            for step, gpu_us in zip(execution.steps, times, strict=True):
                stamped, code = execution.step_us is not None, self._code[execution.origins[step.sources[0]].file]
                records.append(DispatchRecord(step, execution, gpu_us, start, run, stamped, file_lines=code))
                start = None if start is None else start + gpu_us
        return records

    def _starts(self) -> list[float | None]:
        """When each run began. The device's clock is set against the host's so that none begins before it was sent."""
        if "timestamps" not in self.device.features:
            return [None] * len(self.executions)
        period = (1 << self.device.timestamp_bits) * self.device.timestamp_ns / 1e3
        starts: list[Any] = []
        elapsed = 0.0
        for before, execution in zip([*self.executions[:1], *self.executions], self.executions, strict=False):
            advance = (execution.gpu_start_us or 0.0) - (before.gpu_start_us or 0.0)
            on_host = 1e6 * (execution.submitted_at - before.submitted_at)
            elapsed += advance + period * max(round((on_host - advance) / period), advance < 0)  # clocks wrap
            starts.append(elapsed)
        sent = [1e6 * (execution.submitted_at - self.started_at) for execution in self.executions]
        shift = max((at - start for at, start in zip(sent, starts, strict=True)), default=0.0)
        return [start + shift for start in starts]

    @functools.cached_property
    def rows(self) -> list[DispatchRow]:
        """A row for each distinct dispatch, in order of first use, with its `calls` and its median time."""
        groups: dict[object, list[DispatchRecord]] = defaultdict(list)
        for record in self.dispatches:
            groups[work_key(record.step, record.origin)].append(record)
        rows = []
        for group in groups.values():
            timed = [record for record in group if record.stamped] or group
            gpu_us = _median([record.gpu_us for record in timed])
            first = group[0]
            rows.append(DispatchRow(first.step, first.execution, gpu_us, len(group), file_lines=first.file_lines))
        return rows

    @functools.cached_property
    def steps(self) -> list[StepTime]:
        """Each distinct batch of work that was submitted together, the costliest first."""
        plans: dict[int, dict[int, list[Execution]]] = defaultdict(lambda: defaultdict(list))
        for execution in self.executions:
            plans[self._layouts[id(execution.steps)].plan][id(execution.steps)].append(execution)
        found = []
        for parts in plans.values():
            steps = [step for part in parts for step in self._layouts[part].steps]
            serial = [sum(typical_times([r.step_us for r in runs if r.step_us])) or None for runs in parts.values()]
            true = [
                _median([run.gpu_us for run in runs if not run.step_us]) or self._layouts[part].earlier_us
                for part, runs in parts.items()
            ]
            count, levels = max(map(len, parts.values())), len({step.level for step in steps})
            found.append(StepTime(count, len(steps), levels, _sum(serial), _sum(true)))
        return sorted(found, key=lambda step: (-step.runs * (step.serial_us or 0), -step.runs * step.dispatches))

    @property
    def gpu_us(self) -> float | None:
        """The sum of all the dispatches' times."""
        return _sum([record.gpu_us for record in self.dispatches])

    @property
    def unrecorded(self) -> int:
        """How many dispatches ran after the limit was reached."""
        return self.counters.dispatches - len(self.dispatches)

    def table(self, limit: int | None = 30) -> str:
        """The profile as text, with the `limit` slowest rows."""
        count = f"{self.counters.dispatches:,} dispatches in {format_time(1e6 * self.wall.total)}"
        lines = [f"{count} on {device_label(self.device)}", str(self.wall)]
        lines += [f"step: {step}" for step in self.steps[:3]]
        lines += [f"The last {self.unrecorded:,} dispatches were not recorded."] if self.unrecorded else []
        return "\n".join([*lines, "", rows_table(self.rows, limit)] if self.rows else lines)

    def compare(self, before: Profile) -> Comparison:
        """How this profile differs from an earlier one, op by op; for one step, if they ran unequal numbers."""
        return Comparison.of(before, self)

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the timeline as Chrome trace events, which Perfetto opens."""
        trace.export(self, path)

    def __repr__(self) -> str:
        return self.table()


def _median(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median_low(known) if known else None  # the lower, as a first run is slow


def _sum(values: list[Any]) -> float | None:
    return None if None in values else float(sum(values))


@contextmanager
def profile(limit: int = 200_000) -> Iterator[Profile]:
    """Times every dispatch inside the block, captured replays too: `with gl.profile() as p: ...`, then `print(p)`.

    Dispatches that overlap cannot be timed apart, so they run one after another. Work that repeats is left alone
    every fourth time, which gives its true time. Recording ends after about `limit` dispatches.
    """
    if limit < 1:
        raise ValueError(f"profile: limit must be at least 1, not {limit}")
    device = runtime.current()
    with device.lock:
        device.stream.refuse_in_capture("profile")
        runtime.synchronize()
        recorder, before = _Recorder(device.queue, limit), runtime.counters()
        result = Profile(device.info)
        attach(device.queue, recorder)
    try:
        yield result
    finally:
        with device.lock:
            try:
                if device is not runtime.current_if_open():
                    warnings.warn("profile: the device was closed inside, and the profile ends there", stacklevel=3)
                elif not device.queue.lost:
                    runtime.synchronize()
            finally:
                detach(device.queue, recorder)
                result._fill(recorder, device.counters - before)
