"""Moves values between NumPy and the device, through host memory that shaders can reach."""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any

import numpy as np

from gpulab import dtypes
from gpulab.dtypes import DType
from gpulab.errors import ReleasedError
from gpulab.runtime import device as runtime
from gpulab.runtime.vulkan.queue import Submission
from gpulab.tensors import fault
from gpulab.tensors.mapping import copy
from gpulab.tensors.tensor import Shape, Tensor, allocate, strided

# Large arrays travel in pieces, so that the host copies one while the GPU copies another.
_PIECE_BYTES = 8 << 20
_ON_THE_BUS, _BEING_COPIED = 2, 4  # pieces of one download
_COPIERS = min(8, os.cpu_count() or 1)
_copiers = ThreadPoolExecutor(_COPIERS, "gpulab-copy")


def as_array(data: Any, dtype: DType | None = None) -> tuple[np.ndarray, DType]:
    """Lists, NumPy, pandas or CPU PyTorch data as an array, and the type that it gets on the device."""
    if hasattr(data, "detach") and not isinstance(data, Tensor):  # PyTorch, whose bfloat16 NumPy cannot take
        data = data.detach().cpu()
        if str(data.dtype) == "torch.bfloat16":
            data, dtype = data.float(), dtype or dtypes.bfloat16
    array = np.asarray(data)
    if array.dtype == object:  # a table with columns of several types
        array = np.array(array.tolist())
        if array.dtype == object and all(isinstance(value, int) for value in array.flat):
            dtypes.check_fits("tensor", max(array.flat, key=abs), dtypes.int64)
    natural = dtypes.from_numpy(array.dtype)
    dtypes.check_dtype(dtype := dtype or natural)
    if dtype.is_integer and array.size and not np.can_cast(array.dtype, dtype.numpy):
        for extreme in (array.min(), array.max()):
            dtypes.check_fits("tensor", extreme.item(), dtype)
    return array, dtype


def host_array(staged: Tensor) -> np.ndarray:
    """The memory of a contiguous host tensor."""
    return staged.storage.buffer.host_bytes().view(staged.dtype.numpy).reshape(staged.shape)


def upload(array: np.ndarray, dtype: DType) -> Tensor:
    """A new tensor with the values that the array has now."""
    device = runtime.current()
    out = allocate(array.shape, dtype)
    if not array.size:
        return out
    with device.lock, _timed("upload"):
        device.counters.uploaded_bytes += out.nbytes
        if out.nbytes <= _PIECE_BYTES:
            return _upload_piece(array, out)
        flat = array.reshape(-1)
        for start, piece in _pieces(out):
            _upload_piece(flat[start : start + piece.shape[0]], piece)
            device.stream.flush()
    return out


def feed(values: Callable[[], Any], shape: Shape, dtype: DType) -> Tensor:
    """A small tensor of what `values()` returns. A captured step calls it again before every replay."""
    return feed_into(lambda array: array.__setitem__(..., values()), shape, dtype)


def feed_into(write: Callable[[np.ndarray], Any], shape: Shape, dtype: DType) -> Tensor:
    """As `feed`, for a function that writes the values straight into the memory that the GPU reads."""
    device = runtime.current()
    with device.lock:
        staged = allocate(shape, dtype, host=True)
        write(host_array(staged))
        if device.stream.trace is not None:
            device.stream.trace.actions.append((write, staged))
        return copy(staged, name="upload")


class Download:
    """A tensor's present values, on their way to the host. Work that is added later overlaps with the wait."""

    def __init__(self, x: Tensor | None) -> None:
        self.device = device = runtime.current()
        with device.lock:
            device.stream.refuse_in_capture("reading a tensor")
            self.staged = None if x is None else _stage(x)
            self.fault = None if (word := fault.word.if_made()) is None else _stage(word)
            self.submission: Submission | None = device.stream.flush()

    def _arrived(self) -> np.ndarray:
        """Waits for the values, and returns the memory that they lie in. The caller holds the device's lock."""
        if self.device is not runtime.current():
            raise ReleasedError("the device was shut down during a download")
        self.device.queue.wait(self.submission)
        if self.fault is not None:
            fault.raise_if_set(*host_array(self.fault)[:3].tolist())
        if self.staged is None:
            return np.empty(0)
        if not self.staged.numel():
            return np.empty(self.staged.shape, self.staged.dtype.numpy)
        self.staged.storage.usable_buffer(self.device)
        array = host_array(self.staged)
        self.device.counters.downloaded_bytes += array.nbytes
        return array

    def result(self) -> np.ndarray:
        """Waits for the values. Raises if a shader has reported a fault."""
        with self.device.lock, _timed("download"):
            return self._arrived().copy()


def download(x: Tensor) -> np.ndarray:
    """Runs whatever x needs, and returns its values."""
    if x.nbytes <= _PIECE_BYTES // 2:
        return Download(x).result()
    out = np.empty(x.shape, x.dtype.numpy)
    travelling: deque[tuple[Download, int]] = deque()
    copying: deque[tuple[Download, list[Future[None]]]] = deque()  # a download owns the memory that is being read

    def land() -> None:
        piece, start = travelling.popleft()
        values = piece._arrived()
        copying.append((piece, _start_copy(values, out.reshape(-1)[start : start + values.size], parts=2)))
        if len(copying) > _BEING_COPIED:
            _finish_copy(copying[0][1])
            copying.popleft()

    with runtime.current().lock, _timed("download"):
        try:
            for start, piece in _pieces(x if x.is_contiguous() else copy(x)):
                travelling.append((Download(piece), start))
                if len(travelling) >= _ON_THE_BUS:
                    land()
            while travelling:
                land()
        finally:
            _finish_copy([part for _, parts in copying for part in parts])
    return out


def synchronize() -> None:
    """Runs all pending work and waits for it. Raises if a shader has reported a bad index."""
    with runtime.current().lock:
        runtime.synchronize()
        if fault.word.if_made() is not None:
            Download(None).result()


def _stage(x: Tensor) -> Tensor:
    return copy(x, out=allocate(x.shape, x.dtype, host=True), name="download")


def _upload_piece(array: np.ndarray, out: Tensor) -> Tensor:
    staged = allocate(out.shape, out.dtype, host=True)
    if staged.nbytes < _PIECE_BYTES // 2:
        _copy_part(array, host_array(staged))
    else:
        _finish_copy(_start_copy(array, host_array(staged), parts=4))
    return copy(staged, out=out, name="upload")


def _copy_part(source: np.ndarray, target: np.ndarray) -> None:
    with np.errstate(over="ignore"):
        np.copyto(target, source, casting="unsafe")


def _start_copy(source: np.ndarray, target: np.ndarray, parts: int) -> list[Future[None]]:
    """One core copies more slowly than the bus does, all the more into pages that are new."""
    pairs = zip(np.array_split(source, parts), np.array_split(target, parts), strict=True)
    return [_copiers.submit(_copy_part, *pair) for pair in pairs]


def _finish_copy(parts: list[Future[None]]) -> None:
    for part in wait(parts).done:
        part.result()


def _pieces(x: Tensor) -> Iterator[tuple[int, Tensor]]:
    step = _PIECE_BYTES // x.dtype.itemsize
    for start in range(0, x.numel(), step):
        yield start, strided(x, (min(step, x.numel() - start),), (1,), start)


@contextmanager
def _timed(counter: str) -> Iterator[None]:
    """Adds the time inside to a counter, less what other counters took of it."""
    totals = runtime.current().counters
    started = time.perf_counter() - totals.compile - totals.allocation - totals.waiting
    yield
    spent = time.perf_counter() - totals.compile - totals.allocation - totals.waiting - started
    setattr(totals, counter, getattr(totals, counter) + spent)
