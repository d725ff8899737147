"""Two profiles side by side."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

from gpulab.errors import type_name
from gpulab.inspect.profiler.timeline import Timeline
from gpulab.inspect.text import ABSENT, counted, device_label, format_time, text_table
from gpulab.runtime.memory.pool import format_bytes

COLUMNS = ("dispatch", "layer", "phase", "calls before", "calls after", "before", "after", "change")

_Op = tuple[str, str, str]  # name, layer and phase


class Change(NamedTuple):
    """All the calls of one op of one layer and phase, and their time. Lines are left out, as editing moves them."""

    name: str
    layer: str
    phase: str
    calls_before: int
    calls_after: int
    before_us: float
    after_us: float

    @property
    def change_us(self) -> float:
        return self.after_us - self.before_us

    def cells(self) -> list[str]:
        times = [format_time(us or None) for us in (self.before_us, self.after_us)]
        change = "gone" if not self.calls_after else "new" if not self.calls_before else _ratio(*self[-2:])
        return [self.name, self.layer, self.phase, f"{self.calls_before:,}", f"{self.calls_after:,}", *times, change]


@dataclass(frozen=True, repr=False)
class Comparison:
    """`changes` has the largest difference first.

    If the profiles repeat a step unequal numbers of times, `steps` has those numbers, and times and totals are for
    one step. Otherwise it is (1, 1), and they are for the whole.
    """

    before: Timeline
    after: Timeline
    changes: list[Change]
    steps: tuple[int, int]

    @classmethod
    def of(cls, before: Timeline, after: Timeline) -> Comparison:
        if not isinstance(before, Timeline):
            raise TypeError(f"compare: needs a profile, not {type_name(before)}")
        calls: dict[_Op, list[int]] = defaultdict(lambda: [0, 0])
        times: dict[_Op, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for side, profile in enumerate((before, after)):
            for row in profile.rows:
                key = row.label, row.layer, row.phase
                calls[key][side] += row.calls
                times[key][side] += row.total_us
        steps = _unequal_steps(before, after, calls)
        changes = [
            Change(*key, old, new, times[key][0] / steps[0], times[key][1] / steps[1])
            for key, (old, new) in calls.items()
        ]
        return cls(before, after, sorted(changes, key=lambda change: -abs(change.change_us)), steps)

    @property
    def speedup(self) -> float | None:
        """The dispatches' time before, over their time after."""
        before, after = self._each(_serial_us)
        return before / after if before and after else None

    @property
    def basis(self) -> str:
        """Says so if the figures are for one step."""
        before, after = self.steps
        ran = f"{counted(before, 'step')} ran before and {after:,} after"
        return "" if before == after else f"Times and totals are for one step: {ran}."

    def _each(self, measure: Callable[[Timeline], float]) -> list[float]:
        return [measure(side) / steps for side, steps in zip((self.before, self.after), self.steps, strict=True)]

    @property
    def devices(self) -> str:
        return " against ".join(dict.fromkeys(device_label(profile.device) for profile in (self.after, self.before)))

    def totals(self) -> list[tuple[str, str, str, str]]:
        """What was measured, its text before and after, and the change."""
        true_times = [_true_us(side, steps) for side, steps in zip((self.before, self.after), self.steps, strict=True)]
        measures: list[tuple[str, list[Any], Callable[[Any], str]]] = [
            ("sum of dispatches", self._each(_serial_us), format_time),
            ("true step time", true_times, format_time),
            ("wall time", self._each(lambda side: 1e6 * side.wall.total), format_time),
            ("dispatches", self._each(lambda side: len(side.dispatches)), lambda count: f"{round(count, 1):,.10g}"),
            ("bytes moved", self._each(lambda side: sum(row.calls * row.bytes for row in side.rows)), format_bytes),
        ]
        return [(name, show(old), show(new), _ratio(old, new)) for name, (old, new), show in measures if old and new]

    def table(self, limit: int | None = 20) -> str:
        """The comparison as text, with the `limit` largest changes."""
        header = ("", "before", "after", "change")
        changes = text_table(COLUMNS, (change.cells() for change in self.changes[:limit]), COLUMNS[3:])
        about = "\n".join(filter(None, (self.devices, self.basis)))
        return f"{about}\n{text_table(header, self.totals(), header[1:])}\n\n{changes}"

    def __repr__(self) -> str:
        return self.table()


def _unequal_steps(before: Timeline, after: Timeline, calls: dict[_Op, list[int]]) -> tuple[int, int]:
    """How often each profile ran its step, judged by the ratio that the calls of most shared ops have.

    Eight small matmuls against one large one are no such case: outside training, the ops must be of the same size.
    """
    shared = {op: (old, new) for op, (old, new) in calls.items() if old and new}
    if not shared:
        return 1, 1
    ((ratio, votes),) = Counter(Fraction(*pair) for pair in shared.values()).most_common(1)
    agreeing = {op: pair for op, pair in shared.items() if Fraction(*pair) == ratio}
    sizes = [{(row.label, row.layer, row.phase, row.flops, row.bytes) for row in side.rows} for side in (before, after)]
    trains = any(phase == "optimizer" for *_, phase in agreeing)
    repeats = any(size[:3] in agreeing and size[2] != "transfer" for size in sizes[0] & sizes[1])
    return min(agreeing.values()) if ratio != 1 and 2 * votes > len(shared) and (trains or repeats) else (1, 1)


def _serial_us(profile: Timeline) -> float:
    return sum(row.total_us for row in profile.rows)


def _true_us(profile: Timeline, steps: int) -> float | None:
    """A loop that reads no value submits many of its steps together."""
    if not profile.steps or (main := profile.steps[0]).true_us is None:
        return None
    return main.true_us / max(1, round(steps * main.dispatches / len(profile.dispatches)))


def _ratio(before: float, after: float) -> str:
    return f"{after / before - 1:+.0%}" if before and after else ABSENT
