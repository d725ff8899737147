"""Values that are the same at every step, such as masks and position tables, computed once on the device."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gpulab.capturing.hooks import current_trace, guard
from gpulab.graph import mode
from gpulab.importing.program import Step
from gpulab.runtime import device as runtime
from gpulab.tensors.tensor import Tensor

FROM_SIZES, FROM_BUFFERS = 1, 2


class Memo:
    """The results of steps. It holds for as long as nobody changes them or the buffers that they came from."""

    def __init__(self, buffers: list[Tensor], is_on_trial: bool = False) -> None:
        self.results: dict[Step, Any] = {}
        self.buffers, self.is_on_trial, self.was_reused = buffers, is_on_trial, False
        self._versions = {x.storage: x.storage.version for x in buffers}

    def keep(self, step: Step, result: Any, tensors: list[Tensor]) -> None:
        self.results[step] = result
        self._versions |= {x.storage: x.storage.version for x in tensors}

    def holds(self, x: Tensor) -> bool:
        return x.storage in self._versions and all(x.storage is not buffer.storage for buffer in self.buffers)

    def is_fresh(self) -> bool:
        return all(storage.version == version for storage, version in self._versions.items())

    def guard(self) -> None:
        guard(self, lambda: [storage.version for storage in self._versions])


class Constants:
    """The memos of one plan at one size."""

    def __init__(self) -> None:
        self._memos: dict[int, Memo] = {}

    def memos(self, buffers: list[Tensor]) -> dict[int, Memo]:
        """Those to use now. Buffers that change at every step, or earlier in this capture, are no constants."""
        for level, sources in ((FROM_SIZES, []), (FROM_BUFFERS, buffers)):
            memo = self._memos.get(level)
            if memo is None or any(a.storage is not b.storage for a, b in zip(memo.buffers, sources, strict=True)):
                self._memos[level] = Memo(sources)
            elif not memo.is_fresh():
                self._memos[level] = Memo(sources, is_on_trial=not memo.was_reused)
            else:
                memo.is_on_trial, memo.was_reused = False, True
        usable = {level: memo for level, memo in self._memos.items() if not memo.is_on_trial}
        if FROM_SIZES not in usable:
            return {}
        if buffers and (trace := current_trace()) is not None:
            written = {used[view.buffer] for call, used, _ in trace.dispatches for view in call.written()}
            if any(x.storage.buffer in written for x in buffers):
                usable.pop(FROM_BUFFERS, None)
        return usable


@contextmanager
def outside_the_step() -> Iterator[None]:
    """Work inside it is no part of a capture, and has its own types whatever autocast says.

    The NaN hunt does not watch it either: tables are often made by way of an infinity, as T5's is by log(0).
    """
    stream = runtime.current().stream
    with stream.tracing(None):
        before, (mode.autocast, stream.listeners) = (mode.autocast, stream.listeners), (None, ())
        try:
            yield
        finally:
            mode.autocast, stream.listeners = before
