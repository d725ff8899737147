"""The one place where a kernel's candidates are filtered for the device and ranked."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from gpulab.runtime import device as runtime
from gpulab.runtime.compiler import shaders
from gpulab.runtime.vulkan.adapters import DeviceInfo
from gpulab.tuning import store
from gpulab.tuning.tile import Tile

Problem = TypeVar("Problem", bound=Hashable)
Choice = TypeVar("Choice", bound=Hashable)


class Needs(NamedTuple):
    """What a workgroup takes of the device. `registers` are a thread's floats that must stay live through its loop."""

    threads: int = 0
    shared_bytes: int = 0
    registers: int = 0

    def fit(self, info: DeviceInfo) -> bool:
        is_whole_subgroups = self.threads % info.subgroup_size == 0
        # Where registers are few, a larger workgroup would leave each thread fewer still.
        most_threads = min(info.threads, 512 if info.vendor == "Intel" else 256 if info.has_few_registers else 1 << 20)
        return is_whole_subgroups and self.threads <= most_threads and self.shared_bytes <= info.shared_bytes

    def spilled(self, info: DeviceInfo) -> int:
        return max(self.registers - info.registers, 0)


class Tunable(Generic[Problem, Choice]):
    """A kernel that can run a problem in several ways. A problem's `repr` and a choice's `str` are stored."""

    can_narrow = False  # whether its shader takes any subgroup tile that divides the workgroup's

    def __init__(self, name: str, *shader_names: str) -> None:
        self.name, self.shader_names = name, shader_names
        TUNABLES[name] = self

    def candidates(self, problem: Problem, info: DeviceInfo) -> Iterable[Choice]:
        """Every way that gives the right result. Where the estimates tie, the first one wins."""
        raise NotImplementedError

    def needs(self, choice: Choice, problem: Problem, info: DeviceInfo) -> Needs:
        return Needs()

    def estimate(self, choice: Choice, problem: Problem, info: DeviceInfo) -> float:
        """The shipped model's time. Only the ranking counts."""
        return 0

    def flops(self, problem: Problem) -> int:
        """So that tuning starts with the problems that matter most."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.name


TUNABLES: dict[str, Tunable[Any, Any]] = {}
Question = tuple[Tunable[Any, Any], Any]  # a kernel and a problem

_forced: dict[Any, Any] = {}
_listeners: list[dict[Question, int]] = []


def choose(kernel: Tunable[Problem, Choice], problem: Problem) -> Choice | None:
    """What was measured fastest on this device, or else what the model ranks first. None if nothing fits the device."""
    for asked in _listeners:
        asked[kernel, problem] = asked.get((kernel, problem), 0) + 1
    info = runtime.current().info
    pinned = pinned_choice(kernel, problem, info)
    return next(iter(ranked(kernel, problem, info)), None) if pinned is None else pinned


def pinned_choice(kernel: Tunable[Problem, Choice], problem: Problem, info: DeviceInfo) -> Choice | None:
    """The choice that is forced or was measured, if there is one. The model has no say then."""
    if (kernel, problem) in _forced:
        return _forced[kernel, problem]
    wanted = measured(kernel, info).get(repr(problem))
    return next((each for each in ranked(kernel, problem, info) if str(each) == wanted), None) if wanted else None


def usable(kernel: Tunable[Problem, Choice], problem: Problem, info: DeviceInfo) -> dict[Choice, Needs]:
    """The candidates that the device can run, narrowed where they would spill, and with one stage if two do not fit."""
    found = {}
    for choice in kernel.candidates(problem, info):
        choice = _narrowed(kernel, choice, problem, info) if kernel.can_narrow else choice
        if isinstance(choice, Tile) and not kernel.needs(choice, problem, info).fit(info):
            choice = choice._replace(stages=1)
        if (needs := kernel.needs(choice, problem, info)).fit(info):
            found[choice] = needs
    return found


@functools.lru_cache(maxsize=4096)
def ranked(kernel: Tunable[Problem, Choice], problem: Problem, info: DeviceInfo) -> tuple[Choice, ...]:
    """The usable candidates, the model's favourite first."""
    needs = usable(kernel, problem, info)

    def rank(choice: Choice) -> tuple[int, float]:
        # A tile that spills runs, but slowly, so it comes after all that do not.
        return needs[choice].spilled(info), kernel.estimate(choice, problem, info)

    return tuple(sorted(needs, key=rank))


@functools.lru_cache(maxsize=4096)
def least_spilled(kernel: Tunable[Problem, Choice], problem: Problem, info: DeviceInfo) -> float:
    """The registers that the best candidate lacks, for an op with another kernel to turn to. Infinite if none fits."""
    spills = (0 if info.was_timed else needs.spilled(info) for needs in usable(kernel, problem, info).values())
    return min(spills, default=math.inf)


@functools.lru_cache(maxsize=256)
def measured(kernel: Tunable[Any, Any], info: DeviceInfo) -> dict[str, str]:
    """The stored choice for each problem. It is read once, so that a choice never changes in the middle of a run."""
    return {record["problem"]: record["choice"] for record in store.load(_path(kernel, info))}


def remember(choices: Mapping[Question, Any]) -> bool:
    """Makes these the choices from now on. Says whether they could be stored too."""
    info, stored = runtime.current().info, True
    for kernel in {kernel for kernel, _ in choices}:
        path, table = _path(kernel, info), measured(kernel, info)
        table |= {record["problem"]: record["choice"] for record in store.load(path)}  # another process's
        table |= {repr(problem): str(choice) for (each, problem), choice in choices.items() if each is kernel}
        stored &= store.save(path, [{"problem": problem, "choice": choice} for problem, choice in table.items()])
    runtime.renew_captures()
    return stored


@contextmanager
def forced(choices: Mapping[Question, Any]) -> Iterator[None]:
    """Runs these problems with these choices, to test or to time them."""
    before = dict(_forced)
    _forced.update(choices)
    runtime.renew_captures()
    try:
        yield
    finally:
        _forced.clear()
        _forced.update(before)
        runtime.renew_captures()


@contextmanager
def questions() -> Iterator[dict[Question, int]]:
    """The problems that are met inside, and how often. Ops that remember their dispatches ask only the first time."""
    runtime.renew_captures()
    asked: dict[Question, int] = {}
    _listeners.append(asked)
    try:
        yield asked
    finally:
        _listeners.pop()


def _narrowed(kernel: Tunable[Any, Any], tile: Any, problem: Any, info: DeviceInfo) -> Any:
    while kernel.needs(tile, problem, info).spilled(info) and (narrower := tile.narrowed(info)):
        if not kernel.needs(narrower._replace(stages=1), problem, info).fit(info):
            break
        tile = narrower
    return tile


def _path(kernel: Tunable[Any, Any], info: DeviceInfo) -> Path:
    return store.path_for("\n".join([kernel.name, *(shaders.load(name).text for name in kernel.shader_names)]), info)
