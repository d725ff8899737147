"""Random numbers, made on the device from a seed and a count of draws."""

from __future__ import annotations

import secrets
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from gpulab import dtypes
from gpulab.dtypes import DType
from gpulab.ops.creation import as_shape, tensor
from gpulab.runtime import device as runtime
from gpulab.tensors import transfer
from gpulab.tensors.devices import check_device
from gpulab.tensors.mapping import apply, positions
from gpulab.tensors.tensor import Shape, Tensor, strided

_FRACTION_BITS = {dtypes.float32: 24, dtypes.float16: 11, dtypes.bfloat16: 8}

_state = [secrets.randbits(32), 0]  # the seed, and how many draws have been made


def manual_seed(seed: int) -> None:
    """Restarts the random numbers. The same seed gives the same numbers on every device."""
    set_rng_state((seed, 0))


def initial_seed() -> int:
    """The seed in use."""
    return _state[0]


def get_rng_state() -> tuple[int, int]:
    """The seed and the number of draws made, for `set_rng_state`."""
    _not_replayed()
    return _state[0], _state[1]


def set_rng_state(state: tuple[int, int]) -> None:
    """Goes on from what `get_rng_state` returned."""
    _not_replayed()
    seed, draws = state
    _state[:] = int(seed), int(draws)


def _not_replayed() -> None:
    if (device := runtime.current_if_open()) is not None:
        device.stream.cannot_replay("it seeds, saves or restores the random state")


@contextmanager
def fork_rng() -> Iterator[None]:
    """Puts the random state back afterwards."""
    state = get_rng_state()
    try:
        yield
    finally:
        set_rng_state(state)


def _next_draw() -> np.ndarray:
    seed, draws = _state
    _state[1] += 1
    return np.array([zlib.crc32(f"{seed} {draws >> 32}".encode()), draws & 0xFFFFFFFF], np.uint32).view(np.int32)


def draw_key() -> tuple[Tensor, Tensor]:
    """The `seed` and `draw` that the functions in random.glsl take. A captured step gets new ones on every replay."""
    key = transfer.feed(_next_draw, (2,), dtypes.int32)
    return strided(key, (), ()), strided(key, (), (), 1)


def _random(op: str, function: str, shape: Shape, dtype: DType, *settings: int) -> Tensor:
    kind = "int" if function in ("below", "random_word") else "float"
    if kind == "float" and not dtype.is_floating_point:
        raise TypeError(f"{op}: needs a floating-point type, got {dtype}")
    kinds = ("int",) * (3 + len(settings)) + (kind,)
    return apply(function, positions(shape), *draw_key(), *settings, dtype=dtype, kinds=kinds, name=op)


def rand(*size: Any, dtype: DType | None = None, requires_grad: bool = False, device: Any = None) -> Tensor:
    """Uniform numbers in [0, 1)."""
    check_device("rand", device)
    dtype = dtype or dtypes.float32
    out = _random("rand", "uniform", as_shape("rand", size), dtype, _FRACTION_BITS.get(dtype, 0))
    return out.requires_grad_(requires_grad)


def randn(*size: Any, dtype: DType | None = None, requires_grad: bool = False, device: Any = None) -> Tensor:
    """Standard normal numbers."""
    check_device("randn", device)
    return _random("randn", "normal", as_shape("randn", size), dtype or dtypes.float32).requires_grad_(requires_grad)


def randint(low: int, high: Any = None, size: Any = None, dtype: DType | None = None, *, device: Any = None) -> Tensor:
    """Whole numbers from `low` (default 0) up to but not including `high`: `randint([low,] high, size)`."""
    check_device("randint", device)
    if size is None or high is None:
        low, high, size = 0, low, high if size is None else size
    shape, dtype, span = as_shape("randint", (size,)), dtype or dtypes.int64, high - low
    if not 0 < span < 2**63:
        raise ValueError(f"randint: needs low < high, under 2**63 apart, got {low} and {high}")
    for value in (low, high - 1):
        dtypes.check_fits("randint", value, dtype)
    if span < 2**31:
        offsets = _random("randint", "below", shape, dtypes.int32, span)
    else:
        upper, lower = (_random("randint", "random_word", shape, dtypes.int64, word) for word in (0, 1))
        offsets = ((upper & 2**31 - 1) * 2**32 + (lower & 2**32 - 1)) % span
    return apply("add", offsets, low, dtype=dtype, kinds=("int64",) * 3, name="randint")


def randperm(n: int) -> Tensor:
    """The numbers below n, shuffled. The order is drawn on the host."""
    (count,) = as_shape("randperm", (n,))

    def shuffled() -> np.ndarray:
        return np.random.default_rng(_next_draw().view(np.uint32)).permutation(count)

    return transfer.feed(shuffled, (count,), dtypes.int64) if count else tensor([], dtypes.int64)


def rand_like(x: Tensor, dtype: DType | None = None, requires_grad: bool = False, *, device: Any = None) -> Tensor:
    """`rand` with x's shape and type."""
    check_device("rand_like", device)
    return rand(x.shape, dtype=dtype or x.dtype, requires_grad=requires_grad)


def randn_like(x: Tensor, dtype: DType | None = None, requires_grad: bool = False, *, device: Any = None) -> Tensor:
    """`randn` with x's shape and type."""
    check_device("randn_like", device)
    return randn(x.shape, dtype=dtype or x.dtype, requires_grad=requires_grad)


def randint_like(
    x: Tensor, low: int, high: int | None = None, dtype: DType | None = None, *, device: Any = None
) -> Tensor:
    """`randint` with x's shape and type."""
    check_device("randint_like", device)
    return randint(*((0, low) if high is None else (low, high)), x.shape, dtype or x.dtype)


def uniform_(x: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
    """Fills x with uniform numbers."""
    return x.copy_(rand(x.shape) * (high - low) + low)


def normal_(x: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    """Fills x with normal numbers."""
    return x.copy_(randn(x.shape) * std + mean)
