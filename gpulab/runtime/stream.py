"""Collects dispatches until someone needs their results, then runs them as one plan."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from gpulab.errors import CaptureError, LimitError, OutOfMemoryError, ShaderError
from gpulab.runtime.cache import WeighedCache
from gpulab.runtime.compiler.dispatch import Dispatch
from gpulab.runtime.compiler.plan import Plan, Signature, describe
from gpulab.runtime.memory.pool import Buffer, Pool
from gpulab.runtime.origin import users_line
from gpulab.runtime.vulkan.pipelines import Pipelines
from gpulab.runtime.vulkan.queue import Queue, Submission

_LONGEST = 1024  # dispatches
_REMEMBERED_CALLS = 1 << 16  # in plans
_PLAN_OVERHEAD = 64  # counted as so many calls, because even the smallest keeps its pipelines alive


@dataclass
class Trace:
    """What a function did while it was being captured."""

    identity: object = field(default_factory=object)
    dispatches: list[Dispatch] = field(default_factory=list)
    # To repeat before each replay. One that comes with a host tensor is given an array to write its contents into.
    actions: list[tuple[Callable[..., Any], Any]] = field(default_factory=list)
    # The trace holds for as long as each function returns what it returned then.
    guards: dict[object, tuple[Callable[[], object], object]] = field(default_factory=dict)
    # For each tensor whose `grad` it touched, by id: the tensor, the gradient that it had, and whether that was read.
    gradients: dict[int, tuple[Any, Any, bool]] = field(default_factory=dict)
    moved: dict[Any, tuple[Buffer, int]] = field(default_factory=dict)  # where storages lay before it moved them
    volatile: set[tuple[int, str]] = field(default_factory=set)  # the dicts, by id, and keys that its actions assign
    observer: Any = None  # what watches its Python
    trouble: str | None = None  # why it cannot be replayed
    give_up: Callable[[], None] | None = None  # goes on plainly, where the function would otherwise be refused
    released: bool = False


class Stream:
    def __init__(self, queue: Queue, pipelines: Pipelines, pool: Pool) -> None:
        self.queue, self.pipelines, self.pool = queue, pipelines, pool
        self.lock = threading.RLock()  # the one lock of a device
        self.pending: list[Dispatch] = []
        self.trace: Trace | None = None
        self.fuse = True
        # Each is told of every dispatch after it is added. While there are any, captured functions run plainly.
        self.listeners: tuple[Callable[[Dispatch], None], ...] = ()
        self._plans: WeighedCache[Signature, Plan] = WeighedCache(_REMEMBERED_CALLS)

    def add(self, dispatch: Dispatch) -> None:
        with self.lock:
            if self.trace is not None:
                self.trace.dispatches.append(dispatch)
            else:
                self.pending.append(dispatch)
                if len(self.pending) >= _LONGEST:
                    self.flush()
            for listener in self.listeners:
                listener(dispatch)

    def extend(self, dispatches: list[Dispatch]) -> None:
        """Adds dispatches that share temporaries, which a flush between them would drop. Nobody may be listening."""
        with self.lock:
            self.pending += dispatches
            if len(self.pending) >= _LONGEST:
                self.flush()

    def drop_unused_tail(self) -> None:
        """Forgets the last dispatches, back to one whose result is held. They would run, as someone may time them."""
        with self.lock:
            waiting = self.pending if self.trace is None else self.trace.dispatches
            while waiting and not any(waiting[-1].buffers[view.buffer].holders for view in waiting[-1].call.written()):
                waiting.pop()

    @contextmanager
    def tracing(self, trace: Trace | None) -> Iterator[None]:
        """Sends dispatches to a trace instead of the device, or with None, to the device even inside a capture."""
        with self.lock:
            before, self.trace = self.trace, trace
            try:
                yield
            finally:
                self.trace = None if before is not None and before.released else before

    def release(self, trace: Trace) -> None:
        """Ends a trace early: what it has held back runs after all."""
        trace.released, self.trace = True, None
        self.pending += trace.dispatches
        trace.dispatches = []

    def cannot_replay(self, trouble: str) -> None:
        """Says that what is being done in Python now would be missing from a replay."""
        with self.lock:
            if self.trace is not None:
                self.trace.trouble = self.trace.trouble or trouble

    def refuse_in_capture(self, what: str) -> None:
        with self.lock:
            if self.trace is not None and self.trace.give_up is not None:
                file, line = users_line()
                self.cannot_replay(f"{what}, at {file}:{line}, needs a value from the GPU")
                self.trace.give_up()
            elif self.trace is not None:
                raise CaptureError(
                    f"{what} needs a value from the GPU, but a captured function is recorded before it runs. "
                    "Return the tensor and read it outside."
                )

    def flush(self) -> Submission | None:
        """Starts the pending work, without waiting for it."""
        with self.lock:
            if not self.pending:
                return None
            try:
                return self._run(self.pending, self.fuse)
            except (OutOfMemoryError, LimitError, ShaderError):
                return self._salvage()

    def plan(self, signature: Signature) -> Plan:
        if (plan := self._plans.get(signature)) is None:
            plan = Plan(signature, self.queue.info, self.pipelines)
            self._plans.add(signature, plan, len(signature.calls) + _PLAN_OVERHEAD)
        return plan

    def recent_signatures(self) -> list[Signature]:
        """Of the plans that are remembered, newest first."""
        return self._plans.newest_first()

    def forget_plans(self) -> None:
        self._plans.clear()

    def prepare(self, dispatches: list[Dispatch], fuse: bool, specialise: bool) -> Callable[[], Submission | None]:
        """Plans the dispatches and gives them memory. Each call of the result submits them."""
        signature, buffers = describe(dispatches, fuse, specialise)
        plan = self.plan(signature)
        blocks = [buffers[number] for number in plan.external] + [Buffer(self.pool, n) for n in plan.scratch_bytes]
        addresses = [block.address or block.allocate() for block in blocks]
        origins = [dispatch.origin for dispatch in dispatches]
        written = [buffers[number] for number in plan.external if number in plan.written]

        def submit() -> Submission | None:
            self.queue.make_room()
            dispatches.clear()
            for buffer in written:
                buffer.writes += 1
            return self.queue.submit(plan, addresses, origins, [block for block in blocks if block.pool.host])

        return submit

    def _run(self, dispatches: list[Dispatch], fuse: bool) -> Submission | None:
        """Submits the dispatches and empties the list. If this fails, nothing has run."""
        return self.prepare(dispatches, fuse, specialise=False)()

    def _salvage(self) -> Submission | None:
        """Runs the pending dispatches one by one, so that only those that fail, and what depends on them, are lost."""
        failure: Exception | None = None
        submission = None
        waiting, self.pending = self.pending[::-1], []
        for dispatch in waiting:
            _hold(dispatch.buffers, 1)
        while waiting:
            dispatch = waiting.pop()
            inputs = [dispatch.buffers[view.buffer] for view in dispatch.call.read()]
            reason = next((buffer.error for buffer in inputs if buffer.error), None)
            if reason is None:
                try:
                    submission = self._run([dispatch], fuse=False)
                except (OutOfMemoryError, LimitError, ShaderError) as error:
                    failure, reason = failure or error, f"its value was never computed ({error})"
            for view in dispatch.call.written() if reason else ():
                buffer = dispatch.buffers[view.buffer]
                if buffer.address is None or buffer.pool.host:  # what was to change in place keeps its old value
                    buffer.error = reason
            _hold(dispatch.buffers, -1)
        if failure:
            raise failure
        return submission


def _hold(buffers: Sequence[Buffer], change: int) -> None:
    for buffer in buffers:
        buffer.holders += change
