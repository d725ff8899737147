"""How gpulab's own Python state stays right under capture. Users' code needs none of this: it is watched."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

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


def depend_on(owner: Any, *names: str) -> None:
    """Under capture: treat these attributes, or entries of a dict, as if the user's code had read them."""
    if (trace := current_trace()) is not None and trace.observer is not None:
        trace.observer.note(owner, *names)


def on_every_call(action: Callable[[], None], changes: Iterable[tuple[dict[str, Any], str]] = ()) -> None:
    """Does something in Python now and, under capture, again at this point of every replay.

    `changes` names the entries of dicts that it may assign. A step that also reads one of them cannot be replayed.
    """
    if (trace := current_trace()) is None:
        return action()
    trace.observer.unwatched(action)
    trace.volatile.update((id(owner), key) for owner, key in changes)
    trace.actions.append((action, None))
