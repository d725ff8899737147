"""What a subgroup's requests cost: transactions for a buffer, and passes through the banks for shared memory."""

from __future__ import annotations

import numbers
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpulab.kernels.arguments import describe

_MOST = 1024


@dataclass(frozen=True)
class MemoryModel:
    """The GPU that a trace is judged for. A subgroup is so many threads in a row, by `gl_LocalInvocationIndex`."""

    subgroup_size: int = 32
    transaction_bytes: int = 32
    banks: int = 32
    bank_bytes: int = 4

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            least = 4 if name.endswith("bytes") else 1
            if not (isinstance(value, numbers.Integral) and least <= int(value) <= _MOST):
                raise ValueError(f"trace: {name} is a whole number from {least} to {_MOST}, not {describe(value)}")

    def __str__(self) -> str:
        return (
            f"subgroups of {self.subgroup_size} threads, transactions of {self.transaction_bytes} bytes, "
            f"and {self.banks} banks of {self.bank_bytes} bytes"
        )

    def phase_lanes(self, width: int) -> int:
        """How many threads the banks serve at once, if each moves `width` bytes."""
        return max(1, self.banks * self.bank_bytes // max(1 << (width - 1).bit_length(), self.bank_bytes))


class Costs(NamedTuple):
    """An entry for each request."""

    needed: np.ndarray
    ideal: np.ndarray
    ways: np.ndarray  # the most passes of one phase; 1 for a buffer


def buffer_costs(model: MemoryModel, request: np.ndarray, byte: np.ndarray, width: int) -> Costs:
    """A request needs each aligned segment that it touches, once. At best its distinct bytes fill those."""
    needed = np.bincount(_units(request, byte, width, model.transaction_bytes, distinct=True)[0])
    distinct = np.bincount(np.unique(request << 32 | byte) >> 32)
    return Costs(needed, (distinct * width - 1) // model.transaction_bytes + 1, np.ones_like(needed))


def bank_costs(
    model: MemoryModel, request: np.ndarray, lane: np.ndarray, byte: np.ndarray, width: int, is_atomic: bool
) -> Costs:
    """A request goes in phases, each of as many threads as fill the banks once. A bank serves one word a pass.

    Threads that want the same word share it, unless they are atomics, which take turns.
    """
    phases, phase = np.unique(request << 32 | lane // model.phase_lanes(width), return_inverse=True)
    owner, word = _units(phase, byte, width, model.bank_bytes, distinct=not is_atomic)
    banks, words = np.unique(owner << 32 | word % model.banks, return_counts=True)
    passes = np.maximum.reduceat(words, _starts(banks >> 32))
    starts = _starts(phases >> 32)
    return Costs(np.add.reduceat(passes, starts), np.bincount(phases >> 32), np.maximum.reduceat(passes, starts))


def _units(owner: np.ndarray, byte: np.ndarray, width: int, unit: int, distinct: bool) -> tuple[np.ndarray, np.ndarray]:
    """The aligned units that the accesses touch, each beside its access's owner."""
    first, last = byte // unit, (byte + width - 1) // unit
    reached = range(int((last - first).max()) + 1)
    keys = np.concatenate([(owner << 32 | first + n)[first + n <= last] for n in reached])
    keys = np.unique(keys) if distinct else keys
    return keys >> 32, keys & 0xFFFFFFFF


def _starts(ascending: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.diff(ascending, prepend=-1))
