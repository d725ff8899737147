"""Attention's weights as a map for each head, with the queries' tokens down the side and the keys' along the top."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator

import numpy as np

from gpulab.arithmetic import ceil_div
from gpulab.inspect.text import shorten
from gpulab.inspect.values.op_contents import OpContents
from gpulab.inspect.values.slicing import Slicing
from gpulab.inspect.values.statistics import number
from gpulab.notebook.html import pictures, theme
from gpulab.notebook.html.pictures import Scale
from gpulab.notebook.html.theme import Markup, tag
from gpulab.notebook.html.trust import if_untrusted

_LINE, _LETTER, _GAP = 10, 5.5, 8  # pixels; the first two suit the font in ops.css
_LONGEST_TOKEN, _WIDEST_OF_MANY, _LARGEST_CELL = 11, 200, 26
_MOST_TIPS = 400


class AttentionMaps:
    """Each cell stands for a `block` of the weights in `slicing`. It holds no tensor."""

    def __init__(self, contents: OpContents, slicing: Slicing, block: tuple[int, int], width: int) -> None:
        *outer, rows, columns = slicing.axes
        given = contents.tokens(outer[0].start if len(outer) > 1 else 0, rows.size, columns.size)
        self.lacks_tokens = contents.has_tokens and None in given
        self._queries, self._keys = (
            [_visible(names[i]) if names else str(i) for i in range(axis.start, axis.stop, step)]
            for names, axis, step in zip(given, (rows, columns), block, strict=True)
        )
        self._heads = range(outer[-1].start, outer[-1].stop) if outer else range(1)
        self._title = "head {}" if len(outer) > 1 else "[{}]" if outer else ""  # one axis may be heads or examples
        self._left, self._top = _room(self._queries), _room(self._keys)
        free, count = width - self._left, len(self._keys)
        self._is_alone = len(self._heads) == 1
        side = free if self._is_alone else min(free, _WIDEST_OF_MANY)
        self._cell = int(np.clip(side // max(count, len(self._queries)), 1, _LARGEST_CELL if self._is_alone else 12))
        self._across = max(free // (max(count * self._cell, 48) + _GAP), 1)
        self._has_tips = self._is_alone and block == (1, 1)

    @staticmethod
    def suits(slicing: Slicing) -> bool:
        """Whether the controls have left the axes in their roles."""
        roles = [axis.role for axis in slicing.axes]
        return roles[-2:] == ["rows", "columns"] and "grid" not in roles[:-3]

    def html(self, values: np.ndarray, scale: Scale) -> Markup:
        planes = values.reshape(len(self._heads), len(self._queries), len(self._keys))
        maps = [
            self._map(head, plane, scale, 0 if i % self._across else self._left)
            for i, (head, plane) in enumerate(zip(self._heads, planes, strict=True))
        ]
        lines = (maps[first : first + self._across] for first in range(0, len(maps), self._across))
        return theme.join(tag("div", *line, class_="gl-heads") for line in lines)

    def _map(self, head: int, plane: np.ndarray, scale: Scale, left: int) -> Markup:
        cell, top, title = self._cell, self._top, self._title.format(head)
        height, width = (cell * size for size in plane.shape)
        png = pictures.png_address(scale.shades(plane).repeat(cell, 0).repeat(cell, 1))
        parts = [tag("image", href=png, x=left, y=top, width=width, height=height)]
        for i in range(0, len(self._queries) if left else 0, step := ceil_div(_LINE, cell)):
            parts.append(tag("text", self._queries[i], x=left - 4, y=top + (i + 0.5) * cell + 3, class_="gl-end"))
        for i in range(0, len(self._keys), step):
            turned = f"translate({left + max((i + 0.5) * cell, 5) + 3} {top - 4}) rotate(-90)"
            parts.append(tag("text", self._keys[i], transform=turned))
        parts += self._tips(plane, left) if self._has_tips else ()
        picture = pictures.svg(left + width + _GAP, top + height + 4, *parts, class_="gl-attention")
        heading = tag("span", title, style=f"margin-left:{left}px")
        whole = heading, picture, if_untrusted(tag("img", src=png, alt=f"The weights of {title}"))
        return tag("div", *whole) if self._is_alone else tag("button", *whole, data_do="head", value=head)

    def _tips(self, plane: np.ndarray, left: int) -> Iterator[Markup]:
        """The largest weights say what they are under the pointer, in a saved notebook too."""
        cell, largest = self._cell, np.argsort(-np.abs(plane), axis=None)[:_MOST_TIPS]
        for row, column in zip(*np.unravel_index(largest, plane.shape), strict=True):
            if weight := float(plane[row, column]):
                text = tag("title", f"{self._queries[row]} → {self._keys[column]}: {number(weight)}")
                yield tag("rect", text, x=left + column * cell, y=self._top + row * cell, width=cell, height=cell)


def _visible(token: str) -> str:
    shown = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in token).strip()
    return shorten(shown or "␣", _LONGEST_TOKEN)


def _room(labels: list[str]) -> int:
    longest = max(sum(1 + (unicodedata.east_asian_width(letter) in "WF") for letter in label) for label in labels)
    return round(longest * _LETTER) + 6
