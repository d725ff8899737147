"""The sizes of one convolution, and what its methods share. Autograd sees none of it; images have four axes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from gpulab import dtypes
from gpulab.arithmetic import ceil_div
from gpulab.dtypes import DType
from gpulab.ops.matmul.precision import matrix_form
from gpulab.ops.reductions import reduce
from gpulab.ops.shapes import reshaped
from gpulab.ops.windows import Axis, axis_defines, in_blocks
from gpulab.runtime import device as runtime
from gpulab.tensors.tensor import Tensor, allocate, permuted
from gpulab.tuning.chooser import Choice, Tunable


class Geometry(NamedTuple):
    """`channels` and `filters` are those of one group. `half` and `in_parts` are as in a `Gemm`."""

    images: int
    groups: int
    channels: int
    filters: int
    size: tuple[int, ...]
    out_size: tuple[int, ...]
    axes: tuple[Axis, ...]
    half: DType | None
    in_parts: bool
    channels_last: bool

    @classmethod
    def of(
        cls,
        x: Tensor,
        other: Tensor,
        filters: int,
        out_size: Sequence[int],
        groups: int,
        axes: Sequence[Axis],
        channels_last: bool,
    ) -> Geometry:
        """For a GEMM of the images x with another operand, and `filters` in all."""
        counts = x.shape[0], groups, x.shape[1] // groups, filters // groups
        types = matrix_form("convolution" if channels_last else None, x.dtype, other.dtype)
        return cls(*counts, x.shape[2:], tuple(out_size), tuple(axes), *types, channels_last)

    @property
    def taps(self) -> int:
        return self.axes[0].kernel * self.axes[1].kernel

    @property
    def patch_size(self) -> int:
        """The weights of one filter, and so the rows of the im2col matrix."""
        return self.channels * self.taps

    @property
    def pixels(self) -> int:
        return self.images * math.prod(self.out_size)

    @property
    def flops(self) -> int:
        return 2 * self.groups * self.filters * self.patch_size * self.pixels

    @property
    def is_even(self) -> bool:
        return all(size % 2 == 0 for size in self.out_size)

    @property
    def is_depthwise(self) -> bool:
        return self.channels == self.filters == 1

    @property
    def is_padded(self) -> bool:
        """Whether any window passes an edge of its image."""
        for axis, size, count in zip(self.axes, self.size, self.out_size, strict=True):
            first, last = sorted((axis.start, axis.start + (axis.kernel - 1) * axis.dilation))
            if first < 0 or last + (count - 1) * axis.stride >= size:
                return True
        return False

    def sizes(self) -> dict[str, Any]:
        """The constants that every shader takes."""
        (height, width), (out_height, out_width) = self.size, self.out_size
        return {
            "batches": self.groups,
            "M": self.filters,
            "images": self.images,
            "channels": self.channels,
            "height": height,
            "width": width,
            "out_height": out_height,
            "out_width": out_width,
            "block_rows": ceil_div(out_height, 2),
            "block_columns": ceil_div(out_width, 2),
            **axis_defines(self.axes),
        }

    def window_corner(self) -> dict[str, int]:
        """The top left of the first window, even if the filter is flipped."""
        top, left = (axis.start + min(0, (axis.kernel - 1) * axis.dilation) for axis in self.axes)
        return {"top": top, "left": left}

    def im2col(self, blocks: bool) -> dict[str, Any]:
        """The arguments of a shader that includes `conv/windows.glsl`."""
        return self.sizes() | {"RUN": math.gcd(self.out_size[1], 4), "BLOCKS": blocks}


class Problem(NamedTuple):
    """A convolution or, `for_weights`, the gradient of its weight."""

    geometry: Geometry
    for_weights: bool

    def __str__(self) -> str:
        (images, groups, channels, filters, (height, width), _, (down, across), *_), weights = self
        sizes = f"{images}x{groups * channels}x{height}x{width} to {groups * filters} channels"
        return f"{sizes}, {down.kernel}x{across.kernel}" + ", weight's gradient" * weights


class ConvolutionTunable(Tunable[Problem, Choice]):
    def flops(self, problem: Problem) -> int:
        return problem.geometry.flops


def by_filter(images: Tensor, blocks: bool) -> Tensor:
    """[image, filter..., y, x] as the matrix [filter..., pixel], whose pixels may go in blocks of 2 x 2."""
    last = images.ndim - 1
    matrix = permuted(images, (*range(1, last - 1), 0, last - 1, last))
    return in_blocks(matrix) if blocks else matrix


def channels_inside(weight: Tensor) -> Tensor:
    """[filter..., channel, y, x] as [filter..., y, x, channel]."""
    last = weight.ndim - 1
    return permuted(weight, (*range(last - 2), last - 1, last, last - 2))


def by_pixel(images: Tensor, groups: int) -> Tensor:
    """[image, channel, ..., y, x] as [image, y, x, group, ..., channel]."""
    count, channels, *rest = images.shape
    grouped, last = reshaped(images, (count, groups, channels // groups, *rest)), images.ndim
    return permuted(grouped, (0, last - 1, last, 1, *range(3, last - 1), 2))


def filters_for(out: Tensor, weight: Tensor) -> Tensor:
    """The weight as [group, ..., filter, y, x, channel], with its filters in the order of a result `by_pixel`."""
    weight = reshaped(weight, (out.shape[3], out.shape[-1], *out.shape[4:-1], *weight.shape[-3:]))
    last = weight.ndim - 1
    return channels_inside(permuted(weight, (0, *range(2, last - 2), 1, last - 2, last - 1, last)))


def split_evenly(k: int, wanted: int, step: int, result: Tensor) -> tuple[int, int]:
    """Split-K, about `wanted` ways: the number of splits, and `k_per_split`, which is a multiple of `step`."""
    most = runtime.current().info.binding_bytes // 2 // (4 * result.numel())
    k_per_split = ceil_div(k, max(1, min(wanted, most)) * step) * step
    return ceil_div(k, k_per_split), k_per_split


@contextmanager
def summed(name: str, count: int, *wholes: Tensor | None) -> Iterator[list[Any]]:
    """Room for `count` terms of each sum, which are added on leaving. A single term goes straight to its place."""
    terms = [x if x is None or count == 1 else allocate((count, *x.shape), dtypes.float32) for x in wholes]
    yield terms
    for term, whole in zip(terms, wholes, strict=True):
        if term is not None and whole is not None and count > 1:
            reduce("sum", term, [0], whole, f"{name}_sum")
