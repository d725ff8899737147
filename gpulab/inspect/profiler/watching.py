"""`gl.watch`: live timings of any block of code."""

from __future__ import annotations

import contextvars
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gpulab.inspect.profiler.sampling import Sampler, Snapshot
from gpulab.runtime import device as runtime

INTERVAL = 0.25  # seconds between updates, at least
_UPDATE_SHARE = 0.015  # of the wall time, at most, goes to them


class Pace:
    """Spaces out the updates of a live view, so that dear ones come less often."""

    def __init__(self) -> None:
        self._next = 0.0

    @property
    def seconds_left(self) -> float:
        return max(0.0, self._next - time.perf_counter())

    @contextmanager
    def update(self) -> Iterator[None]:
        # This thread's own time: waiting for the interpreter costs the run nothing.
        started, used = time.perf_counter(), time.thread_time()
        yield
        self._next = started + max(INTERVAL, (time.thread_time() - used) / _UPDATE_SHARE)


class Watch:
    """`latest` is the newest Snapshot: a few times a second during the block, and the final one after it."""

    def __init__(self, latest: Snapshot) -> None:
        self.latest = latest

    def __repr__(self) -> str:
        return repr(self.latest)


@contextmanager
def watch(on_update: Callable[[Snapshot], object] | None = None) -> Iterator[Watch]:
    """Samples the dispatches of a long run, which it hardly slows: `with gl.watch(print) as w: ...`, then `w.latest`.

    `on_update` gets each new snapshot on a background thread, and should not use the device.
    """
    runtime.current().stream.refuse_in_capture("watch")
    runtime.synchronize()
    sampler, ended = Sampler(), threading.Event()
    result = Watch(sampler.snapshot())

    def keep_updating() -> None:
        pace = Pace()
        while not ended.wait(pace.seconds_left or INTERVAL):
            with pace.update():
                result.latest = sampler.snapshot()
                if on_update is not None:
                    on_update(result.latest)

    # In the caller's context, which is how Jupyter knows the cell that a thread's output belongs to.
    thread = threading.Thread(target=contextvars.copy_context().run, args=[keep_updating], name="watch", daemon=True)
    thread.start()
    try:
        yield result
    finally:
        ended.set()
        try:
            thread.join()
        finally:
            result.latest = sampler.stop()
