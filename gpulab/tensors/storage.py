"""The memory that a tensor and its views share."""

from __future__ import annotations

import itertools
import weakref
from typing import Any

from gpulab.errors import ReleasedError
from gpulab.runtime.device import Device, renew_captures
from gpulab.runtime.memory.pool import Buffer

serials = itertools.count()


class Storage:
    """A hold on part of a buffer. The buffer's holders are how the runtime knows which values someone still wants."""

    __slots__ = (
        "__weakref__",
        "buffer",
        "cast",
        "changes",
        "device",
        "mirror",
        "mirrors",
        "nbytes",
        "serial",
        "start",
        "strides_asked",
    )

    def __init__(self, device: Device, buffer: Buffer, start: int, nbytes: int) -> None:
        self.device, self.buffer, self.start, self.nbytes = device, buffer, start, nbytes
        self.changes = 0
        self.cast: tuple[object, weakref.ref[Storage]] | None = None  # its last copy for a matmul, and what of
        self.mirror: Any = None  # if it stands in for a view, and those that stand in for its own: see ops/mirrors.py
        self.mirrors: weakref.WeakSet[Any] | None = None
        self.strides_asked = False
        self.serial = next(serials)
        buffer.holders += 1

    def __del__(self) -> None:
        self.buffer.holders -= 1

    @property
    def version(self) -> int:
        """Rises with every write, so that backward can tell if what it saved has changed."""
        return self.changes + self.buffer.replays

    def usable_buffer(self, device: Device) -> Buffer:
        if self.buffer.error or self.device is not device:
            raise ReleasedError(f"this tensor cannot be used: {self.buffer.error or 'its device was shut down'}")
        return self.buffer

    def move(self, buffer: Buffer, start: int) -> None:
        """Points every view at other memory. The caller has copied the values."""
        old, self.changes = self.buffer, self.version - buffer.replays
        if (trace := self.device.stream.trace) is not None:
            trace.moved.setdefault(self, (old, self.start))
        self.buffer, self.start = buffer, start
        buffer.holders += 1
        old.holders -= 1
        if old.holders and old.replayed:  # otherwise captured steps notice by themselves that nothing holds it
            renew_captures()

    def free(self) -> None:
        released = Buffer(self.device.pool, 0)
        released.error = "it was released by free()"
        self.move(released, 0)
