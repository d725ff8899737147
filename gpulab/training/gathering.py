"""Copies a batch into the host memory that the GPU reads. For a light model this sets the pace."""

from __future__ import annotations

import functools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from gpulab.arithmetic import ceil_div

_BYTES_A_THREAD = 1 << 20  # less is copied sooner than a thread wakes
_THREADS = min(8, os.cpu_count() or 1)


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_THREADS, "gathering")


def copy_rows(values: np.ndarray, rows: np.ndarray | int, out: np.ndarray) -> None:
    """Fills `out` with the rows that have these numbers, or with those from this one on."""
    threads = min(out.nbytes // _BYTES_A_THREAD, _THREADS)
    if threads < 2:
        return _copy(values, rows, out)
    each = ceil_div(len(out), threads)

    def copy_part(first: int) -> None:
        _copy(values, rows + first if isinstance(rows, int) else rows[first : first + each], out[first : first + each])

    list(_pool().map(copy_part, range(0, len(out), each)))


def _copy(values: np.ndarray, rows: np.ndarray | int, out: np.ndarray) -> None:
    if isinstance(rows, int):
        out[...] = values[rows : rows + len(out)] if out.ndim else values
    elif values.dtype == out.dtype and values.flags.c_contiguous and values.flags.aligned:
        values.take(rows, 0, out, "clip")  # one copy, where indexing makes two; any other array it would copy whole
    else:
        out[...] = values[rows]
