"""The device's ceilings, measured here and now, and how near a dispatch comes to them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpulab import dtypes
from gpulab.errors import OutOfMemoryError
from gpulab.inspect.profiler.dispatches import TimedDispatch
from gpulab.inspect.profiler.memory import memory_stats
from gpulab.inspect.profiler.profile import profile
from gpulab.inspect.text import device_label, format_count, format_time
from gpulab.runtime import device as runtime
from gpulab.runtime.per_device import PerDevice
from gpulab.runtime.vulkan.adapters import DeviceInfo
from gpulab.tensors.launch import launch
from gpulab.tensors.mapping import copy, fill
from gpulab.tensors.tensor import allocate
from gpulab.tuning.measuring import device_seconds, raise_clocks

_LONG_ENOUGH = 0.004  # seconds: the cost of starting a dispatch is lost in this
_THREADS, _TURNS, _MOST_GROUPS = 128, 512, 1 << 15


class Bound(NamedTuple):
    """What limits a dispatch (arithmetic, memory or latency), the least time that allows, and that over its time."""

    by: str
    least_us: float
    reached: float | None


@dataclass(frozen=True, repr=False)
class Ceilings:
    """Rates for each second. `latency_us` is the time of a dispatch that does next to nothing."""

    device: DeviceInfo
    flops: float
    matrix_flops: float | None  # in half precision, where there are cooperative matrices (tensor cores)
    bandwidth: float  # bytes read and written, of buffers too large for the caches
    latency_us: float | None

    def flops_for(self, dispatch: TimedDispatch) -> float:
        return self.matrix_flops if self.matrix_flops and "#define MMA_M " in dispatch.source else self.flops

    def bound(self, dispatch: TimedDispatch) -> Bound:
        """The ceiling that is nearest. Work that fits in a cache can pass the one for memory."""
        times = {
            "arithmetic": 1e6 * dispatch.flops / self.flops_for(dispatch),
            "memory": 1e6 * dispatch.bytes / self.bandwidth,
            "latency": self.latency_us or 0.0,
        }
        by = max(times, key=times.__getitem__)
        return Bound(by, times[by], times[by] / dispatch.gpu_us if dispatch.gpu_us else None)

    def __repr__(self) -> str:
        parts = [f"float32 {format_count(self.flops, 'FLOP/s')}"]
        parts += [f"tensor cores {format_count(self.matrix_flops, 'FLOP/s')}"] if self.matrix_flops else []
        parts += [f"memory {format_count(self.bandwidth, 'B/s')}"]
        parts += [f"an empty dispatch {format_time(self.latency_us)}"] if self.latency_us else []
        return f"{device_label(self.device)}: {', '.join(parts)}"


def ceilings(again: bool = False) -> Ceilings:
    """The current device's peak `flops`, `matrix_flops` and `bandwidth`. They are measured once, or `again`.

    `ceilings().bound(dispatch)` says which of them limits a dispatch of a profile, and how near it comes.
    """
    device = runtime.current()
    with device.lock:
        device.stream.refuse_in_capture("measuring the ceilings")
        return _measured_ceilings.renew() if again else _measured_ceilings()


@PerDevice
def _measured_ceilings() -> Ceilings:
    runtime.synchronize()
    pool, info = runtime.current().pool, runtime.current().info
    peak, usage, pool.usage = pool.peak, pool.usage, type(pool.usage)()  # the user's record stays the user's
    try:
        return Ceilings(info, _arithmetic(info), _cooperative_matrices(info), _bandwidth(info), _latency())
    finally:
        pool.trim()
        pool.peak, pool.usage = peak, usage


def _best_seconds(work: Callable[[], object], tries: int) -> float:
    return min(device_seconds(work) for _ in range(tries))


def _peak_rate(shader: str, flops_each_turn: int, info: DeviceInfo, **arguments: Any) -> float:
    """FLOP/s of a shader whose workgroups do that many FLOPs in each turn of their loop."""

    def run() -> None:
        y = allocate((groups * _THREADS,), dtypes.float32)
        launch(shader, "ceiling", (groups,), y=y, count=y.numel(), turns=_TURNS, THREADS=_THREADS, **arguments)

    groups = info.cores
    while _best_seconds(run, 2) < _LONG_ENOUGH and groups < _MOST_GROUPS:
        groups *= 2
    raise_clocks(run)
    return groups * _TURNS * flops_each_turn / _best_seconds(run, 5)


def _arithmetic(info: DeviceInfo) -> float:
    chains, repeats = 3, 16  # twelve sums fit in a CPU's registers too
    flops = 2 * 4 * chains * repeats * _THREADS
    return _peak_rate("roofline/arithmetic", flops, info, factor=0.999, CHAINS=chains, REPEATS=repeats)


def _cooperative_matrices(info: DeviceInfo) -> float | None:
    if (shape := info.matrix_shape("float16")) is None:
        return None
    down, across = (1, 2) if info.is_software else (2, 4)
    flops = 2 * math.prod(shape) * down * across * _THREADS // info.subgroup_size
    sizes = dict(zip(("MMA_M", "MMA_N", "MMA_K"), shape, strict=True))
    sizes |= {"FRAGMENTS_M": down, "FRAGMENTS_N": across}
    return _peak_rate("roofline/cooperative_matrices", flops, info, IS_BFLOAT16=False, **sizes)


def _bandwidth(info: DeviceInfo) -> float:
    stats = memory_stats()
    nbytes = min((32 if info.is_software else 512) << 20, info.binding_bytes // 2, stats.device_free // 4)
    while nbytes > 1 << 20:
        with contextlib.suppress(OutOfMemoryError):
            return _copy_rate(nbytes)
        nbytes //= 4
    return _copy_rate(1 << 20)


def _copy_rate(nbytes: int) -> float:
    source, target = (allocate((nbytes // 1024 * 256,), dtypes.float32) for _ in range(2))
    fill(source, 1.0)
    runtime.synchronize()
    return 2 * source.nbytes / _best_seconds(lambda: copy(source, out=target, name="ceiling"), 5)


def _latency() -> float | None:
    with profile() as timed, runtime.fusion(False):
        values = [allocate((4,), dtypes.float32)]
        for _ in range(64):
            values.append(copy(values[-1], name="ceiling"))
    return min((each.gpu_us for each in timed.dispatches if each.gpu_us), default=None)
