"""State that each device has one of, such as its fault word or its loss scale."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from gpulab.runtime import device as runtime

T = TypeVar("T")


class PerDevice(Generic[T]):
    """A decorator like `functools.cache`, whose results belong to the current device and go when it closes.

    The function runs outside any capture, so a recording never makes the state anew.
    """

    def __init__(self, make: Callable[..., T]) -> None:
        self._make = make
        functools.update_wrapper(self, make)

    def __call__(self, *key: Hashable) -> T:
        device = runtime.current()
        if (self, key) not in device.state:
            with device.stream.tracing(None):
                device.state[self, key] = self._make(*key)
        return device.state[self, key]

    def if_made(self, *key: Hashable) -> T | None:
        return runtime.current().state.get((self, key))

    def renew(self, *key: Hashable) -> T:
        runtime.current().state.pop((self, key), None)
        return self(*key)
