"""A table of layers that fits a narrow window by wrapping, with inline styles, which an untrusted notebook keeps."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from gpulab.inspect.text import shorten_path
from gpulab.notebook.html.theme import Markup, join, tag

_BY_WIDTH = Markup(
    "<style>@container (width < 680px) { .gl-view .gl-layers .gl-bar { display: none } } "
    "@container (width >= 680px) { .gl-view .gl-layers :is(th, td) "
    "{ padding: 3px 7px !important; font-size: 12px !important; max-width: 40em } }</style>"
)


def layer_table(
    header: Sequence[str], rows: Sequence[Sequence[object]], numeric: Collection[str], titles: Sequence[str]
) -> Markup:
    """The columns named in `numeric` are set to the right, and do not wrap. `titles` are the rows' tooltips."""
    styles = [
        "padding:3px;font-size:11px;"
        + ("text-align:right;white-space:nowrap" if name in numeric else "text-align:left;white-space:normal")
        for name in header
    ]

    def row(kind: str, cells: Sequence[object], title: str | None = None) -> Markup:
        return tag(
            "tr", *(tag(kind, cell, style=style) for cell, style in zip(cells, styles, strict=True)), title=title
        )

    body = (row("td", cells, title) for cells, title in zip(rows, titles, strict=True))
    table = tag("table", tag("thead", row("th", header)), tag("tbody", *body), style="width:100%;table-layout:auto")
    return join([_BY_WIDTH, tag("div", table, class_="gl-table gl-layers", style="overflow:auto")])


def short_name(path: str, width: int = 28) -> Markup | str:
    """A layer's name for a narrow column. If it is cut, the tooltip has the whole."""
    return path if len(path) <= width else tag("span", shorten_path(path, width), title=path)


def indented(*parts: object, depth: int) -> Markup:
    return tag("div", *parts, style=f"margin-left:{6 * depth}px")


def breakable(text: str, after: str) -> Markup:
    """Text that may also wrap after these characters, where a word follows."""
    first, *rest = re.split(rf"(?<=[{re.escape(after)}])(?=[^\d\s])", text)
    return join([first, *(join([Markup("<wbr>"), part]) for part in rest)])
