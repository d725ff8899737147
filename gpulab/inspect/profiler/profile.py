"""`gl.profile`: every dispatch of a block of code, with its GPU time and its origin."""

from __future__ import annotations

import os
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from gpulab.inspect.profiler import trace
from gpulab.inspect.profiler.comparison import Comparison
from gpulab.inspect.profiler.dispatches import (
    rows_table,
)
from gpulab.inspect.profiler.observing import attach, detach
from gpulab.inspect.profiler.timeline import Layout, Timeline
from gpulab.inspect.profiler.wall_time import WallTime
from gpulab.inspect.text import counted, device_label, format_time, read_code
from gpulab.runtime import device as runtime
from gpulab.runtime.compiler.plan import Plan
from gpulab.runtime.counters import Counters
from gpulab.runtime.vulkan.adapters import DeviceInfo
from gpulab.runtime.vulkan.queue import Execution, Queue

_OVERLAPPED_EVERY = 4  # the third run of a plan, and every fourth from there, gives its true time


class _Recorder:
    def __init__(self, queue: Queue, limit: int) -> None:
        self.queue, self.room = queue, limit
        self.executions: list[Execution] = []
        self.layouts: dict[int, Layout] = {}  # by the identity of the list of steps
        self.runs: Counter[Plan] = Counter()

    def wants_each_step(self, plan: Plan) -> bool:
        if plan not in self.runs:
            for part in plan.parts:
                self.layouts[id(part.steps)] = Layout(len(self.runs), part.steps, part.warm_us)
        self.runs[plan] += 1
        self.room -= sum(len(part.steps) for part in plan.parts)
        if self.room <= 0:
            detach(self.queue, self)
        return self.runs[plan] % _OVERLAPPED_EVERY != 3

    def observe(self, execution: Execution) -> None:
        self.executions.append(execution)


class Profile(Timeline):
    """What ran inside `with gl.profile()`. It is filled when the block ends, and holds no GPU memory.

    `dispatches` has every execution in order, `rows` gathers their repeats, `steps` has the true time of the work
    that was submitted together, and `wall` says where the host's time went.
    """

    def __init__(self, device: DeviceInfo) -> None:
        super().__init__(device, time.perf_counter(), Counters())

    def _fill(self, recorder: _Recorder, counters: Counters) -> None:
        self.counters, self.wall = counters, WallTime.of(time.perf_counter() - self.started_at, counters)
        self.executions, self._layouts = recorder.executions, recorder.layouts
        distinct = {id(execution.origins): execution.origins for execution in self.executions}.values()
        self._code = {file: read_code(file) for file in {origin.file for origins in distinct for origin in origins}}
        for name in ("dispatches", "rows", "steps"):
            self.__dict__.pop(name, None)

    @property
    def caveats(self) -> list[str]:
        """What a reader of its times must know."""
        caveats = [f"The last {self.unrecorded:,} dispatches were not recorded."] if self.unrecorded else []
        if compiled := self.counters.pipelines:
            first_run = "some drivers finish that inside the timed dispatch. Run it again for true times."
            caveats.append(f"This run compiled {counted(compiled, 'shader')}, and {first_run}")
        return caveats

    def table(self, limit: int | None = 30) -> str:
        """The profile as text, with the `limit` slowest rows."""
        count = f"{self.counters.dispatches:,} dispatches in {format_time(1e6 * self.wall.total)}"
        lines = [f"{count} on {device_label(self.device)}", str(self.wall)]
        lines += [f"step: {step}" for step in self.steps[:3]]
        lines += self.caveats
        return "\n".join([*lines, "", rows_table(self.rows, limit)] if self.rows else lines)

    def compare(self, before: Profile) -> Comparison:
        """How this profile differs from an earlier one, op by op; for one step, if they ran unequal numbers."""
        return Comparison.of(before, self)

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the timeline as Chrome trace events, which Perfetto opens."""
        trace.export(self, path)

    def __repr__(self) -> str:
        return self.table()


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
