"""The global random numbers of Python, NumPy and PyTorch, which users' models and data loaders draw from."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np


def get_host_states() -> dict[str, Any]:
    states: dict[str, Any] = {"random": random.getstate(), "numpy": np.random.get_state(legacy=False)}
    inner = states["numpy"]["state"]
    inner.update({name: x.tolist() for name, x in inner.items() if isinstance(x, np.ndarray)})  # no tensor is uint32
    return states | ({"torch": sys.modules["torch"].get_rng_state().numpy()} if "torch" in sys.modules else {})


def set_host_states(states: dict[str, Any] | None) -> None:
    if states:
        random.setstate(states["random"])
        np.random.set_state(states["numpy"])
        if "torch" in states and (torch := sys.modules.get("torch")):
            torch.set_rng_state(torch.tensor(states["torch"]))


@contextmanager
def fork_host_states() -> Iterator[None]:
    """What is drawn inside will be drawn again afterwards."""
    states = get_host_states()
    try:
        yield
    finally:
        set_host_states(states)
