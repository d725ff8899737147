"""The trace of a long run: the steps that were sampled at its start, and the latest."""

from __future__ import annotations

import json
from collections import deque
from pathlib import Path

from gpulab.filesystem import replacing
from gpulab.inspect.profiler.sampling import Sampler, Snapshot
from gpulab.inspect.profiler.timeline import Timeline
from gpulab.inspect.profiler.trace import VERSION, chrome_trace
from gpulab.runtime.vulkan.queue import Execution

_DISPATCHES = 3000  # for each end of the run


class TracingSampler(Sampler):
    """Also keeps the submissions whose dispatches were timed one by one."""

    def __init__(self) -> None:
        self._first: list[Execution] = []
        self._latest: deque[Execution] = deque()
        self._room = [_DISPATCHES, _DISPATCHES]
        super().__init__(training=True)

    def observe(self, execution: Execution) -> None:
        super().observe(execution)
        if execution.step_us is None and execution.gpu_us is not None:
            return
        end = int(self._room[0] <= 0)
        (self._first, self._latest)[end].append(execution)
        self._room[end] -= len(execution.steps)
        while self._room[1] < 0 and len(self._latest) > 1:
            self._room[1] += len(self._latest.popleft().steps)

    def write_trace(self, path: Path, snapshot: Snapshot) -> None:
        # Those from before `started_at` ran on a device that the run has left.
        executions = [run for run in (*self._first, *self._latest) if run.submitted_at >= self.started_at]
        trace = chrome_trace(Timeline(snapshot.device, self.started_at, snapshot.counters, executions))
        trace["traceEvents"] += [
            {"ph": "C", "name": "live memory", "pid": 1, "ts": round(1e6 * at), "args": {"bytes": live}}
            for at, _, _, live in snapshot.readings
        ]
        _write(path, trace)


def write_empty_trace(path: Path) -> None:
    _write(path, {"traceEvents": [], "otherData": {"version": VERSION}})


def _write(path: Path, trace: dict[str, object]) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(trace, separators=(",", ":")), encoding="utf-8")
