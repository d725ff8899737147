"""The device's fault word, by which a shader reports a bad value. See `shaders_glsl/include/fault.glsl`."""

from __future__ import annotations

import functools
from collections.abc import Callable

from gpulab import dtypes
from gpulab.runtime.per_device import PerDevice
from gpulab.tensors.mapping import fill
from gpulab.tensors.tensor import Tensor, allocate

_sites: list[Callable[[int, int], Exception]] = []


@PerDevice
def word() -> Tensor:
    """Four integers: the site of the first fault, or 0, and two details."""
    return fill(allocate((4,), dtypes.int32), 0)


def add_site(make_error: Callable[[int, int], Exception]) -> int:
    """The number for a shader to put in the word, so that the host raises `make_error` of the two details."""
    _sites.append(make_error)
    return len(_sites)


@functools.cache
def index_site(op: str) -> int:
    def make_error(index: int, bound: int) -> IndexError:
        saturated = index in dtypes.limits(dtypes.int32)  # as int64 indices do
        beyond = " (it may be further out)" if saturated else ""
        return IndexError(f"{op}: index {index} is out of range for size {bound}{beyond}")

    return add_site(make_error)


def raise_if_set(site: int, first: int, second: int) -> None:
    """Takes the word's contents. Raising clears it, so the session can go on."""
    if site:
        fill(word(), 0)
        raise _sites[site - 1](first, second)
