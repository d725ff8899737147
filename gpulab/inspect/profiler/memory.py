"""How much device memory is in use, by what, and how that has changed."""

from __future__ import annotations

import gc
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from gpulab.errors import type_name
from gpulab.inspect.profiler.holders import find_holders
from gpulab.inspect.text import ABSENT, code_at, place_label, shorten, text_table
from gpulab.runtime import device as runtime
from gpulab.runtime.memory.pool import Buffer, align, format_bytes
from gpulab.runtime.memory.usage import Usage
from gpulab.runtime.origin import Origin
from gpulab.runtime.vulkan import adapters
from gpulab.runtime.vulkan.adapters import DeviceInfo

COLUMNS = ("size", "buffers", "largest", "held by", "layer", "phase", "made at", "code")


@dataclass(frozen=True, repr=False)
class MemoryStats:
    """Bytes of device memory; `later - baseline` is the change in each.

    `live` is in use, `pooled` is kept for reuse, and `peak` is the most that `live` has been. `device_used` is the
    driver's count for this process, and `device_free` what its budget still allows, which other programs lower.
    """

    live: int
    pooled: int
    peak: int
    device_used: int
    device_total: int
    device_free: int
    time: float = field(default=0.0, compare=False)  # time.perf_counter()

    def as_dict(self) -> dict[str, int]:
        return {name: value for name, value in vars(self).items() if name != "time"}

    def __sub__(self, baseline: MemoryStats) -> MemoryStats:
        if not isinstance(baseline, MemoryStats):
            return NotImplemented
        return MemoryStats(**{name: value - getattr(baseline, name) for name, value in vars(self).items()})

    def __repr__(self) -> str:
        return f"MemoryStats({', '.join(f'{name}={format_bytes(n)}' for name, n in self.as_dict().items())})"


def memory_stats() -> MemoryStats:
    """Bytes `live`, `pooled` and at the `peak`, and `device_used`, `device_total` and `device_free`.

    `later - baseline` is the use since the baseline. Pending work is started first, so that its tensors count.
    """
    device = runtime.current()
    pool, total = device.pool, device.info.memory_bytes
    with device.lock:
        device.stream.flush()
        pool.collect()
        now = time.perf_counter()
        pool.usage.begin_span(now)  # so that the peak since this moment can be told from the peak before it
        pool.usage.note(pool.live, pool.reserved)
        used, budget = adapters.memory_budget(device.info) or (pool.reserved, total)
        free = max(0, min(budget - used, total - pool.reserved))
        return MemoryStats(pool.live, pool.reserved - pool.live, pool.peak, used, total, free, now)


def reset_peak_memory_stats() -> None:
    """Starts `peak` again from what is live now."""
    device = runtime.current()
    with device.lock:
        device.pool.peak = memory_stats().live


class Allocations(NamedTuple):
    """The live buffers that were first written at one place, if any, and their `holders`, the greatest first."""

    origin: Origin | None
    bytes: int
    buffers: int
    largest: int
    holders: tuple[str, ...]

    def cells(self) -> list[str]:
        sizes = [
            format_bytes(self.bytes),
            f"{self.buffers:,}",
            format_bytes(self.largest),
            shorten(", ".join(self.holders), 60),
        ]
        if self.origin is None:
            return [*sizes, "", "", ABSENT, "a captured step's scratch memory or result, or an empty tensor"]
        file, line, layer, phase = self.origin
        return [*sizes, layer, phase, place_label(file, line), shorten(code_at(file, line), 70)]


@dataclass(frozen=True, repr=False)
class MemoryReport:
    """The state of the device's memory. `places` has the largest first, and `history` the oldest."""

    device: DeviceInfo
    stats: MemoryStats
    baseline: MemoryStats | None
    places: list[Allocations]
    history: list[Usage]
    staging: int  # bytes of host memory, for uploads and downloads

    @property
    def peak_since_baseline(self) -> int | None:
        """The most that was live since the baseline, beyond what was live then."""
        if self.baseline is None:
            return None
        ends = [span.time for span in self.history[1:]] + [float("inf")]
        since = (span.peak for span, end in zip(self.history, ends, strict=True) if end > self.baseline.time)
        return max(since) - self.baseline.live

    def headline(self) -> dict[str, str]:
        stats = self.stats
        values = {name: format_bytes(getattr(stats, name)) for name in ("live", "pooled", "peak")}
        if self.baseline is not None:
            values["since the baseline"] = _signed((stats - self.baseline).live)
            values["peak since then"] = _signed(self.peak_since_baseline or 0)
        values["free on the device"] = f"{format_bytes(stats.device_free)} of {format_bytes(stats.device_total)}"
        return values | {"host staging": format_bytes(self.staging)}

    def table(self, limit: int | None = 15) -> str:
        """The report as text, with the `limit` places that hold the most."""
        numbers = ", ".join(f"{name} {value}" for name, value in self.headline().items())
        places = text_table(COLUMNS, (place.cells() for place in self.places[:limit]), COLUMNS[:3])
        return f"{self.device.name}: {numbers}\n\n{places}"

    def __repr__(self) -> str:
        return self.table()


def memory_report(baseline: MemoryStats | None = None, variables: Mapping[str, object] | None = None) -> MemoryReport:
    """`memory_stats()` with its history, and the live buffers by the line and layer that made them.

    With `variables`, such as `globals()`, it also says which of them hold each buffer, however indirectly.
    """
    if not isinstance(baseline, MemoryStats | None):
        raise TypeError(f"memory_report: the baseline must come from memory_stats(), not be {type_name(baseline)}")
    device = runtime.current()
    with device.lock:
        if variables is not None:
            gc.collect()  # so that whatever is live has a holder
        stats = memory_stats()
        holders = {} if variables is None else find_holders(variables)
        places = sorted(_places(list(device.pool.buffers), holders), key=lambda place: -place.bytes)
        history = device.pool.usage.spans()
    return MemoryReport(device.info, stats, baseline, places, history, device.staging.reserved)


def _places(buffers: list[Buffer], holders: Mapping[Buffer, list[str]]) -> Iterator[Allocations]:
    groups: dict[object, list[Buffer]] = defaultdict(list)
    for buffer in buffers:  # those without an origin have nothing in common but their holders
        groups[buffer.origin or tuple(holders.get(buffer, ()))].append(buffer)
    for group in groups.values():
        sizes, held = [align(buffer.nbytes) for buffer in group], Counter[str]()
        for buffer, size in zip(group, sizes, strict=True):
            held.update(dict.fromkeys(holders.get(buffer, ()), size))
        yield Allocations(group[0].origin, sum(sizes), len(sizes), max(sizes), tuple(dict(held.most_common())))


def _signed(nbytes: int) -> str:
    return "+" * (nbytes >= 0) + format_bytes(nbytes)
