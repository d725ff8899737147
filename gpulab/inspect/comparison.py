"""Two profiles side by side."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from gpulab.inspect.text import ABSENT, device_label, format_time, text_table
from gpulab.runtime.memory import format_bytes

if TYPE_CHECKING:
    from gpulab.inspect.profile import Profile

COLUMNS = ("dispatch", "layer", "phase", "calls before", "calls after", "before", "after", "change")


class Change(NamedTuple):
    """The total time of one op of one layer and phase. Lines are left out, since editing moves them."""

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
    """`changes` has the largest difference first."""

    before: Profile
    after: Profile
    changes: list[Change]

    @classmethod
    def of(cls, before: Profile, after: Profile) -> Comparison:
        if not isinstance(before, type(after)):
            raise TypeError(f"compare: needs a profile, not {type(before).__name__}")
        calls: dict[tuple[str, str, str], list[int]] = {}
        times: dict[tuple[str, str, str], list[float]] = {}
        for side, profile in enumerate((before, after)):
            for row in profile.rows:
                key = row.name, row.layer, row.phase
                calls.setdefault(key, [0, 0])[side] += row.calls
                times.setdefault(key, [0.0, 0.0])[side] += row.total_us
        changes = [Change(*key, calls[key][0], calls[key][1], times[key][0], times[key][1]) for key in calls]
        return cls(before, after, sorted(changes, key=lambda change: -abs(change.change_us)))

    @property
    def speedup(self) -> float | None:
        """The dispatches' time before, over their time after."""
        before, after = (sum(row.total_us for row in profile.rows) for profile in (self.before, self.after))
        return before / after if before and after else None

    @property
    def devices(self) -> str:
        return " against ".join(dict.fromkeys(device_label(profile.device) for profile in (self.after, self.before)))

    def totals(self) -> list[tuple[str, str, str, str]]:
        """What was measured, its text before and after, and the change."""
        sides = self.before, self.after
        measures: list[tuple[str, list[Any], Callable[[Any], str]]] = [
            ("sum of dispatches", [sum(row.total_us for row in side.rows) for side in sides], format_time),
            ("true step time", [side.steps[0].true_us if side.steps else None for side in sides], format_time),
            ("wall time", [1e6 * side.wall.total for side in sides], format_time),
            ("dispatches", [side.counters.dispatches for side in sides], "{:,}".format),
            ("bytes moved", [sum(row.calls * row.bytes for row in side.rows) for side in sides], format_bytes),
        ]
        return [(name, show(old), show(new), _ratio(old, new)) for name, (old, new), show in measures if old and new]

    def table(self, limit: int | None = 20) -> str:
        """The comparison as text, with the `limit` largest changes."""
        header = ("", "before", "after", "change")
        changes = text_table(COLUMNS, (change.cells() for change in self.changes[:limit]), COLUMNS[3:])
        return f"{self.devices}\n{text_table(header, self.totals(), header[1:])}\n\n{changes}"

    def __repr__(self) -> str:
        return self.table()


def _ratio(before: float, after: float) -> str:
    return f"{after / before - 1:+.0%}" if before and after else ABSENT
