"""How Python state outside tensors stays right under capture."""

from __future__ import annotations

from collections.abc import Callable

from gpulab.runtime import device as runtime
from gpulab.runtime.stream import Trace


def current_trace() -> Trace | None:
    """The trace that this thread is recording."""
    device = runtime.current_if_open()
    if device is None or device.stream.trace is None:
        return None
    with device.lock:  # another thread's capture holds the lock to its end
        return device.stream.trace


def guard(key: object, read: Callable[[], object]) -> None:
    """Under capture: replay this recording only while `read()` equals what it is now. A key's first guard counts."""
    if (trace := current_trace()) is not None and key not in trace.guards:
        trace.guards[key] = read, read()


def on_every_call(action: Callable[[], None]) -> None:
    """Does something in Python now and, under capture, again at this point of every replay."""
    action()
    if (trace := current_trace()) is not None:
        trace.actions.append((action, None))
