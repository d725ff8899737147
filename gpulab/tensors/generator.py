"""The state behind random numbers: a seed and a count of draws. Shaders hash those with each element's position."""

from __future__ import annotations

import secrets
import threading
import zlib
from typing import Any

import numpy as np

from gpulab import dtypes
from gpulab.errors import type_name
from gpulab.runtime import device as runtime
from gpulab.tensors import transfer
from gpulab.tensors.devices import CURRENT, check_device


class Generator:
    """A stream of random numbers of its own, for the `generator=` of any draw. It starts from seed 0."""

    __slots__ = ("_state",)
    device = CURRENT

    def __init__(self, device: Any = None) -> None:
        check_device("Generator", device)
        self.set_state((0, 0))

    def manual_seed(self, seed: int) -> Generator:
        """Restarts the numbers. The same seed gives the same numbers on every device."""
        return self.set_state((seed, 0))

    def seed(self) -> int:
        """Restarts the numbers from a seed that the operating system picks, and returns it."""
        return self.manual_seed(secrets.randbits(32)).initial_seed()

    def initial_seed(self) -> int:
        """The seed in use."""
        return self._state[0]

    def get_state(self) -> tuple[int, int]:
        """The seed and the number of draws made, for `set_state`."""
        _not_replayed()
        return self._state

    def set_state(self, state: tuple[int, int]) -> Generator:
        """Goes on from what `get_state` returned."""
        _not_replayed()
        seed, count = state
        self._state = int(seed), int(count)
        return self

    def next_key(self) -> np.ndarray:
        """Counts a draw, and gives its two words."""
        seed, count = self._state
        self._state = seed, count + 1
        words = zlib.crc32(f"{seed} {count >> 32}".encode()), count & 0xFFFFFFFF
        return np.array(words, np.uint32).view(dtypes.int32.numpy)

    def on_host(self) -> np.random.Generator:
        """One draw, as a NumPy generator for work that the host does."""
        return np.random.default_rng(self.next_key().view(np.uint32))


def _not_replayed() -> None:
    if (device := runtime.current_if_open()) is not None:
        device.stream.cannot_replay("it seeds, saves or restores the random state")


def generator_for(op: str, generator: Generator | None) -> Generator:
    """The one that a `generator=` argument means."""
    if generator is not None and not isinstance(generator, Generator):
        raise TypeError(f"{op}: the generator must be a gl.Generator, got {type_name(generator)}")
    return generator or default_generator


class _Draws(threading.local):
    """How every draw reaches the device. Work that is computed again swaps `feed` for one that repeats its draws."""

    feed = staticmethod(transfer.feed)


draws = _Draws()
default_generator = Generator()
default_generator.seed()
