"""A pool's use of memory over time, in bounded space."""

from __future__ import annotations

from time import perf_counter
from typing import NamedTuple

_RESOLUTION = 0.02  # seconds
_LONGEST = 600


class Usage(NamedTuple):
    """The bytes in use and reserved at the end of a span that began at `time`, and the most in use during it."""

    time: float
    live: int
    peak: int
    reserved: int


class UsageLog:
    """Spans are merged as they age, so recent ones are short and no peak is ever lost."""

    def __init__(self) -> None:
        self._closed: list[Usage] = []
        self._began = perf_counter()
        self._live = self._peak = self._reserved = 0

    def note(self, live: int, reserved: int) -> None:
        """Called on every allocation, so it is quick."""
        if (now := perf_counter()) - self._began > _RESOLUTION:
            self.begin_span(now)
        self._live, self._reserved = live, reserved
        if live > self._peak:
            self._peak = live

    def begin_span(self, now: float) -> None:
        self._closed = spans = self.spans()
        self._began, self._peak = now, 0
        if len(spans) >= _LONGEST:
            old = spans[: _LONGEST // 2]
            pairs = zip(old[::2], old[1::2], strict=True)
            spans[: len(old)] = [Usage(a.time, b.live, max(a.peak, b.peak), b.reserved) for a, b in pairs]

    def spans(self) -> list[Usage]:
        return [*self._closed, Usage(self._began, self._live, max(self._peak, self._live), self._reserved)]
