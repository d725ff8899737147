"""The self-test: the least work that takes each fast path, on numbers whose results are exact."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import gpulab as gl
from gpulab.dtypes import DType


class Check(NamedTuple):
    name: str
    run: Callable[[], None]
    suspects: tuple[str, ...] = ()  # features that may be to blame, the cheapest to do without first


def expect_equal(**pairs: tuple[gl.Tensor, Any]) -> None:
    for name, (tensor, expected) in pairs.items():
        actual, expected = tensor.numpy().astype(np.float64), np.asarray(expected).astype(np.float64)
        wrong = (actual != expected) & ~(np.isnan(actual) & np.isnan(expected))
        if wrong.any():
            first = f"{actual[wrong][0]:.9g} for {expected[wrong][0]:.9g}"
            raise AssertionError(f"{name} has {wrong.sum()} of {wrong.size} values wrong, such as {first}")


def whole_numbers(*shape: int, most: int = 1) -> np.ndarray:
    return np.random.default_rng(shape).integers(-most, most + 1, shape).astype(np.float32)


def _nan() -> None:
    values = np.array([np.nan, np.inf, -np.inf, 0, 1, -2, np.nan, 3], np.float32)
    x = gl.tensor(values)
    expect_equal(
        isnan=(x.isnan(), np.isnan(values)),
        isfinite=(x.isfinite(), np.isfinite(values)),
        relu=(x.relu(), np.maximum(values, 0)),
    )


def _rounding() -> None:
    """Around the ties between neighbouring halves, and at the edge of overflow. Nine to a row leaves one unpacked."""
    ties = 1 + (np.arange(5) + 0.5) / 1024
    values = np.concatenate([ties - 2**-20, ties, ties + 2**-20, [65519, 65520, 1e5]]).astype(np.float32)
    values = np.concatenate([values, -values]).reshape(4, 9)
    with np.errstate(over="ignore"):
        expect_equal(conversion=(gl.tensor(values).half(), values.astype(np.float16)))


def _subgroups() -> None:
    values = whole_numbers(5, 1000, most=100)
    x = gl.tensor(values)
    expect_equal(sum=(x.sum(1), values.sum(1)), cumsum=(x.cumsum(1), values.cumsum(1)))


def _matrices(dtype: DType) -> None:
    """Both operands in both layouts."""
    left, right = whole_numbers(40, 56), whole_numbers(40, 56, 1)[..., 0]
    a, b = gl.tensor(left, dtype), gl.tensor(right, dtype)
    expect_equal(matmul=(a @ b.T, left @ right.T), transposed=(a.T @ b, left.T @ right))


QUICK = [
    Check("NaN and infinity", _nan, ("preserve_nan",)),
    Check("rounding to float16", _rounding, ("round_float16", "float16")),
    Check("subgroups", _subgroups, ("subgroups",)),
    Check("float16 matrices", functools.partial(_matrices, gl.float16), ("cooperative_matrix",)),
    Check("bfloat16 matrices", functools.partial(_matrices, gl.bfloat16), ("bfloat16",)),
]
