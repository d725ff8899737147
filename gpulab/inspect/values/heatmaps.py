"""Shrinks a tensor to what a screen can show, and reads single elements down to their bits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from gpulab import dtypes
from gpulab.arithmetic import ceil_div
from gpulab.inspect.values.statistics import looking, number, pieces
from gpulab.tensors.launch import launch, team_launch
from gpulab.tensors.tensor import Shape, Tensor, allocate, strided
from gpulab.tensors.transfer import Download, download

_MOST_IN_BLOCK = 1 << 18  # for one team in one dispatch, which keeps its loop short and its counts exact
_SHADES = " .:-=+*#%@"


@dataclass(frozen=True)
class HeatMap:
    """Each cell stands for a `block` of neighbours along the last two axes; leading axes are kept.

    `minimum`, `maximum` and `mean` are of a block's finite values, and NaN if it has none. `integers` has the
    exact values, if each cell is one whole number: floats stop at 2**53.
    """

    block: tuple[int, int]
    minimum: np.ndarray
    maximum: np.ndarray
    mean: np.ndarray
    nans: np.ndarray
    positive_infinities: np.ndarray
    negative_infinities: np.ndarray
    integers: np.ndarray | None = None

    @property
    def extreme(self) -> np.ndarray:
        """Each block's finite value that is furthest from zero."""
        return np.where(-self.minimum > self.maximum, self.minimum, self.maximum)

    def marked(self, values: np.ndarray) -> np.ndarray:
        """The values, but NaN or infinite wherever a block holds even one such element."""
        kinds = [self.nans > 0, self.positive_infinities > 0, self.negative_infinities > 0]
        return np.select(kinds, [np.nan, np.inf, -np.inf], values)

    @property
    def elements(self) -> np.ndarray:
        """The values themselves, where each cell is one element."""
        return self.marked(self.minimum) if self.integers is None else self.integers

    def __str__(self) -> str:
        """Magnitudes as shades, with N for NaN and I for an infinity."""
        sizes = np.abs(self.marked(self.extreme))
        top = sizes[np.isfinite(sizes)].max(initial=0) or 1.0

        def shade(size: float) -> str:
            return "N" if math.isnan(size) else "I" if math.isinf(size) else _SHADES[math.ceil(size / top * 9)]

        planes = sizes.reshape(math.prod(sizes.shape[:-2]), *sizes.shape[-2:])
        return "\n\n".join("\n".join("".join(map(shade, row)) for row in plane) for plane in planes)


def heat_map(x: Tensor, rows: int = 32, columns: int = 96) -> HeatMap:
    """x with its last two axes shrunk on the device to at most `rows` by `columns` cells."""
    if rows < 1 or columns < 1:
        raise ValueError(f"heat_map: needs at least one cell, got {rows} by {columns}")
    missing = max(2 - x.ndim, 0)
    x = strided(x, (1,) * missing + x.shape, (0,) * missing + x.strides)
    height, width = max(ceil_div(x.shape[-2], rows), 1), max(ceil_div(x.shape[-1], columns), 1)
    cells = np.zeros((*x.shape[:-2], ceil_div(x.shape[-2], height), ceil_div(x.shape[-1], width), 8))
    cells[..., :2] = np.inf, -np.inf
    with looking("drawing a tensor"):
        waiting = []
        for starts, piece in pieces(x, _MOST_IN_BLOCK if height * width > _MOST_IN_BLOCK else 1 << 28):
            (row, top), (column, left) = divmod(starts[-2], height), divmod(starts[-1], width)
            shrunk = _shrink(piece, top, left, height, width)
            corner = (*starts[:-2], row, column, 0)
            place = tuple(slice(start, start + size) for start, size in zip(corner, shrunk.shape, strict=True))
            waiting.append((cells[place], Download(shrunk)))
        for target, pending in waiting:
            part = pending.result()
            target[..., 0] = np.minimum(target[..., 0], part[..., 0])
            target[..., 1] = np.maximum(target[..., 1], part[..., 1])
            target[..., 2:] += part[..., 2:]
    lowest, highest, shares, finite, *counts = np.moveaxis(cells[..., :7], -1, 0)
    mean = shares * (height * width) / np.maximum(finite, 1)
    integers = None
    if height == width == 1 and x.numel():  # the shader's floats would round large integers and flush denormals
        with looking("drawing a tensor"):
            stored = download(x)
        lowest = highest = mean = stored.astype(np.float64)
        integers = None if x.dtype.is_floating_point else stored.astype(np.int64)
    lowest, highest, mean = [np.where(finite > 0, values, np.nan) for values in (lowest, highest, mean)]
    nans, above, below = (count.astype(np.int64) for count in counts)
    return HeatMap((height, width), lowest, highest, mean, nans, above, below, integers)


def _shrink(x: Tensor, top: int, left: int, height: int, width: int) -> Tensor:
    *outer, rows, columns = x.shape
    down, across = ceil_div(top + rows, height), ceil_div(left + columns, width)
    cells = allocate((*outer, down, across, 8), dtypes.float32)
    groups, defines = team_launch(cells.numel() // 8, min(height, rows) * min(width, columns))
    launch(
        "inspect/cells",
        "heat map",
        (groups,),
        x=x,
        cells=cells,
        planes=math.prod(outer),
        rows=rows,
        columns=columns,
        top=top,
        left=left,
        height=height,
        width=width,
        down=down,
        across=across,
        **defines,
    )
    return cells


@dataclass(frozen=True)
class Element:
    """One stored value. `fields` are its bits: sign, exponent and fraction for a float, and otherwise one run."""

    index: Shape
    value: float
    bits: int
    fields: tuple[str, ...]

    @property
    def hex(self) -> str:
        return f"0x{self.bits:0{len(''.join(self.fields)) // 4}X}"

    @property
    def exact(self) -> str:
        """Enough digits to tell it from every other float32."""
        return number(self.value, 9)

    def __str__(self) -> str:
        return f"{list(self.index)} = {self.exact}  {self.hex}  {' '.join(self.fields)}"


def element(x: Tensor, index: Sequence[int]) -> Element:
    """The element at an index, with the very bits that lie in memory."""
    if len(index) != x.ndim or not all(-size <= i < size for i, size in zip(index, x.shape, strict=False)):
        raise IndexError(f"element: there is no index {tuple(index)} in shape {x.shape}")
    index = tuple(int(i) % size for i, size in zip(index, x.shape, strict=True))
    size = x.dtype.itemsize
    byte = size * (x.offset + sum(i * stride for i, stride in zip(index, x.strides, strict=True)))
    with looking("reading a tensor"):  # as whole words, because a conversion would lose a NaN's payload
        word = download(Tensor(x.storage, dtypes.int32, (max(size // 4, 1),), (1,), byte // 4)).tobytes()
    stored = word[byte % 4 : byte % 4 + size]
    bits = int.from_bytes(stored, "little")
    digits = f"{bits:0{8 * size}b}"
    value = np.frombuffer(stored, x.dtype.numpy)[0].item()
    if not x.dtype.is_floating_point:
        return Element(index, value, bits, (digits,))
    end = 1 + ml_dtypes.finfo(x.dtype.numpy).nexp
    return Element(index, value, bits, (digits[0], digits[1:end], digits[end:]))


def worst_index(x: Tensor) -> Shape:
    """Where x's first NaN is; failing that its first infinity, or its value furthest from zero."""
    with looking("searching a tensor"):
        if x.dtype.is_integer:  # floats would not tell large neighbours apart
            position = (x.argmin() if -x.amin().item() > x.amax().item() else x.argmax()).item()
        else:
            position = x.detach().float().abs().argmax().item()
    return tuple(int(i) for i in np.unravel_index(position, x.shape))
