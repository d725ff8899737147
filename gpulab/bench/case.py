"""A row of the op table, which drives both the tests and the timing of every op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import gpulab as gl


@dataclass(frozen=True)
class Input:
    """How to draw one argument. Floating-point ones get gradients unless they are `fixed`."""

    shape: tuple[int, ...]
    draw: Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]
    fixed: bool = False


def normal(*shape: int, scale: float = 1.0, fixed: bool = False) -> Input:
    return Input(shape, lambda rng, size: scale * rng.standard_normal(size, np.float32), fixed)


def uniform(*shape: int, low: float = 0.5, high: float = 2.0, fixed: bool = False) -> Input:
    return Input(shape, lambda rng, size: low + (high - low) * rng.random(size, np.float32), fixed)


def integers(*shape: int, below: int, low: int = 0) -> Input:
    return Input(shape, lambda rng, size: rng.integers(low, below, size))


def booleans(*shape: int, share: float = 0.5) -> Input:
    return Input(shape, lambda rng, size: rng.random(size, np.float32) < share)


class Library:
    """gpulab or PyTorch under one set of names: `lib.cat`, `lib.F.gelu`, `lib.nn`."""

    def __init__(self, module: Any) -> None:
        self.module, self.F = module, module.nn.functional

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)


GPULAB = Library(gl)


@dataclass(frozen=True)
class Case:
    """`run(lib, *tensors)` gives a tensor or several. The name is the op's, with a variant after a slash.

    PyTorch runs `peer` if it has no such op. `small` sizes are no multiple of any tile. `large` ones are for timing,
    and a case without them is only tested. `half` also tests it in float16 and bfloat16.
    """

    name: str
    run: Callable[..., Any]
    small: Sequence[Input]
    large: Sequence[Input] | None = None
    peer: Callable[..., Any] | None = None
    half: bool = False

    @property
    def op(self) -> str:
        return self.name.partition("/")[0]


def draw(inputs: Sequence[Input], seed: int = 0) -> list[np.ndarray]:
    rng = np.random.default_rng(seed)
    return [np.asarray(each.draw(rng, each.shape)) for each in inputs]


def outputs_of(result: Any) -> list[Any]:
    """The tensors in a result, however they are nested."""
    return [x for part in result for x in outputs_of(part)] if isinstance(result, (tuple, list)) else [result]
