"""New tensors, and the way back to NumPy."""

from __future__ import annotations

import math
import numbers
import operator
from typing import Any

import numpy as np

from gpulab import dtypes
from gpulab.dtypes import DType
from gpulab.tensors import transfer
from gpulab.tensors.devices import check_device
from gpulab.tensors.mapping import apply, copy, fill, positions
from gpulab.tensors.tensor import Shape, Tensor, allocate


def integers(op: str, values: tuple[Any, ...]) -> Shape:
    """Sizes or axes given one by one or as a sequence."""
    if len(values) == 1 and isinstance(values[0], (tuple, list)):
        values = tuple(values[0])
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise TypeError(f"{op}: expected whole numbers, got {values}") from None


def as_shape(op: str, size: tuple[Any, ...]) -> Shape:
    shape = integers(op, size)
    if min(shape, default=0) < 0:
        raise ValueError(f"{op}: a size cannot be negative, got {shape}")
    return shape


def dtype_of_number(op: str, value: Any) -> DType:
    if isinstance(value, float):  # asking the abstract classes is slow
        return dtypes.float32
    if isinstance(value, (bool, np.bool_)):
        return dtypes.bool
    if isinstance(value, (int, numbers.Integral)):
        return dtypes.int64
    if isinstance(value, numbers.Real):
        return dtypes.float32
    raise TypeError(f"{op}: expected a tensor or a number, got {type(value).__name__}")


def tensor(data: Any, dtype: DType | None = None, requires_grad: bool = False, *, device: Any = None) -> Tensor:
    """A copy on the GPU of a number, nested lists, a NumPy array, a pandas table or a CPU PyTorch tensor.

    float64 becomes float32. An integer that does not fit in `dtype` is an error.
    """
    check_device("tensor", device)
    out = copy(data, dtype) if isinstance(data, Tensor) else transfer.upload(*transfer.as_array(data, dtype))
    return out.requires_grad_(requires_grad)


def as_tensor(data: Any, dtype: DType | None = None, *, device: Any = None) -> Tensor:
    """`data` itself if it is a tensor of the right type, and otherwise a tensor of its values."""
    check_device("as_tensor", device)
    if isinstance(data, Tensor):
        return data.to(dtype) if dtype else data
    return tensor(data, dtype)


def full(
    size: Any, fill_value: float, dtype: DType | None = None, requires_grad: bool = False, *, device: Any = None
) -> Tensor:
    """A tensor with every element set to `fill_value`."""
    check_device("full", device)
    natural = dtype_of_number("full", fill_value)
    return fill(allocate(as_shape("full", (size,)), dtype or natural), fill_value).requires_grad_(requires_grad)


def zeros(*size: Any, dtype: DType | None = None, requires_grad: bool = False, device: Any = None) -> Tensor:
    """A tensor of zeros."""
    check_device("zeros", device)
    return full(as_shape("zeros", size), 0.0, dtype, requires_grad)


def ones(*size: Any, dtype: DType | None = None, requires_grad: bool = False, device: Any = None) -> Tensor:
    """A tensor of ones."""
    check_device("ones", device)
    return full(as_shape("ones", size), 1.0, dtype, requires_grad)


def empty(*size: Any, dtype: DType | None = None, requires_grad: bool = False, device: Any = None) -> Tensor:
    """A tensor whose values are whatever was in its memory."""
    check_device("empty", device)
    return allocate(as_shape("empty", size), dtype or dtypes.float32).requires_grad_(requires_grad)


def full_like(
    x: Tensor, fill_value: float, dtype: DType | None = None, requires_grad: bool = False, *, device: Any = None
) -> Tensor:
    """`full` with x's shape and type."""
    check_device("full_like", device)
    return full(x.shape, fill_value, dtype or x.dtype, requires_grad)


def zeros_like(x: Tensor, dtype: DType | None = None, requires_grad: bool = False, *, device: Any = None) -> Tensor:
    """`zeros` with x's shape and type."""
    check_device("zeros_like", device)
    return full_like(x, 0, dtype, requires_grad)


def ones_like(x: Tensor, dtype: DType | None = None, requires_grad: bool = False, *, device: Any = None) -> Tensor:
    """`ones` with x's shape and type."""
    check_device("ones_like", device)
    return full_like(x, 1, dtype, requires_grad)


def empty_like(x: Tensor, dtype: DType | None = None, requires_grad: bool = False, *, device: Any = None) -> Tensor:
    """`empty` with x's shape and type."""
    check_device("empty_like", device)
    return empty(x.shape, dtype=dtype or x.dtype, requires_grad=requires_grad)


def arange(
    start: float, end: float | None = None, step: float = 1, dtype: DType | None = None, *, device: Any = None
) -> Tensor:
    """The numbers from `start` up to but not including `end`, `step` apart."""
    check_device("arange", device)
    start, end = (0, start) if end is None else (start, end)
    if step == 0:
        raise ValueError("arange: the step cannot be zero")
    whole = all(dtype_of_number("arange", value) is not dtypes.float32 for value in (start, end, step))
    exact = dtypes.float32 if not whole else dtypes.int32 if dtype is dtypes.int32 else dtypes.int64
    count = max(0, -int((start - end) // step) if whole else math.ceil((end - start) / step))
    for value in (start, start + (count - 1) * step) if count else ():
        dtypes.check_fits("arange", value, dtype or exact)
    offsets = apply("mul", positions((count,)), step, dtype=exact, name="arange")
    return apply("add", offsets, start, dtype=dtype or exact, kinds=(exact.kind,) * 3, name="arange")


def linspace(start: float, end: float, steps: int, dtype: DType | None = None, *, device: Any = None) -> Tensor:
    """`steps` evenly spaced numbers from `start` to `end`."""
    check_device("linspace", device)
    return tensor(np.linspace(start, end, steps), dtype)


def eye(
    n: int, m: int | None = None, dtype: DType | None = None, requires_grad: bool = False, *, device: Any = None
) -> Tensor:
    """Ones on the diagonal and zeros elsewhere."""
    check_device("eye", device)
    shape = as_shape("eye", (n, n if m is None else m))
    row, column = positions(shape, (1, 0)), positions(shape, (0, 1))
    out = apply("eq", row, column, dtype=dtype or dtypes.float32, kinds=("int", "int", "bool"), name="eye")
    return out.requires_grad_(requires_grad)


def from_numpy(array: np.ndarray) -> Tensor:
    """`tensor(array)`. Unlike PyTorch's, it is a copy."""
    return tensor(array)


def numpy(x: Tensor) -> np.ndarray:
    """A copy of the values, once everything that they depend on has run. bfloat16 comes as float32."""
    values = transfer.download(x)
    return values.astype(np.float32) if x.dtype is dtypes.bfloat16 else values


def item(x: Tensor) -> Any:
    """The one element, as a Python number."""
    if x.numel() != 1:
        raise ValueError(f"item: needs exactly one element, but the shape is {x.shape}")
    return numpy(x).item()


def tolist(x: Tensor) -> Any:
    """The values as nested lists."""
    return numpy(x).tolist()


def to_array(x: Tensor, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    if copy is False:
        raise ValueError("a tensor's values are on the GPU, so NumPy can only have a copy")
    return np.asarray(numpy(x), dtype)


def _from_pickle(values: np.ndarray, dtype: DType, requires_grad: bool, kind: type[Tensor]) -> Tensor:
    out = tensor(values, dtype, requires_grad)
    out.__class__ = kind
    return out


def deep_copy(x: Tensor, memo: dict[int, Any]) -> Tensor:
    out = tensor(x, requires_grad=x.requires_grad)
    out.__class__ = type(x)
    return out
