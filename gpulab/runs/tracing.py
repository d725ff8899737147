"""The trace of a long run: the steps that were sampled at its start, and the latest."""

from __future__ import annotations

import json
from collections import deque
from pathlib import Path

from gpulab.inspect.profile import Profile
from gpulab.inspect.sampling import Sampler, Snapshot
from gpulab.inspect.trace import VERSION, chrome_trace
from gpulab.runtime.queue import Execution
from gpulab.training.files import replacing

_DISPATCHES = 3000  # for each end of the run


class TracingSampler(Sampler):
    """Also keeps the submissions whose dispatches were timed one by one."""

    def __init__(self) -> None:
        self._first: list[Execution] = []
        self._latest: deque[Execution] = deque()
        self._room = [_DISPATCHES, _DISPATCHES]
        super().__init__()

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
        profile = Profile(snapshot.device)
        profile.started_at, profile.counters = self._started, snapshot.counters
        # Those from before `_started` ran on a device that the run has left.
        profile.executions = [run for run in self._first + list(self._latest) if run.submitted_at >= self._started]
        trace = chrome_trace(profile)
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
