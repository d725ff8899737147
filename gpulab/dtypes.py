"""The element types of tensors, and how they combine."""

from __future__ import annotations

import builtins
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
int32 = DType("int32", "int", np.dtype(np.int32))
bool = DType("bool", "bool", np.dtype(np.bool_))

BY_NAME = {dtype.name: dtype for dtype in (float32, float16, bfloat16, int32, bool)}
KIND_RANK = {"bool": 0, "int": 1, "float": 2}


def from_numpy(dtype: np.dtype[Any]) -> DType:
    """The type that holds a NumPy array's values: 64-bit types narrow to 32 bits."""
    if dtype.name in BY_NAME:
        return BY_NAME[dtype.name]
    if dtype.kind in "fiu":
        return float32 if dtype.kind == "f" else int32
    raise TypeError(f"a tensor holds numbers or booleans, not NumPy's {dtype}")


def promote(a: DType, b: DType) -> DType:
    """The type of an operation between two tensors."""
    if a is b:
        return a
    if a.kind == b.kind:
        return float32
    return a if KIND_RANK[a.kind] > KIND_RANK[b.kind] else b


def check_dtype(dtype: object) -> None:
    if type(dtype) is not DType:
        raise TypeError(f"dtype must be one of gl.{', gl.'.join(BY_NAME)}, got {dtype!r}")
