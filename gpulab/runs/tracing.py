"""The trace of a long run: the steps that were sampled at its start, and the latest."""

from __future__ import annotations

import json
from collections import defaultdict, deque
from pathlib import Path

from gpulab.inspect.profiler.profile import Profile
from gpulab.inspect.profiler.sampling import BURST, Sampler, Snapshot
from gpulab.inspect.profiler.trace import VERSION, chrome_trace
from gpulab.runtime.compiler.plan import Plan
from gpulab.runtime.vulkan.queue import Execution
from gpulab.training.files import replacing

_DISPATCHES = 3000  # for each end of the run
_MOST_AWAITED = 10_000  # plans, after which a step that never comes twice is no longer waited for


class TracingSampler(Sampler):
    """Also keeps the submissions whose dispatches were timed one by one."""

    def __init__(self) -> None:
        self._first: list[Execution] = []
        self._latest: deque[Execution] = deque()
        self._room = [_DISPATCHES, _DISPATCHES]
        self._awaited = 0
        super().__init__(training=True)

    def await_step(self, awaits: bool) -> None:
        """While a training step is awaited every plan is watched, so that validation cannot crowd the step out."""
        self._awaited = _MOST_AWAITED * awaits

    def wants_each_step(self, plan: Plan) -> bool:
        if self._awaited and plan.parts:
            with self._lock:
                work = self._works.get(id(plan.parts[0].steps))
                trains = work is not None and work.parts[-1].latest is not None and work.goes_backward
                is_timed = work is not None and work.stamps >= 2 and work.true_us is not None
                self._awaited, self._left = 0 if trains and is_timed else self._awaited - 1, BURST
                if trains and not is_timed:
                    self._credit = max(self._credit, 0.0)  # whatever other work has spent
        return super().wants_each_step(plan)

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
        profile._code = defaultdict(list)  # a trace has no source lines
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
