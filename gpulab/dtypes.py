"""The element types of tensors, and how they combine."""

from __future__ import annotations

import builtins
import functools
import math
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np


@dataclass(frozen=True, eq=False, slots=True)
class DType:
    """An element type. `kind` is the GLSL type that its values have while a shader computes with them."""

    name: str
    kind: str
    numpy: np.dtype[Any]
    itemsize: int = field(init=False)
    is_floating_point: builtins.bool = field(init=False)
    is_integer: builtins.bool = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "itemsize", self.numpy.itemsize)
        object.__setattr__(self, "is_floating_point", self.kind == "float")
        object.__setattr__(self, "is_integer", self.numpy.kind in "iu")

    def __repr__(self) -> str:
        return f"gpulab.{self.name}"

    def __reduce__(self) -> str:
        return self.name  # a copy or a pickle is the same singleton


float32 = DType("float32", "float", np.dtype(np.float32))
float16 = DType("float16", "float", np.dtype(np.float16))
bfloat16 = DType("bfloat16", "float", np.dtype(ml_dtypes.bfloat16))
int64 = DType("int64", "int64", np.dtype(np.int64))
int32 = DType("int32", "int", np.dtype(np.int32))
uint8 = DType("uint8", "int", np.dtype(np.uint8))
bool = DType("bool", "bool", np.dtype(np.bool_))

BY_NAME = {dtype.name: dtype for dtype in (float32, float16, bfloat16, int64, int32, uint8, bool)}

# PyTorch's other types, and what to do without them.
LACKING = {
    **dict.fromkeys(("float64", "double"), "most GPUs are slow at doubles or lack them, so use float32"),
    **dict.fromkeys(("int8", "int16", "short", "uint16"), "use int32"),
    **dict.fromkeys(("uint32", "uint64"), "use int64"),
    **dict.fromkeys(("complex64", "complex128", "cfloat", "cdouble"), "keep real and imaginary parts in two tensors"),
}


def from_numpy(dtype: np.dtype[Any]) -> DType:
    """The type that holds a NumPy array's values. Only floats narrow, to float32."""
    if dtype.name in BY_NAME:
        return BY_NAME[dtype.name]
    if dtype.kind in "fiu":
        return float32 if dtype.kind == "f" else int32 if dtype.itemsize < 4 else int64
    raise TypeError(f"a tensor holds numbers or booleans, not NumPy's {dtype}")


def category(dtype: DType) -> int:
    """0 for bool, 1 for integers and 2 for floats. In an operation the higher one wins."""
    return 2 if dtype.is_floating_point else int(dtype.is_integer)


def promote(a: DType, b: DType) -> DType:
    """The type of an operation between two tensors."""
    if a is not b and a.is_floating_point and b.is_floating_point:
        return float32
    return max(a, b, key=lambda dtype: (category(dtype), dtype.itemsize))


def compute_type(dtype: DType) -> DType:
    """The type in which a shader adds or compares values of this one."""
    return float32 if dtype.is_floating_point else int64 if dtype is int64 else int32


@functools.cache
def limits(dtype: DType) -> tuple[float, float]:
    """The lowest and the highest value."""
    if dtype.is_integer:
        return int(np.iinfo(dtype.numpy).min), int(np.iinfo(dtype.numpy).max)
    return (-math.inf, math.inf) if dtype.is_floating_point else (False, True)


def check_fits(op: str, value: Any, dtype: DType) -> None:
    """Refuses a number that would wrap round as this type."""
    low, high = limits(dtype)
    if dtype.is_integer and not low - 1 < value < high + 1:
        raise OverflowError(f"{op}: {value} does not fit in {dtype.name}, which holds {low} to {high}")


def check_dtype(dtype: object) -> None:
    if type(dtype) is not DType:
        raise TypeError(f"dtype must be one of gl.{', gl.'.join(BY_NAME)}, got {dtype!r}")


def as_dtype(dtype: Any) -> DType:
    """Ours for a type of PyTorch's or NumPy's, or for Python's `float`, `int` or `bool`."""
    if type(dtype) is DType:
        return dtype
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    if name in LACKING:
        raise TypeError(f"gpulab has no {name}; {LACKING[name]}")
    check_dtype(found := {"float": float32, "int": int64}.get(name) or BY_NAME.get(name, dtype))
    return found


class finfo:
    """A floating-point type's `eps`, `tiny`, `min`, `max`, `resolution` and `bits`."""

    def __init__(self, type: Any = float32) -> None:
        if not (dtype := as_dtype(type)).is_floating_point:
            raise TypeError(f"finfo: needs a floating-point type, got {dtype}; use iinfo")
        found = ml_dtypes.finfo(dtype.numpy)
        self.dtype, self.bits, self.resolution = dtype.name, found.bits, 10.0**-found.precision
        self.eps, self.min, self.max, self.tiny = map(float, (found.eps, found.min, found.max, found.tiny))
        self.smallest_normal = self.tiny

    def __repr__(self) -> str:
        return f"finfo({vars(self)})"


class iinfo:
    """An integer type's `min`, `max` and `bits`."""

    def __init__(self, type: Any) -> None:
        if not (dtype := as_dtype(type)).is_integer:
            raise TypeError(f"iinfo: needs an integer type, got {dtype}; use finfo")
        self.dtype, self.bits, (self.min, self.max) = dtype.name, 8 * dtype.itemsize, limits(dtype)

    def __repr__(self) -> str:
        return f"iinfo({vars(self)})"


def promote_types(type1: DType, type2: DType) -> DType:
    """The type of an operation between tensors of two types."""
    return promote(as_dtype(type1), as_dtype(type2))


def get_default_dtype() -> DType:
    """float32, the type of a new tensor of fractions."""
    return float32
