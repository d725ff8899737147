"""Buffers, and the pools of slabs that their memory is cut from."""

from __future__ import annotations

import itertools
import logging
import time
import weakref
from collections import deque
from collections.abc import Callable

import numpy as np

from gpulab.arithmetic import round_up
from gpulab.errors import OutOfMemoryError
from gpulab.runtime import _native
from gpulab.runtime.counters import Counters
from gpulab.runtime.memory.ranges import FreeRanges
from gpulab.runtime.memory.usage import UsageLog
from gpulab.runtime.origin import Origin
from gpulab.runtime.vulkan import adapters

log = logging.getLogger("gpulab")

ALIGNMENT = 256  # the largest minStorageBufferOffsetAlignment that Vulkan allows
_SLAB_BYTES = 32 << 20

Address = tuple[_native.Slab, int]


def align(nbytes: int) -> int:
    return round_up(nbytes, ALIGNMENT)


def format_bytes(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(nbytes) < 1024 or unit == "GiB":
            break
        nbytes /= 1024
    return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"


class Buffer:
    """Bytes that dispatches read and write.

    A buffer gets memory only when a flushed dispatch needs it. If no tensor holds it by then, it is a temporary:
    fusion may remove it, and otherwise it lives in its plan's scratch memory.
    """

    __slots__ = (
        "__weakref__",
        "address",
        "error",
        "holders",
        "layout",
        "nbytes",
        "origin",
        "pool",
        "region",
        "replayed",
        "replays",
        "writes",
    )

    def __init__(self, pool: Pool, nbytes: int) -> None:
        self.pool = pool
        self.nbytes = nbytes
        self.address: Address | None = None
        self.region = 0
        self.holders = 0
        self.replayed = False  # whether a captured step uses it
        self.replays = 0  # of captured steps that write it
        self.writes = 0  # submissions that write it, through whichever tensor, captured or not
        self.error: str | None = None  # why it has no value
        self.origin: Origin | None = None
        self.layout: tuple[tuple[int, ...], tuple[int, ...]] | None = None  # the shape and strides it was made for

    def __del__(self) -> None:
        # This can run on any thread, in the middle of the pool's own code, so the pool does the work later.
        if self.address is not None:
            self.pool.returned.append((self.region, self.address[1], align(self.nbytes)))

    def allocate(self) -> Address:
        if self.address is None:
            self.pool.allocate(self)
        assert self.address is not None
        return self.address

    def host_bytes(self) -> np.ndarray:
        """The memory of a host buffer."""
        start = self.allocate()[1]
        return self.pool.mapped[self.region][start : start + self.nbytes]


class Pool:
    """Cuts buffers from large slabs, because an allocation from the driver is slow.

    Device memory can be reused at once, since submissions run in order. A submission keeps its host buffers alive.
    """

    def __init__(self, device: _native.Device, info: adapters.DeviceInfo, counters: Counters, host: bool) -> None:
        self.device: _native.Device | None = device
        self.info, self.counters, self.host = info, counters, host
        self.returned: deque[tuple[int, int, int]] = deque()
        self.mapped: dict[int, np.ndarray] = {}
        self.buffers: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self.live = self.peak = self.reserved = 0
        self.usage = UsageLog()
        self.before_release: Callable[[], None] = lambda: None
        self._free = FreeRanges()
        self._slabs: dict[int, tuple[_native.Slab, int]] = {}
        self._regions = itertools.count()
        self._memory_types = adapters.cached_host_memory_types(info) if host else 0

    def allocate(self, buffer: Buffer) -> None:
        size = align(buffer.nbytes)
        if len(self.returned) == 1 and self.returned[0][2] == size:  # a loop's last result, as a rule
            buffer.region, start, _ = self.returned.popleft()
            self.live -= size
        else:
            self.collect()
            buffer.region, start = self._free.take(size) or self._grow(size)
        buffer.address = self._slabs[buffer.region][0], start
        self.buffers.add(buffer)
        self.live += size
        if self.live > self.peak:
            self.peak = self.live
        self.usage.note(self.live, self.reserved)

    def collect(self) -> None:
        """Takes back the memory of the buffers that have died."""
        while self.returned:
            region, start, size = self.returned.popleft()
            self._free.give(region, start, size)
            self.live -= size

    def trim(self) -> None:
        """Gives the unused slabs back to the driver."""
        self.collect()
        unused = [region for region, (_, size) in self._slabs.items() if self._free.take_region(region, size)]
        if unused:
            self.before_release()
        for region in unused:
            self.reserved -= self._slabs.pop(region)[1]
            self.mapped.pop(region, None)
        self.usage.note(self.live, self.reserved)

    def close(self, reason: str) -> None:
        for buffer in list(self.buffers):
            buffer.address, buffer.error = None, reason
        self._slabs.clear()
        self.mapped.clear()
        self.device = None

    def _grow(self, size: int) -> tuple[int, int]:
        assert self.device is not None
        self.trim()  # they are all too small, and would pile up as shapes change
        started = time.perf_counter()
        slab_bytes = max(min(_SLAB_BYTES, self.info.allocation_bytes), size)
        if not self.host and self.reserved + slab_bytes > self.info.memory_bytes:
            slab_bytes = size
        try:
            if size > self.info.allocation_bytes or (not self.host and self.reserved + size > self.info.memory_bytes):
                raise MemoryError
            slab = self.device.slab(slab_bytes, self.host, self._memory_types)
        except MemoryError:
            self.counters.refused_bytes += size
            raise OutOfMemoryError(
                f"{self.info.name} has no room for {format_bytes(size)}: {format_bytes(self.live)} of its "
                f"{format_bytes(self.info.memory_bytes)} are in use here, and one allocation holds at most "
                f"{format_bytes(self.info.allocation_bytes)}"
            ) from None
        region = next(self._regions)
        self._slabs[region] = slab, slab_bytes
        if self.host:
            self.mapped[region] = slab.host()
        if slab_bytes > size:
            self._free.give(region, size, slab_bytes - size)
        self.reserved += slab_bytes
        self.counters.allocation += time.perf_counter() - started
        log.debug("allocate %s of %s memory", format_bytes(slab_bytes), "host" if self.host else "device")
        return region, 0
