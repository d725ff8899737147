"""Where the host's time went."""

from __future__ import annotations

from dataclasses import dataclass

from gpulab.inspect.text import format_time
from gpulab.runtime.counters import Counters


@dataclass(frozen=True)
class WallTime:
    """Seconds. The parts in `host` add up to `total`; `compute` is the GPU's time, which runs beside them."""

    total: float
    python: float
    compile: float
    allocation: float
    upload: float
    download: float
    waiting: float
    compute: float

    @classmethod
    def of(cls, seconds: float, counters: Counters) -> WallTime:
        parts = counters.compile, counters.allocation, counters.upload, counters.download, counters.waiting
        return cls(seconds, max(0.0, seconds - sum(parts)), *parts, counters.compute)

    @property
    def host(self) -> dict[str, float]:
        return {
            "Python": self.python,
            "compiling": self.compile,
            "allocating": self.allocation,
            "upload": self.upload,
            "download": self.download,
            "waiting": self.waiting,
        }

    @property
    def gpu_busy(self) -> float:
        """The share of the time in which the GPU had work."""
        return min(1.0, self.compute / self.total) if self.total else 0.0

    @property
    def finding(self) -> str:
        """What limits the run, in a sentence."""
        if not self.total:
            return ""
        if self.gpu_busy > 0.7:
            return "The GPU sets the pace."
        advice = {
            "Python": "Python sets the pace: gl.capture takes it out of a step that repeats.",
            "compiling": "Most of this was compiling, which happens once: run it again.",
            "allocating": "Most of this was allocating, which the pool makes rare: run it again.",
            "upload": "Uploads set the pace: keep the data on the device.",
            "download": "Downloads set the pace: reduce on the device and read less.",
            "waiting": "The host mostly waits for results.",
        }
        return advice[max(self.host, key=self.host.__getitem__)]

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {format_time(1e6 * seconds)}" for name, seconds in self.host.items() if seconds)
        compute = f"; GPU compute {format_time(1e6 * self.compute)} ({self.gpu_busy:.0%})" if self.compute else ""
        return f"host: {parts or 'nothing yet'}{compute}"
