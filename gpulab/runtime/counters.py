"""Running totals of where the time went."""

from __future__ import annotations

from dataclasses import astuple, dataclass


@dataclass(slots=True)
class Counters:
    """Totals since the device was opened; `later - earlier` is an interval. Times are in seconds.

    `compute` is GPU time, from timestamps. The other times are the host's, and do not overlap one another.
    """

    upload: float = 0.0
    compute: float = 0.0
    download: float = 0.0
    compile: float = 0.0
    allocation: float = 0.0
    waiting: float = 0.0
    uploaded_bytes: int = 0
    downloaded_bytes: int = 0
    refused_bytes: int = 0
    dispatches: int = 0
    submissions: int = 0
    pipelines: int = 0

    def __sub__(self, earlier: Counters) -> Counters:
        return Counters(*(now - then for now, then in zip(astuple(self), astuple(earlier), strict=True)))
