"""Submissions that have run, read as dispatches, rows and steps with their times."""

from __future__ import annotations

import functools
import statistics
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from gpulab.inspect.profiler.dispatches import DispatchRecord, DispatchRow, StepTime, typical_times, work_key
from gpulab.inspect.profiler.wall_time import WallTime
from gpulab.runtime.compiler.plan import Step
from gpulab.runtime.counters import Counters
from gpulab.runtime.vulkan.adapters import DeviceInfo
from gpulab.runtime.vulkan.queue import Execution


class Layout(NamedTuple):
    """Where a submission lies in its plan. It keeps nothing of the device alive."""

    plan: int
    steps: list[Step]
    earlier_us: float | None  # its true time when it last ran before the profile


class Timeline:
    """`started_at` is on the host's clock. Only a `Profile` also knows its `steps`, `wall` and source lines."""

    def __init__(
        self, device: DeviceInfo, started_at: float, counters: Counters, executions: Iterable[Execution] = ()
    ) -> None:
        self.device, self.started_at, self.counters = device, started_at, counters
        self.wall = WallTime.of(0.0, Counters())
        self.executions = list(executions)
        self._layouts: dict[int, Layout] = {}
        self._code: dict[str, list[str]] = {}  # each file as it was, since a profile is kept while its code is edited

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
                stamped, code = (
                    execution.step_us is not None,
                    self._code.get(execution.origins[step.sources[0]].file, []),
                )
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


def _median(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median_low(known) if known else None  # the lower, as a first run is slow


def _sum(values: list[Any]) -> float | None:
    return None if None in values else float(sum(values))
