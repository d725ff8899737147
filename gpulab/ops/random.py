"""Random numbers, made on the device from a seed and a count of draws."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gpulab import dtypes
from gpulab.dtypes import DType
from gpulab.ops.creation import as_shape, tensor
from gpulab.tensors.devices import check_device
from gpulab.tensors.generator import Generator, default_generator, draws, generator_for
from gpulab.tensors.mapping import apply, positions
from gpulab.tensors.tensor import Shape, Tensor, strided

_FRACTION_BITS = {dtypes.float32: 24, dtypes.float16: 11, dtypes.bfloat16: 8}


def manual_seed(seed: int) -> Generator:
    """Restarts the random numbers. The same seed gives the same numbers on every device."""
    return default_generator.manual_seed(seed)


def seed() -> int:
    """Restarts the random numbers from a seed that the operating system picks, and returns it."""
    return default_generator.seed()


def initial_seed() -> int:
    """The seed in use."""
    return default_generator.initial_seed()


def get_rng_state() -> tuple[int, int]:
    """The seed and the number of draws made, for `set_rng_state`."""
    return default_generator.get_state()


def set_rng_state(new_state: tuple[int, int]) -> None:
    """Goes on from what `get_rng_state` returned."""
    default_generator.set_state(new_state)


@contextmanager
def fork_rng() -> Iterator[None]:
    """Puts the random state back afterwards."""
    state = get_rng_state()
    try:
        yield
    finally:
        set_rng_state(state)


def draw_key(generator: Generator = default_generator) -> tuple[Tensor, Tensor]:
    """The `seed` and `draw` that the functions in random.glsl take. A captured step gets new ones on every replay."""
    key = draws.feed(generator.next_key, (2,), dtypes.int32)
    return strided(key, (), ()), strided(key, (), (), 1)


def draw(op: str, function: str, shape: Shape, dtype: DType, generator: Generator | None, *settings: int) -> Tensor:
    """A function of random.glsl at every position."""
    kind = "int" if function in ("below", "random_word") else "float"
    if kind == "float" and not dtype.is_floating_point:
        raise TypeError(f"{op}: needs a floating-point type, got {dtype}")
    kinds, key = ("int",) * (3 + len(settings)) + (kind,), draw_key(generator_for(op, generator))
    return apply(function, positions(shape), *key, *settings, dtype=dtype, kinds=kinds, name=op)


def rand(
    *size: Any,
    dtype: DType | None = None,
    requires_grad: bool = False,
    device: Any = None,
    generator: Generator | None = None,
) -> Tensor:
    """Uniform numbers in [0, 1)."""
    check_device("rand", device)
    dtype = dtype or dtypes.float32
    out = draw("rand", "uniform", as_shape("rand", size), dtype, generator, _FRACTION_BITS.get(dtype, 0))
    return out.requires_grad_(requires_grad)


def randn(
    *size: Any,
    dtype: DType | None = None,
    requires_grad: bool = False,
    device: Any = None,
    generator: Generator | None = None,
) -> Tensor:
    """Standard normal numbers."""
    check_device("randn", device)
    out = draw("randn", "normal", as_shape("randn", size), dtype or dtypes.float32, generator)
    return out.requires_grad_(requires_grad)


def randint(
    low: int = 0,
    high: Any = None,
    size: Any = None,
    dtype: DType | None = None,
    *,
    requires_grad: bool = False,
    device: Any = None,
    generator: Generator | None = None,
) -> Tensor:
    """Whole numbers from `low` (default 0) up to but not including `high`: `randint([low,] high, size)`."""
    check_device("randint", device)
    if size is None or high is None:
        low, high, size = 0, low, high if size is None else size
    low, high = operator.index(low), operator.index(high)
    shape, dtype, span = as_shape("randint", (size,)), dtype or dtypes.int64, high - low
    if not 0 < span < 2**63:
        raise ValueError(f"randint: needs low < high, under 2**63 apart, got {low} and {high}")
    for value in (low, high - 1):
        dtypes.check_fits("randint", value, dtype)
    if span < 2**31:
        offsets = draw("randint", "below", shape, dtypes.int32, generator, span)
    else:
        upper, lower = (draw("randint", "random_word", shape, dtypes.int64, generator, word) for word in (0, 1))
        offsets = ((upper & 2**31 - 1) * 2**32 + (lower & 2**32 - 1)) % span
    return apply("add", offsets, low, dtype=dtype, kinds=("int64",) * 3, name="randint").requires_grad_(requires_grad)


def randperm(
    n: int,
    *,
    dtype: DType | None = None,
    requires_grad: bool = False,
    device: Any = None,
    generator: Generator | None = None,
) -> Tensor:
    """The numbers below n, shuffled. The order is drawn on the host."""
    check_device("randperm", device)
    (count,), source, dtype = as_shape("randperm", (n,)), generator_for("randperm", generator), dtype or dtypes.int64
    dtypes.check_fits("randperm", max(count - 1, 0), dtype)
    out = draws.feed(lambda: source.on_host().permutation(count), (count,), dtype) if count else tensor([], dtype)
    return out.requires_grad_(requires_grad)


def rand_like(input: Tensor, dtype: DType | None = None, **options: Any) -> Tensor:
    """`rand` with the input's shape and type."""
    return rand(input.shape, dtype=dtype or input.dtype, **options)


def randn_like(input: Tensor, dtype: DType | None = None, **options: Any) -> Tensor:
    """`randn` with the input's shape and type."""
    return randn(input.shape, dtype=dtype or input.dtype, **options)


def randint_like(
    input: Tensor, low: int = 0, high: int | None = None, dtype: DType | None = None, **options: Any
) -> Tensor:
    """`randint` with the input's shape and type."""
    return randint(low, high, input.shape, dtype or input.dtype, **options)


def uniform_(input: Tensor, low: float = 0.0, to: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fills the tensor with uniform numbers from `low` up to `to`."""
    return input.copy_(rand(input.shape, generator=generator) * (to - low) + low)


def normal_(input: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fills the tensor with normal numbers."""
    return input.copy_(randn(input.shape, generator=generator) * std + mean)
