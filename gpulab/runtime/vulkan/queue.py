"""Submits plans, waits for them, and tells observers what ran."""

from __future__ import annotations

import itertools
import logging
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from gpulab.errors import DeviceError
from gpulab.runtime import _native
from gpulab.runtime._native import Timing
from gpulab.runtime.cache import WeighedCache
from gpulab.runtime.compiler.plan import Part, Plan, Step
from gpulab.runtime.counters import Counters
from gpulab.runtime.memory.pool import Address, Buffer
from gpulab.runtime.origin import Origin
from gpulab.runtime.vulkan.adapters import DeviceInfo

log = logging.getLogger("gpulab")

# Each call of the driver leaves the GPU idle for some microseconds, so in a loop short programs go several at a time.
_BATCH, _SHORT_US = 8, 1000
IN_FLIGHT, LONG_IN_FLIGHT = 2 * _BATCH, 4  # how far the host may run ahead, with short programs and with long ones
# Dispatches in the programs that are kept. lavapipe maps memory for each one, and Linux allows a process 65,530 maps.
_REMEMBERED, _REMEMBERED_IN_SOFTWARE = 1 << 16, 1 << 14
_PROGRAM_OVERHEAD = 128  # counted as so many dispatches, because even the smallest has a fence and descriptor pools
_SPIN_NS, _SLEEP_NS = 2_000_000, 50_000_000  # between sleeps Python can take an interrupt


@dataclass(frozen=True)
class Execution:
    """A finished submission. `origins` is indexed by the steps' `sources`; times are None without timestamps."""

    steps: list[Step]
    origins: Sequence[Origin]
    submitted_at: float  # time.perf_counter()
    gpu_start_us: float | None  # on the device's clock
    gpu_us: float | None
    step_us: list[float] | None  # only if the steps ran one at a time


class Observer(Protocol):
    def wants_each_step(self, plan: Plan) -> bool:
        """Whether this run of the plan should time its steps one after another, which slows it."""

    def observe(self, execution: Execution) -> None:
        """Called with the device's lock held, so it must be quick and must not use the device."""


@dataclass(slots=True, eq=False)
class Submission:
    programs: list[_native.Program]  # one, unless the part runs in pieces
    idle: list[list[_native.Program]]  # where they go afterwards
    part: Part
    timing: Timing
    origins: Sequence[Origin]
    staging: Sequence[Buffer]  # the host must not reuse these before the GPU is done
    observers: Sequence[Observer]
    submitted_at: float
    fence_owner: _native.Program | None = None  # the last program of its batch, once that has started
    done: bool = False

    @property
    def is_short(self) -> bool:
        return self.part.warm_us is not None and self.part.warm_us < _SHORT_US


class Queue:
    def __init__(self, device: _native.Device, info: DeviceInfo, counters: Counters) -> None:
        self.device, self.info, self.counters = device, info, counters
        self.observers: tuple[Observer, ...] = ()
        self.lost: str | None = None
        self._running: deque[Submission] = deque()
        self._held: list[Submission] = []  # the last of those, which wait for their batch to fill
        self._batch = 1 if info.is_software else _BATCH
        self._recent: deque[Part] = deque(maxlen=IN_FLIGHT + 1)
        # Pools hand out the same addresses again and again, so a loop soon finds its programs already recorded.
        capacity = _REMEMBERED_IN_SOFTWARE if info.is_cpu else _REMEMBERED
        self._idle: WeighedCache[tuple, list[list[_native.Program]]] = WeighedCache(capacity)
        self._timing = Timing.WHOLE if "timestamps" in info.features else Timing.NONE
        self._spin_ns = 0 if info.is_cpu else _SPIN_NS  # a software device needs the core itself

    def submit(
        self, plan: Plan, addresses: list[Address], origins: Sequence[Origin], staging: Sequence[Buffer]
    ) -> Submission | None:
        """Starts a plan on these blocks of memory, and returns its last submission. The caller has made room."""
        timing, observers = self._timing, self.observers
        if observers and any([observer.wants_each_step(plan) for observer in observers]):  # noqa: C419  (ask them all)
            timing = Timing.NONE if timing is Timing.NONE else Timing.EACH
        submission = interrupt = None
        for part in plan.parts:
            if submission is not None and interrupt is None:
                try:
                    self.make_room()
                except KeyboardInterrupt as error:  # the rest must still run, or tensors would be left half made
                    interrupt = error
            key = (part, timing is Timing.EACH, *addresses)
            idle = self._idle.get(key) or self._record(key, part, addresses, timing)
            submission = Submission(idle.pop(), idle, part, timing, origins, staging, observers, time.perf_counter())
            in_pieces = len(submission.programs) > 1
            if in_pieces and self._held:
                self._start_held()
            self._running.append(submission)
            self._held.append(submission)
            self._recent.append(part)
            if len(self._held) >= min(self._batch, len(self._running)) or not submission.is_short or in_pieces:
                self._start_held()
            self.counters.submissions += 1
            self.counters.dispatches += len(part.steps)
            if log.isEnabledFor(logging.DEBUG):
                _log_steps(part.steps, origins)
        if interrupt is not None:
            raise interrupt
        return submission

    def _record(self, key: tuple, part: Part, addresses: list[Address], timing: Timing) -> list[list[_native.Program]]:
        """Adds a recording to those of this key, which are all running."""
        recipes = part.recipes_to_stamp if timing is Timing.EACH else part.recipes
        try:
            programs = [_native.Program(self.device, recipe, addresses, timing) for recipe in recipes]
        except _native.VulkanError as error:
            raise self._lose(error) from None
        idle = self._idle.add(key, [], max(len(part.steps), _PROGRAM_OVERHEAD * len(programs)))
        idle.append(programs)
        return idle

    def _start_held(self) -> None:
        held, self._held = self._held, []
        *earlier, fence_owner = [submission.programs[-1] for submission in held]
        pieces = iter(held[0].programs[:-1])
        for submission in held:
            submission.fence_owner = fence_owner
        try:
            try:
                for piece in pieces:
                    piece.submit([])
            finally:  # whatever an interrupt has cut short
                for piece in pieces:
                    piece.submit([])
                fence_owner.submit(earlier)
        except _native.VulkanError as error:
            raise self._lose(error) from None

    def make_room(self) -> None:
        """Waits until the next submission can start at once."""
        running = self._running
        while len(running) >= LONG_IN_FLIGHT and (len(running) >= IN_FLIGHT or not running[-1].is_short):
            self._finish_oldest()

    def wait(self, submission: Submission | None = None) -> None:
        """Waits for a submission and those before it, or for all."""
        if self._held and (submission is None or submission in self._held):
            self._start_held()
        while self._running and not (submission and submission.done):
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        if self._running[0].fence_owner is None:
            self._start_held()
        fence_owner, started = self._running[0].fence_owner, time.perf_counter()
        assert fence_owner is not None
        try:
            for program in (*self._running[0].programs[:-1], fence_owner):
                while not program.wait(self._spin_ns, _SLEEP_NS):
                    pass
        except _native.VulkanError as error:
            raise self._lose(error) from None
        finally:
            self.counters.waiting += time.perf_counter() - started
        try:
            while self._running and self._running[0].fence_owner is fence_owner:
                self._retire(self._running.popleft())
        except _native.VulkanError as error:
            raise self._lose(error) from None

    def forget_programs(self) -> None:
        """Recorded programs keep their slabs alive."""
        self.wait()
        self._idle.clear()

    def _retire(self, submission: Submission) -> None:
        submission.done, submission.staging, submission.fence_owner = True, (), None
        start = total = each = None
        if submission.timing is not Timing.NONE:
            asked = time.perf_counter()
            stamps = [program.timestamps() for program in submission.programs]
            self.counters.waiting += time.perf_counter() - asked  # lavapipe first finishes all that was submitted
            microseconds = self.info.timestamp_ns / 1e3
            spans = [ticks * microseconds for ticks in _spans(stamps, 1 << self.info.timestamp_bits)]
            start, total = stamps[0][0] * microseconds, sum(spans)
            self.counters.compute += total / 1e6
            submission.part.runs += 1
            if submission.timing is Timing.WHOLE and submission.part.runs > 1:
                submission.part.warm_us = total
            if submission.timing is Timing.EACH:
                each = [total] if len(submission.part.steps) == 1 else spans
        submission.idle.append(submission.programs)
        del submission.programs, submission.idle  # whoever keeps the submission must not keep the slabs
        for observer in submission.observers:
            steps = submission.part.steps
            observer.observe(Execution(steps, submission.origins, submission.submitted_at, start, total, each))

    def _lose(self, error: Exception) -> DeviceError:
        last = [step.name for part in self._recent for step in part.steps][-12:]
        self.lost = (
            f"{self.info.name} was lost ({error}). The last dispatches were: {', '.join(last)}. "
            "Its tensors are gone; gl.shutdown() lets you open it again."
        )
        self._running.clear()
        self._held.clear()
        return DeviceError(self.lost)


def _spans(stamps: list[list[int]], wrap: int) -> Iterator[int]:
    """The ticks from each timestamp of some programs to its next. A program may start before the last has ended."""
    ended = stamps[0][0]
    for own in stamps:
        for begin, end in itertools.pairwise(own):
            yield min((end - begin) % wrap, (end - ended) % wrap)
            ended = end


def _log_steps(steps: list[Step], origins: Sequence[Origin]) -> None:
    for step in steps:
        file, line, layer, phase = origins[step.sources[0]]
        name = " + ".join([step.name, *step.fused])
        log.debug(
            "dispatch %s, grid %s, level %d, %s %s, %s:%d",
            name,
            step.assembly.grid,
            step.level,
            phase,
            layer,
            file,
            line,
        )
