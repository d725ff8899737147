"""The one look of every view, in light and dark themes, and the pieces of HTML that views are made of.

Backgrounds are transparent and colours are of middling lightness, so a saved figure suits either theme. Every helper
escapes the text that it is given; only `Markup` passes as it is.
"""

from __future__ import annotations

import html
import json
import re
import uuid
from collections.abc import Collection, Iterable, Mapping, Sequence
from importlib import resources
from typing import Any

import plotly.graph_objects as go
from IPython import get_ipython
from IPython.display import display
from markupsafe import Markup, escape

from gpulab.notebook.html import hosts

BLUE, ORANGE, GREEN, PURPLE, TEAL, PINK = COLORS = ("#3b82f6", "#ea8a1e", "#22a565", "#a371f7", "#17a2b8", "#e0609f")
RED, GREY, GRID = "#e5484d", "#78808b", "rgba(128,128,128,0.18)"
PHASE_COLORS = {"forward": BLUE, "backward": ORANGE, "optimizer": GREEN, "transfer": PURPLE}
# Not "responsive": JupyterLab resizes its outputs itself, and such a figure collapses when the theme is switched.
CONFIG = {"displaylogo": False, "modeBarButtons": [["toImage", "zoom2d", "pan2d", "resetScale2d"]]}
NARROWEST_PLOT = 400  # pixels between a figure's margins in a window of 600, which every layout must suit

_AXIS = {"gridcolor": GRID, "linecolor": GRID, "zerolinecolor": GRID, "automargin": True, "title": {"standoff": 6}}
_AXIS |= {"ticklabelstandoff": 4}
TEMPLATE = {
    "layout": {
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "font": {"family": "system-ui, -apple-system, 'Segoe UI', Helvetica, sans-serif", "size": 12, "color": GREY},
        "colorway": COLORS,
        "margin": {"l": 50, "r": 30, "t": 36, "b": 40},
        "title": {"x": 0.0, "xref": "paper", "font": {"size": 13}},
        "legend": {"orientation": "h", "x": 0, "y": 1.0, "yanchor": "bottom"},
        "hoverlabel": {"bgcolor": "#24292f", "bordercolor": GREY, "font": {"color": "#f6f8fa"}, "align": "left"},
        "modebar": {"orientation": "v", "bgcolor": "rgba(0,0,0,0)", "color": GREY, "activecolor": BLUE}
        | {"remove": ["select", "lasso", "zoomin", "zoomout", "autoscale"]},  # VS Code ignores CONFIG
        "xaxis": _AXIS,
        "yaxis": _AXIS,
    }
}


def asset(name: str) -> str:
    """A style sheet or script from `assets/`."""
    return resources.files("gpulab.notebook").joinpath("assets", name).read_text(encoding="utf-8")


def style_sheet(name: str) -> Markup:
    return Markup("<style>" + re.sub(r"(?:\s|/\*.*?\*/)+", " ", asset(name)) + "</style>")


def script(*names: str) -> Markup:
    return Markup(f"<script>{''.join(map(asset, names))}</script>")


STYLE = style_sheet("theme.css")


def figure(data: Any = None, height: int = 300, **layout: Any) -> go.Figure:
    """A plotly figure in this look. Pass users' text through `label` first."""
    return go.Figure(data, go.Layout(template=TEMPLATE, height=height, **layout))


def unique_name() -> str:
    """Ties a figure to the HTML beside it."""
    return uuid.uuid4().hex


def label(text: object) -> str:
    """Text for a figure, where plotly would read tags, `%{...}` templates and `$` formulas."""
    return html.escape(str(text), quote=False).replace("%{", "&#37;{").replace("$", "&#36;")


def join(parts: Iterable[object]) -> Markup:
    return Markup().join(map(escape, parts))


def tag(name: str, *children: object, **attributes: object) -> Markup:
    """An element: `tag("td", text, class_="gl-number", data_row=3)`. An attribute of None is left out."""
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{pairs}>{join(children)}</{name}>")


def panel(*children: object, class_: str = "", **attributes: object) -> Markup:
    """The outermost element of a view, with the style sheet. MathJax leaves what is inside alone."""
    return tag("div", STYLE, *children, class_=f"gl-view tex2jax_ignore mathjax_ignore {class_}".strip(), **attributes)


def heading(title: object, remark: object = "") -> Markup:
    return tag("div", tag("b", title), " ", tag("span", remark, class_="gl-muted"), class_="gl-heading")


def note(*text: object, kind: str = "muted") -> Markup:
    """A remark. `kind` is muted, good, warning or bad."""
    return tag("div", *text, class_=f"gl-note gl-{kind}")


def tiles(values: Mapping[str, object]) -> Markup:
    """A row of headline numbers, each under its name."""
    boxes = (tag("div", tag("span", name), " ", tag("b", value)) for name, value in values.items())
    return tag("div", *boxes, class_="gl-tiles")


def bar(fraction: float, color: str = BLUE, text: object = "") -> Markup:
    """A bar for a table's cell, with its text beside it."""
    filled = tag("i", style=f"width:{100 * max(0.0, min(1.0, fraction)):.1f}%;background:{color}")
    return join([text, tag("span", filled, class_="gl-bar")])


def dot(color: str, text: object) -> Markup:
    return join([tag("i", class_="gl-dot", style=f"background:{color}"), text])


def table(
    header: Sequence[str],
    rows: Iterable[Sequence[object]],
    numeric: Collection[str] = (),
    row_attributes: Sequence[Mapping[str, object]] = (),
) -> Markup:
    """A table that scrolls when it is long. The columns named in `numeric` are set to the right."""
    classes = [' class="gl-number"' if name in numeric else "" for name in header]

    def cells(name: str, row: Sequence[object]) -> Markup:
        return Markup("".join(f"<{name}{c}>{escape(cell)}</{name}>" for c, cell in zip(classes, row, strict=True)))

    body = (tag("tr", cells("td", row), **(row_attributes[i] if row_attributes else {})) for i, row in enumerate(rows))
    whole = tag("table", tag("thead", tag("tr", cells("th", header))), tag("tbody", *body))
    return tag("div", whole, class_="gl-table", style="overflow:auto")  # an untrusted notebook keeps inline styles


def bundle(view: go.Figure | str, text: str = "") -> dict[str, Any]:
    """A figure or HTML as the data of an output, which needs no kernel and holds no copy of plotly's script."""
    if isinstance(view, str):
        return {"text/html": str(view), "text/plain": text}
    figure = json.loads(view.to_json()) | {"config": CONFIG}
    output = {"application/vnd.plotly.v1+json": figure, "text/plain": text}
    if hosts.is_colab():  # only there, since GitHub would show this HTML without its script in place of a picture
        plot = json.dumps({"library": hosts.published_plotly_script(), "figure": figure}, separators=(",", ":"))
        element = tag("gl-plot", data_plot=plot, style=f"display:block;min-height:{view.layout.height}px")
        output["text/html"] = str(element + script("plotly_loader.js", "plot.js"))
    return output


def bundles(*views: go.Figure | str, text: str = "") -> list[dict[str, Any]]:
    """The outputs that show figures and HTML together. The first has `text`, for a terminal."""
    outputs = [bundle(view, "" if i else text) for i, view in enumerate(views)]
    pages = [output for view, output in zip(views, outputs, strict=True) if isinstance(view, str) and view]
    if pages and not all(isinstance(view, str) for view in views):
        pages[0]["text/html"] += str(tag("gl-figures") + script("figures.js"))
    return outputs


def show(*views: go.Figure | str, text: str = "") -> None:
    """Leaves figures and HTML in the cell's output. A terminal shows `text` instead."""
    for output in bundles(*views, text=text):
        display(output, raw=True)


def has_audience() -> bool:
    """Whether a person's front end is running this cell. Without one, widgets would only swell the saved notebook.

    Front ends offer the kernel their keyboard with each request; nbclient and its kin do not.
    """
    kernel = getattr(get_ipython(), "kernel", None)
    return kernel is not None and bool(kernel.get_parent().get("content", {}).get("allow_stdin"))
