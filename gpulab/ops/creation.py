"""New tensors."""

from __future__ import annotations

import math
import numbers
import operator
from typing import Any

import numpy as np

from gpulab import dtypes
from gpulab.dtypes import DType
from gpulab.errors import type_name
from gpulab.runtime import device as runtime
from gpulab.tensors import transfer
from gpulab.tensors.devices import check_device
from gpulab.tensors.mapping import apply, copy, fill, positions
from gpulab.tensors.tensor import Shape, Size, Tensor, allocate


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
    raise TypeError(f"{op}: expected a tensor or a number, got {type_name(value)}")


def is_pytorch_tensor(value: Any) -> bool:
    return hasattr(type(value), "__torch_function__") and not isinstance(value, Tensor)


def is_foreign_array(value: Any) -> bool:
    """Whether it is NumPy's array or PyTorch's tensor."""
    return isinstance(value, np.ndarray) or is_pytorch_tensor(value)


def tensor(data: Any, dtype: DType | None = None, requires_grad: bool = False, *, device: Any = None) -> Tensor:
    """A copy on the GPU of a number, nested lists, a NumPy array, a pandas table or a CPU PyTorch tensor.

    float64 becomes float32. An integer that does not fit in `dtype` is an error.
    """
    check_device("tensor", device)
    out = copy(data, dtype) if isinstance(data, Tensor) else transfer.upload(*transfer.as_array(data, dtype))
    return out.requires_grad_(requires_grad)


def as_tensor(data: Any, dtype: DType | None = None, device: Any = None) -> Tensor:
    """`data` itself if it is a tensor of the right type, and otherwise a tensor of its values."""
    check_device("as_tensor", device)
    if isinstance(data, Tensor):
        return data.to(dtype) if dtype else data
    return tensor(data, dtype)


def from_numpy(ndarray: np.ndarray) -> Tensor:
    """`tensor(ndarray)`. Unlike PyTorch's, it is a copy."""
    return tensor(ndarray)


def from_sizes_or_values(arguments: tuple[Any, ...], dtype: DType) -> Tensor:
    """What PyTorch's constructors make: of `Tensor(2, 3)` an unset tensor, and of `Tensor([2, 3])` those values."""
    if len(arguments) == 1 and not isinstance(arguments[0], (numbers.Number, Size)):
        return tensor(arguments[0], dtype)
    return empty(*arguments or (0,), dtype=dtype)


def full(
    size: Any,
    fill_value: Tensor | float,
    dtype: DType | None = None,
    requires_grad: bool = False,
    *,
    device: Any = None,
) -> Tensor:
    """A tensor with every element set to `fill_value`."""
    check_device("full", device)
    is_number = not isinstance(fill_value, Tensor) or fill_value.ndim
    natural = dtype_of_number("full", fill_value) if is_number else as_tensor(fill_value).dtype
    return fill(allocate(as_shape("full", (size,)), dtype or natural), fill_value).requires_grad_(requires_grad)


def zeros(*size: Any, dtype: DType | None = None, requires_grad: bool = False, device: Any = None) -> Tensor:
    """A tensor of zeros."""
    return full(as_shape("zeros", size), 0.0, dtype, requires_grad, device=device)


def ones(*size: Any, dtype: DType | None = None, requires_grad: bool = False, device: Any = None) -> Tensor:
    """A tensor of ones."""
    return full(as_shape("ones", size), 1.0, dtype, requires_grad, device=device)


def empty(*size: Any, dtype: DType | None = None, requires_grad: bool = False, device: Any = None) -> Tensor:
    """A tensor whose values are whatever was in its memory."""
    check_device("empty", device)
    return allocate(as_shape("empty", size), dtype or dtypes.float32).requires_grad_(requires_grad)


def full_like(
    input: Tensor,
    fill_value: Tensor | float,
    dtype: DType | None = None,
    requires_grad: bool = False,
    *,
    device: Any = None,
) -> Tensor:
    """`full` with the input's shape and type."""
    return full(input.shape, fill_value, dtype or input.dtype, requires_grad, device=device)


def zeros_like(input: Tensor, dtype: DType | None = None, requires_grad: bool = False, *, device: Any = None) -> Tensor:
    """`zeros` with the input's shape and type."""
    return full_like(input, 0, dtype, requires_grad, device=device)


def ones_like(input: Tensor, dtype: DType | None = None, requires_grad: bool = False, *, device: Any = None) -> Tensor:
    """`ones` with the input's shape and type."""
    return full_like(input, 1, dtype, requires_grad, device=device)


def empty_like(input: Tensor, dtype: DType | None = None, requires_grad: bool = False, *, device: Any = None) -> Tensor:
    """`empty` with the input's shape and type."""
    return empty(input.shape, dtype=dtype or input.dtype, requires_grad=requires_grad, device=device)


def read_size(op: str, value: Any) -> Any:
    """What an op's shape depends on. A tensor is read, which waits for the device."""
    if not isinstance(value, Tensor):
        return value
    runtime.current().stream.refuse_in_capture(f"the shape of {op}'s result")
    return value.tolist()


def arange(
    start: float = 0,
    end: float | None = None,
    step: float = 1,
    dtype: DType | None = None,
    *,
    requires_grad: bool = False,
    device: Any = None,
) -> Tensor:
    """The numbers from `start` up to but not including `end`, `step` apart."""
    check_device("arange", device)
    first, last, gap = (read_size("arange", x) for x in ((0, start, step) if end is None else (start, end, step)))
    if gap == 0:
        raise ValueError("arange: the step cannot be zero")
    whole = all(dtype_of_number("arange", value) is not dtypes.float32 for value in (first, last, gap))
    exact = dtypes.float32 if not whole else dtypes.int32 if dtype is dtypes.int32 else dtypes.int64
    count = max(0, -int((first - last) // gap) if whole else math.ceil((last - first) / gap))
    for value in (first, first + (count - 1) * gap) if count else ():
        dtypes.check_fits("arange", value, dtype or exact)
    offsets = apply("mul", positions((count,)), gap, dtype=exact, name="arange")
    out = apply("add", offsets, first, dtype=dtype or exact, kinds=(exact.kind,) * 3, name="arange")
    return out.requires_grad_(requires_grad)


def linspace(
    start: float, end: float, steps: int, dtype: DType | None = None, *, requires_grad: bool = False, device: Any = None
) -> Tensor:
    """`steps` evenly spaced numbers from `start` to `end`."""
    return tensor(
        np.linspace(*(read_size("linspace", x) for x in (start, end, steps))), dtype, requires_grad, device=device
    )


def logspace(
    start: float,
    end: float,
    steps: int,
    base: float = 10.0,
    *,
    dtype: DType | None = None,
    requires_grad: bool = False,
    device: Any = None,
) -> Tensor:
    """`base` to the powers that `linspace` gives."""
    return tensor(
        base ** np.linspace(*(read_size("logspace", x) for x in (start, end, steps))),
        dtype,
        requires_grad,
        device=device,
    )


def eye(
    n: int, m: int | None = None, dtype: DType | None = None, requires_grad: bool = False, *, device: Any = None
) -> Tensor:
    """Ones on the diagonal and zeros elsewhere."""
    check_device("eye", device)
    shape = as_shape("eye", (n, n if m is None else m))
    row, column = positions(shape, (1, 0)), positions(shape, (0, 1))
    out = apply("eq", row, column, dtype=dtype or dtypes.float32, kinds=("int", "int", "bool"), name="eye")
    return out.requires_grad_(requires_grad)


def tril_indices(row: int, col: int, offset: int = 0, *, dtype: DType | None = None, device: Any = None) -> Tensor:
    """The rows and the columns of a matrix's elements on and below a diagonal."""
    return tensor(np.stack(np.tril_indices(row, offset, col)), dtype, device=device)


def triu_indices(row: int, col: int, offset: int = 0, *, dtype: DType | None = None, device: Any = None) -> Tensor:
    """The rows and the columns of a matrix's elements on and above a diagonal."""
    return tensor(np.stack(np.triu_indices(row, offset, col)), dtype, device=device)


def _from_pickle(values: np.ndarray, dtype: DType, requires_grad: bool, kind: type[Tensor]) -> Tensor:
    """Stored pickles name this function."""
    out = tensor(values, dtype, requires_grad)
    out.__class__ = kind
    return out
