"""Stopping a loop promptly, and only between two steps."""

from __future__ import annotations

import signal
import threading
import time
from types import FrameType
from typing import Any

from gpulab.runtime import device as runtime

_SLOW_SECONDS = 0.05


class HeldSignals:
    """Inside it, Ctrl-C and SIGTERM only set `received`; `deliver` passes them on. A second Ctrl-C is not held.

    While `at_border` is set, Ctrl-C raises at once, so that waiting for data can be interrupted.
    """

    def __init__(self) -> None:
        self.received: int | None = None
        self.at_border = False
        self._before: dict[int, Any] = {}

    def __enter__(self) -> HeldSignals:
        if threading.current_thread() is threading.main_thread():  # no other thread gets signals
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._before[number] = signal.signal(number, self._hold)
        return self

    def _hold(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and (self.at_border or self.received):
            self.received = None
            raise KeyboardInterrupt
        self.received = number

    def deliver(self) -> None:
        self.__exit__()
        number, self.received = self.received, None
        if number:
            signal.raise_signal(number)

    def __exit__(self, *exception: object) -> None:
        while self._before:
            signal.signal(*self._before.popitem())


class Pace:
    """Keeps the host from queueing several slow steps, all of which an interrupt would have to wait for."""

    def __init__(self) -> None:
        self.slow = False

    def before_step(self, unread_steps: int) -> None:
        """Takes the number of steps since the device was last waited for. The first of them is timed."""
        if unread_steps == 1 or (self.slow and unread_steps):
            started = time.perf_counter()
            runtime.synchronize()
            self.slow = time.perf_counter() - started > _SLOW_SECONDS
