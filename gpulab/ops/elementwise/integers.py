"""Between the integer types."""

from __future__ import annotations

import functools

from gpulab import dtypes
from gpulab.ops.sort.ordering import launch_threads
from gpulab.tensors import fault
from gpulab.tensors.tensor import Tensor, allocate


def narrow_checked(x: Tensor, op: str) -> Tensor:
    """An integer tensor as int32. A value that does not fit raises OverflowError at the next read."""
    if x.dtype is not dtypes.int64:
        return x.to(dtypes.int32)
    out, count = allocate(x.shape, dtypes.int32), x.numel()
    launch_threads("indexing/narrow", op, count, x=x, y=out, count=count, fault_site=_overflow_site(op))
    return out


@functools.cache
def _overflow_site(op: str) -> int:
    return fault.add_site(lambda low, high: OverflowError(f"{op}: {high << 32 | low % 2**32} does not fit in an int"))
