"""Heat maps and histograms as SVG. Zero is nearly transparent, so one picture suits light and dark themes."""

from __future__ import annotations

import base64
import functools
import math
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpulab.arithmetic import ceil_div
from gpulab.inspect.values.badges import ALARM_COLOURS
from gpulab.inspect.values.heatmaps import HeatMap
from gpulab.inspect.values.slicing import Slicing
from gpulab.inspect.values.statistics import Statistics, number
from gpulab.notebook.html import theme
from gpulab.notebook.html.theme import Markup, tag
from gpulab.notebook.html.trust import if_trusted, if_untrusted

LEFT, TOP = 40, 16  # room for the indices, in pixels
NUMBER_WIDTH, NUMBER_HEIGHT = 58, 17  # of the smallest cell that shows its value

_NEGATIVE, _POSITIVE = "#3b82f6", "#f0642d"
_ZERO = 125  # the palette has this many shades of each sign, then the three alarms, then nothing
_NOTHING = 2 * _ZERO + 4
_DECADES = 8  # of a logarithmic scale
_GAP, _FINEST, _COARSEST = 3, 3, 44
_RING, _MOST_RINGS = 9, 40


@dataclass(frozen=True)
class Scale:
    """From values to the palette. If they all have one sign, the palest shade is the one nearest to zero."""

    low: float
    high: float
    logarithmic: bool = False

    @classmethod
    def of(cls, values: np.ndarray, logarithmic: bool = False) -> Scale:
        finite = values[np.isfinite(values)]
        return cls(finite.min(), finite.max(), logarithmic) if finite.size else cls(0, 0, logarithmic)

    def shades(self, values: np.ndarray) -> np.ndarray:
        peak, floor = max(-self.low, self.high), max(self.low, -self.high, 0)
        with np.errstate(all="ignore"):
            if self.logarithmic:
                strength = 1 + np.log10(np.abs(values) / peak) / _DECADES
            else:
                strength = (np.abs(values) - floor) / (peak - floor) if peak > floor else np.full(values.shape, 0.5)
            finite = _ZERO + np.rint(_ZERO * np.sign(values) * np.nan_to_num(strength).clip(0, 1))
        alarms = [np.isnan(values), values == np.inf, values == -np.inf]
        return np.select(alarms, range(2 * _ZERO + 1, _NOTHING), finite).astype(np.uint8)


@dataclass(frozen=True)
class Mosaic:
    """Where the pictures of a grid lie, in pixels: `across` to a line, each of rows by columns cells."""

    tiles: int
    across: int
    rows: int
    columns: int
    cell_width: int
    cell_height: int

    @staticmethod
    def room(slicing: Slicing, width: int, height: int) -> tuple[int, int, int]:
        """How many pictures go on a line, and the most rows and columns of cells that each then has room for."""
        tiles, rows, columns = (
            math.prod(slicing.grid),
            *(slicing.plane_axis(role).length for role in ("rows", "columns")),
        )

        def each(across: int) -> tuple[int, int]:
            return (height + _GAP) // ceil_div(tiles, across) - _GAP, (width - LEFT + _GAP) // across - _GAP

        def cell(across: int) -> float:
            return min(each(across)[0] / max(rows, 1), each(across)[1] / max(columns, 1), _COARSEST)

        across = max(range(tiles, 0, -1), key=lambda n: cell(n) * (1 if tiles % n else 1.25), default=1)  # full lines
        if len(slicing.grid) > 1 and tiles and cell(slicing.grid[-1]) >= min(cell(across) / 2, _FINEST):
            across = slicing.grid[-1]
        high, wide = each(across) if tiles else (1, 1)
        return across, max(high // _FINEST, 1), max(wide // _FINEST, 1)

    @classmethod
    def of(cls, heat_map: HeatMap, across: int, width: int, height: int) -> Mosaic:
        *grid, rows, columns = heat_map.mean.shape
        tiles = math.prod(grid)
        wide = max(((width - LEFT + _GAP) // across - _GAP) // columns, 1)
        high = max(((height + _GAP) // ceil_div(tiles, across) - _GAP) // rows, 1)
        if tiles == 1 and heat_map.block == (1, 1) and wide >= NUMBER_WIDTH and high >= NUMBER_HEIGHT:
            return cls(1, 1, rows, columns, min(wide, 84), min(high, 30))
        side = min(wide, high, _COARSEST)
        if tiles == 1:  # a lone picture that would be a sliver is stretched
            wide, high = min(wide, max(side, 256 // columns)), min(high, max(side, min(96 // rows, _COARSEST)))
            return cls(1, 1, rows, columns, wide, high)
        return cls(tiles, across, rows, columns, side, side)

    @property
    def shows_numbers(self) -> bool:
        return self.cell_width >= NUMBER_WIDTH and self.cell_height >= NUMBER_HEIGHT and self.tiles == 1

    @property
    def pitch(self) -> tuple[int, int]:
        return self.columns * self.cell_width + _GAP, self.rows * self.cell_height + _GAP

    @property
    def size(self) -> tuple[int, int]:
        return self.across * self.pitch[0] - _GAP, ceil_div(self.tiles, self.across) * self.pitch[1] - _GAP

    def corner(self, tile: int, row: int, column: int) -> tuple[int, int]:
        line, place = divmod(int(tile), self.across)
        x, y = place * self.pitch[0] + column * self.cell_width, line * self.pitch[1] + row * self.cell_height
        return LEFT + int(x), TOP + int(y)

    def cell_at(self, x: float, y: float) -> tuple[int, int, int]:
        """The tile, row and column nearest to a point of the picture."""
        place, across = divmod(int(np.clip(x - LEFT, 0, self.size[0] - 1)), self.pitch[0])
        line, down = divmod(int(np.clip(y - TOP, 0, self.size[1] - 1)), self.pitch[1])
        row, column = min(down // self.cell_height, self.rows - 1), min(across // self.cell_width, self.columns - 1)
        return min(line * self.across + place, self.tiles - 1), row, column


def heat_picture(
    values: np.ndarray,
    block: tuple[int, int],
    slicing: Slicing,
    mosaic: Mosaic,
    scale: Scale,
    pointed: tuple[int, int, int] | None = None,
    integers: bool = False,
    **attributes: object,
) -> Markup:
    """`values` has an entry for each cell, which stands for a `block` of the elements in `slicing`."""
    values = values.reshape(mosaic.tiles, mosaic.rows, mosaic.columns)
    (width, height), cell = mosaic.size, {"width": mosaic.cell_width, "height": mosaic.cell_height}
    cells = scale.shades(values).repeat(mosaic.cell_height, 1).repeat(mosaic.cell_width, 2)
    if mosaic.shows_numbers:
        cells[:, mosaic.cell_height - 1 :: mosaic.cell_height] = _NOTHING
        cells[:, :, mosaic.cell_width - 1 :: mosaic.cell_width] = _NOTHING
    padding = (0, -mosaic.tiles % mosaic.across), (0, _GAP), (0, _GAP)
    lines = np.pad(cells, padding, constant_values=_NOTHING).reshape(-1, mosaic.across, *mosaic.pitch[::-1])
    pixels = lines.transpose(0, 2, 1, 3).reshape(height + _GAP, width + _GAP)[:height, :width]
    png = png_address(pixels)
    parts = [
        tag("image", href=png, x=LEFT, y=TOP, width=width, height=height),
        *_indices(slicing, mosaic, block),
    ]

    broken = np.argwhere(~np.isfinite(values))
    if mosaic.shows_numbers:
        for place, value in np.ndenumerate(values):
            x, y = _middle(mosaic, place)
            text = _short(int(value) if integers else value, (mosaic.cell_width - 8) // 7)
            parts.append(tag("text", text, x=x, y=y + 3.5, class_="gl-value" if math.isfinite(value) else "gl-alarm"))
    elif len(broken) <= _MOST_RINGS and max(cell.values()) < 16:  # a lone cell of three pixels would be missed
        parts += _rings(values, broken, mosaic)
    if pointed is not None:
        x, y = mosaic.corner(*pointed)
        parts.append(tag("rect", x=x - 0.5, y=y - 0.5, class_="gl-pointed", **cell))
    picture = svg(LEFT + width + 2, TOP + height + 2, *parts, class_="gl-picture", **attributes)
    return theme.join([picture, if_untrusted(tag("img", src=png, alt="The heat map"))])


def _rings(values: np.ndarray, broken: np.ndarray, mosaic: Mosaic) -> Iterator[Markup]:
    """One ring for each cluster of non-finite cells."""
    seen: list[tuple[float, float]] = []
    for place in map(tuple, broken):
        x, y = _middle(mosaic, place)
        if all(math.dist((x, y), other) > 2 * _RING for other in seen):
            for stroke, thickness in (("#000", 4.5), (ALARM_COLOURS[number(float(values[place]))], 2.5)):
                yield tag("circle", cx=x, cy=y, r=_RING, stroke=stroke, stroke_width=thickness, fill="none")
        seen.append((x, y))


def _middle(mosaic: Mosaic, place: tuple[int, ...]) -> tuple[float, float]:
    x, y = mosaic.corner(*place)
    return x + mosaic.cell_width / 2, y + mosaic.cell_height / 2


def _short(value: float, letters: int) -> str:
    """The most exact text that fits."""
    texts = [number(value), *(number(float(value), digits) for digits in range(6, 0, -1))][not isinstance(value, int) :]
    return next((text for text in texts if len(text) <= letters), texts[-1])


def _indices(slicing: Slicing, mosaic: Mosaic, block: tuple[int, int]) -> Iterator[Markup]:
    """Along the top and the left: those of the elements for one picture, and those of the pictures for a grid."""
    if mosaic.tiles == 1:
        rows, columns = slicing.plane_axis("rows"), slicing.plane_axis("columns")
        down = range(rows.start, rows.stop, block[0]) if slicing.having("rows") else range(0)
        across, pitch = range(columns.start, columns.stop, block[1]), (mosaic.cell_width, mosaic.cell_height)
    else:
        *outer, inner = (slicing.axes[axis] for axis in slicing.having("grid"))
        pitch = mosaic.pitch
        if len(outer) == 1 and mosaic.across == inner.length:
            down, across = range(outer[0].start, outer[0].stop), range(inner.start, inner.stop)
        else:
            down = range(0) if outer else range(inner.start, inner.stop, mosaic.across)
            across = range(0) if outer else range(inner.start, inner.start + mosaic.across)
    for i in range(0, len(across), _stride(pitch[0], 10 + 7 * len(str(across.stop)))):
        yield tag("text", across[i], x=LEFT + (i + 0.5) * pitch[0], y=TOP - 5, class_="gl-index")
    for i in range(0, len(down), _stride(pitch[1], 16)):
        yield tag("text", down[i], x=LEFT - 5, y=TOP + (i + 0.5) * pitch[1] + 3.5, class_="gl-index gl-end")


def _stride(pitch: int, room: int) -> int:
    return 1 if pitch >= room else 2 ** math.ceil(math.log2(1.5 * room / pitch))


def histogram_picture(found: Statistics, scale: Scale, width: int, height: int = 44) -> Markup:
    """The histogram over a strip of the heat map's colours, to which it is also the key."""
    if not found.has_spread:
        return Markup()
    counts, width = np.array(found.histogram, float), width - LEFT
    tops = np.log1p(counts) if scale.logarithmic else counts
    # A spike, such as ReLU's zeros, would flatten all the rest. It is cut short, and marked so.
    ceiling, step = min(tops.max(), 4 * np.sort(tops)[-2]), width / len(counts)
    spike = {"x": f"{LEFT + (tops.argmax() + 0.5) * step:.1f}", "y": 15} if ceiling < tops.max() else None
    tops = np.maximum(height * np.minimum(tops / ceiling, 1), 1.5 * (counts > 0))
    bars = []
    for i in np.flatnonzero(counts).tolist():
        start = found.minimum + i * found.bin_width
        about = tag("title", f"{found.histogram[i]:,} from {number(start)} to {number(start + found.bin_width)}")
        box = {"x": LEFT + i * step, "y": height - tops[i], "width": step - 0.6, "height": tops[i]}
        bars.append(tag("rect", about, **{name: f"{value:.1f}" for name, value in box.items()}))
    strip = png_address(scale.shades(np.linspace(found.minimum, found.maximum, 256))[None])
    parts = [
        tag("g", *bars, class_="gl-bins"),
        tag("image", href=strip, x=LEFT, y=height + 2, width=width, height=7, preserveAspectRatio="none"),
        tag("text", number(found.minimum), x=LEFT, y=height + 21, class_="gl-index gl-start"),
        tag("text", number(found.maximum), x=LEFT + width, y=height + 21, class_="gl-index gl-end"),
    ]
    if spike:
        parts.append(tag("text", "≈", class_="gl-cut", **spike))
    if 56 < (zero := -found.minimum / (found.maximum - found.minimum) * width) < width - 56:
        parts.append(tag("text", 0, x=f"{LEFT + zero:.1f}", y=height + 21, class_="gl-index"))
    span = if_untrusted(f"From {number(found.minimum)} to {number(found.maximum)}; blue is below zero, orange above.")
    return theme.join([svg(LEFT + width, height + 24, *parts, class_="gl-histogram"), span])


def course_picture(course: dict[int, Statistics], color: str, width: int = 64, height: int = 20) -> Markup:
    """A distribution by step: its median, inside bands that hold the middle half and nine tenths of it."""
    levels = np.array([[each.quantile(share) for each in course.values()] for share in (0.05, 0.25, 0.5, 0.75, 0.95)])
    steps, levels = np.array(list(course))[np.isfinite(levels[0])], levels[:, np.isfinite(levels[0])]
    if levels.shape[1] < 2:
        return Markup()
    heights = np.rint(98 - 96 * (levels - levels.min()) / (np.ptp(levels) or 1)).astype(int)
    places = np.rint(99 * (steps - steps[0]) / np.ptp(steps)).astype(int)
    lines = [[f"{x},{y}" for x, y in zip(places, level, strict=True)] for level in heights]
    bands = (tag("polygon", points=" ".join(lines[i] + lines[4 - i][::-1]), fill=color, opacity=0.3) for i in (0, 1))
    median = tag("polyline", points=" ".join(lines[2]), fill="none", stroke=color, vector_effect="non-scaling-stroke")
    box = {"viewBox": "0 0 99 100", "preserveAspectRatio": "none", "class_": "gl-course"}
    about = tag("title", "The distribution over training, with its median")
    return if_trusted(tag("svg", about, *bands, median, width=width, height=height, **box))


def svg(width: int, height: int, *parts: Markup, **attributes: object) -> Markup:
    return if_trusted(tag("svg", *parts, width=width, height=height, viewBox=f"0 0 {width} {height}", **attributes))


@functools.cache
def _palette() -> np.ndarray:
    def rgb(colour: str) -> np.ndarray:
        return np.frombuffer(bytes.fromhex(colour[1:]), np.uint8)

    level = np.linspace(-1, 1, 2 * _ZERO + 1)[:, None]
    ink, wash = np.abs(level) ** 0.85, 0.12  # the colour is laid over a faint grey, which shows where a picture is
    alpha = ink + wash * (1 - ink)
    shades = (ink * np.where(level < 0, rgb(_NEGATIVE), rgb(_POSITIVE)) + (alpha - ink) * rgb(theme.GREY)) / alpha
    alarms = [[*rgb(colour), 255] for colour in ALARM_COLOURS.values()]
    return np.rint([*np.hstack([shades, 255 * alpha]), *alarms, [0, 0, 0, 0]]).astype(np.uint8)


def png_address(pixels: np.ndarray) -> str:
    """Indices into the palette, as the address of an image."""
    chunks = {
        b"IHDR": struct.pack(">II5B", *pixels.shape[::-1], 8, 3, 0, 0, 0),
        b"PLTE": _palette()[:, :3].tobytes(),
        b"tRNS": _palette()[:, 3].tobytes(),
        b"IDAT": zlib.compress(np.pad(pixels, ((0, 0), (1, 0))).tobytes()),  # each line starts with its filter: none
        b"IEND": b"",
    }
    packed = (struct.pack(">I", len(v)) + k + v + struct.pack(">I", zlib.crc32(k + v)) for k, v in chunks.items())
    return "data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n" + b"".join(packed)).decode()
