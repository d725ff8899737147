"""A tensor in another type or memory order, on the same device."""

from __future__ import annotations

import enum
from typing import Any

from gpulab import dtypes
from gpulab.dtypes import DType
from gpulab.ops.creation import from_sizes_or_values
from gpulab.ops.elementwise import operators
from gpulab.tensors.devices import target_dtype
from gpulab.tensors.tensor import Tensor, lies_in_order, permuted


class memory_format(enum.Enum):
    """An order of the axes in memory. It changes strides and speed, and never a shape or a value."""

    contiguous_format, channels_last, channels_last_3d, preserve_format = range(4)


def _channels_last(op: str, x: Tensor, wanted: Any) -> Tensor | None:
    """A view of x with its channels at the end, if that is the format wanted. It may be PyTorch's."""
    name = str(wanted).rpartition(".")[2]
    rank = {"channels_last": 4, "channels_last_3d": 5}.get(name)
    if name not in memory_format.__members__ or rank not in (None, x.ndim):
        raise ValueError(f"{op}: a tensor of shape {x.shape} cannot have the memory format {wanted}")
    return x.movedim(1, -1) if rank else None


def is_contiguous(input: Tensor, memory_format: Any = None) -> bool:
    """Whether the elements lie in row-major order, or in that of a memory format."""
    if memory_format is not None and "channels_last" in str(memory_format):
        rank = 5 if str(memory_format).endswith("3d") else 4
        return input.ndim == rank and permuted(input, (0, *range(2, rank), 1)).is_contiguous()
    return lies_in_order(input.shape, input.strides)


def clone(input: Tensor, *, memory_format: Any = None) -> Tensor:
    """A copy, in row-major order or in that of a memory format."""
    last = None if memory_format is None else _channels_last("clone", input, memory_format)
    return operators.clone(input) if last is None else operators.clone(last).movedim(-1, 1)


def contiguous(input: Tensor, memory_format: Any = None) -> Tensor:
    """The tensor itself if `is_contiguous`, and otherwise a copy that is."""
    return input if is_contiguous(input, memory_format) else clone(input, memory_format=memory_format)


def to(input: Tensor, *targets: Any, copy: bool = False, memory_format: Any = None, **options: Any) -> Tensor:
    """The tensor in a given type, or in that of another tensor. A device changes nothing: there is only one."""
    plain = len(targets) == 1 and type(targets[0]) is DType and not options
    out = operators.to(input, targets[0] if plain else target_dtype(*targets, **options) or input.dtype)
    if memory_format is not None and "preserve" not in str(memory_format):
        out = contiguous(out, memory_format)
    return clone(input, memory_format=memory_format) if copy and out is input else out


class TensorType:
    """One of PyTorch's older constructors. `LongTensor([2, 3])` has those values, and `LongTensor(2, 3)` that shape."""

    def __init__(self, kind: str, dtype: DType) -> None:
        self.name, self.dtype = f"{kind}Tensor", dtype

    def __call__(self, *sizes_or_values: Any) -> Tensor:
        return from_sizes_or_values(sizes_or_values, self.dtype)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.dtype is self.dtype

    def __repr__(self) -> str:
        return f"gpulab.{self.name}"


_TYPES = [
    FloatTensor := TensorType("Float", dtypes.float32),
    HalfTensor := TensorType("Half", dtypes.float16),
    BFloat16Tensor := TensorType("BFloat16", dtypes.bfloat16),
    LongTensor := TensorType("Long", dtypes.int64),
    IntTensor := TensorType("Int", dtypes.int32),
    ByteTensor := TensorType("Byte", dtypes.uint8),
    BoolTensor := TensorType("Bool", dtypes.bool),
]


def typed(input: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    """The tensor in a type, which may be given as `gl.LongTensor`. With none, the name of its own in that style."""
    if dtype is None:
        return next(repr(kind) for kind in _TYPES if kind.dtype is input.dtype)
    name = str(getattr(dtype, "__name__", dtype)).rpartition(".")[2]
    return to(input, next((kind.dtype for kind in _TYPES if kind.name == name), dtype))


def is_tensor(obj: object) -> bool:
    """Whether it is a `gl.Tensor`."""
    return isinstance(obj, Tensor)


def numel(input: Tensor) -> int:
    """The number of elements."""
    return input.numel()


def is_floating_point(input: Tensor) -> bool:
    """Whether the elements are floating-point numbers."""
    return input.is_floating_point()


def result_type(tensor: operators.Operand, other: operators.Operand) -> DType:
    """The type of the sum of two tensors or numbers."""
    return operators.operands("result_type", tensor, other)[1]
