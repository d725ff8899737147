"""Copies a tensor into a form that a kernel's buffer can bind, and back, so that no whole number wraps on the way."""

from __future__ import annotations

import functools

from gpulab import dtypes
from gpulab.dtypes import DType
from gpulab.kernels.reflection import Binding
from gpulab.ops.elementwise.integers import narrow_checked
from gpulab.ops.elementwise.operators import where
from gpulab.ops.sort.ordering import launch_threads
from gpulab.tensors import fault
from gpulab.tensors.mapping import copy
from gpulab.tensors.tensor import Tensor

_HIGHEST = {"uint": (1 << 32) - 1, "uint8": 255}
_UNTOUCHED = 0x6B5A4C3D  # stands in an output for an int64 that does not fit; no result is likely to equal it


def bound_type(binding: Binding, dtype: DType) -> DType | None:
    """The type in which a buffer takes a tensor of this one, if it does."""
    if dtype in binding.dtypes:
        return dtype
    computed = dtypes.float32 if dtype.is_floating_point else dtypes.int32
    is_taken = computed in binding.dtypes[: None if dtype.is_integer else 1]
    return computed if is_taken else None


def stand_in(kernel: str, binding: Binding, x: Tensor) -> Tensor:
    if x.dtype is not dtypes.int64 or binding.type == "int64":
        return copy(x, bound_type(binding, x.dtype))
    if binding.role == "output":  # what it holds is not read, and so may be anything
        return copy(where(_fits(binding, x), x, _UNTOUCHED), dtypes.int32)
    if binding.type == "uint":
        _check_range(f"{kernel}({binding.name})", x, "uint")
        return copy(x, dtypes.int32)
    return narrow_checked(x, f"{kernel}({binding.name})")


def write_back(kernel: str, binding: Binding, written: Tensor, x: Tensor) -> None:
    if x.dtype is not written.dtype and x.dtype.is_integer:
        values = unsigned(written) if binding.type == "uint" else copy(written, dtypes.int64)
        if x.dtype is dtypes.uint8:
            _check_range(f"{kernel}({binding.name})", values, "uint8")
        elif binding.role == "output":
            values = where(_fits(binding, x) | (written != _UNTOUCHED), values, x)
        written = values
    copy(written, out=x)


def unsigned(bits: Tensor) -> Tensor:
    """The numbers that a kernel means by the bits of a `uint` buffer."""
    return copy(bits, dtypes.int64) & _HIGHEST["uint"]


def _fits(binding: Binding, x: Tensor) -> Tensor:
    low, high = (0, _HIGHEST["uint"]) if binding.type == "uint" else dtypes.limits(dtypes.int32)
    return (x >= low) & (x <= high)


def _check_range(name: str, x: Tensor, kind: str) -> None:
    """A value that does not fit raises OverflowError at the next read."""
    count, site = x.numel(), _overflow_site(name, kind)
    launch_threads("kernels/unsigned_range", name, count, x=x, count=count, highest=_HIGHEST[kind], fault_site=site)


@functools.cache
def _overflow_site(name: str, kind: str) -> int:
    return fault.add_site(
        lambda low, high: OverflowError(f"{name}: {high << 32 | low % 2**32} does not fit in a {kind}")
    )
