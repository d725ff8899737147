"""Pictures of which thread touches which element. A thread's hue is its lane, and its shade its subgroup."""

from __future__ import annotations

import base64
import colorsys
import gzip
import json

import numpy as np
from plotly.utils import image_array_to_data_uri

from gpulab.arithmetic import ceil_div
from gpulab.kernels.tracing.report import Array
from gpulab.notebook.html.theme import Markup, tag

_MOST_ROWS, _MOST_COLUMNS = 64, 128
_WRAP = 32  # elements in a row of the picture, for an array that has no rows
_ROOM = 256  # pixels, along each side
_UNTOUCHED = (128, 128, 128, 36)


def thread_colors(threads: int, subgroup_size: int) -> np.ndarray:
    """RGBA for each thread, and last for an element that none touches."""
    lanes, last = min(threads, subgroup_size), max(ceil_div(threads, subgroup_size) - 1, 1)
    shades = [(0.8 * (t % lanes) / lanes, 0.68 - 0.34 * (t // lanes) / last, 0.72) for t in range(threads)]
    return np.array([*([*(255 * x for x in colorsys.hls_to_rgb(*each)), 255] for each in shades), _UNTOUCHED], np.uint8)


def key_map(colors: np.ndarray, subgroup_size: int) -> Markup:
    """The workgroup, a subgroup to a row."""
    threads = len(colors) - 1
    lanes = min(threads, subgroup_size)
    cells = np.pad(np.arange(threads), (0, -threads % lanes), constant_values=-1).reshape(-1, lanes)
    return _picture(cells, colors, "threads", "a subgroup to a row", {})


def element_map(
    title: str, array: Array, element: np.ndarray, thread: np.ndarray, colors: np.ndarray, frame: np.ndarray
) -> Markup:
    """The part of the array that is touched. An element that several threads touch has the first one's colour.

    It takes in the elements of `frame` too, if there is room, so that the pictures of several steps line up.
    """
    element, thread = np.divmod(np.unique(element * len(colors) + thread), len(colors))
    element, first, sharers = np.unique(element, return_index=True, return_counts=True)
    has_rows = array.columns > 1 and (array.columns <= _MOST_COLUMNS or np.ptp(element // array.columns) > 0)
    width = array.columns if has_rows else min(_WRAP, array.elements)
    row, column = np.divmod(element, width)
    frame_row, frame_column = np.divmod(frame, width)
    rows, columns = _shown(row, frame_row, _MOST_ROWS), _shown(column, frame_column, _MOST_COLUMNS)
    if not has_rows and rows.size > 1:
        columns = np.arange(width)
    inside = np.isin(row, rows) & np.isin(column, columns)
    cells, counts = np.full((2, rows.size, columns.size), -1)
    places = np.searchsorted(rows, row[inside]), np.searchsorted(columns, column[inside])
    cells[places], counts[places] = thread[first][inside], sharers[inside]

    extent = f"{_span('row', rows)}, {_span('column', columns)}"
    facts = [extent if has_rows else f"{_span('element', element[inside])}, {width} to a row"]
    facts += ["without the gaps"] * any(np.ptp(axis) >= axis.size for axis in (rows, columns))
    facts += [f"up to {sharers.max()} threads each"] * bool(sharers.max() > 1)
    facts += [f"{(~inside).sum():,} more not drawn"] * (not inside.all())
    about = {"name": array.name, "wrap": 0 if has_rows else width, "counts": counts.tolist()}
    return _picture(
        cells, colors, title, ", ".join(facts), about | {"rows": rows.tolist(), "columns": columns.tolist()}
    )


def _shown(touched: np.ndarray, frame: np.ndarray, most: int) -> np.ndarray:
    """All rows or columns from the first to the last, with the frame's or without, if they fit; or those touched."""
    for ends in (np.concatenate([touched, frame]), touched):
        if np.ptp(ends) < most:
            return np.arange(ends.min(), ends.max() + 1)
    return np.unique(touched)[:most]


def _span(noun: str, axis: np.ndarray) -> str:
    return f"{noun}s {axis[0]}–{axis[-1]}" if axis.size > 1 else f"{noun} {axis[0]}"


def _picture(cells: np.ndarray, colors: np.ndarray, title: str, caption: str, about: dict[str, object]) -> Markup:
    """An image, which an untrusted notebook keeps too. `trace.js` says what is under the pointer."""
    side = int(np.clip(_ROOM // max(cells.shape), 6 if max(cells.shape) <= _MOST_ROWS else 3, 16))
    pixels = colors[cells].repeat(side, 0).repeat(side, 1)
    if side > 4:
        pixels[side - 1 :: side] = pixels[:, side - 1 :: side] = 0
    packed = base64.b64encode(gzip.compress(json.dumps(about | {"threads": cells.tolist()}).encode(), mtime=0))
    source = image_array_to_data_uri(pixels, backend="pypng", compression=9)
    image = tag("img", src=source, alt=f"{title}: {caption}", width=pixels.shape[1], data_cells=packed.decode())
    parts = tag("div", tag("b", title)), image, tag("div", caption, class_="gl-muted")
    style = f"display:inline-block;vertical-align:top;margin:0 14px 6px 0;width:{max(pixels.shape[1], 170)}px"
    return tag("div", *parts, class_="gl-map", style=style)
