"""Lines and bars of a plotly figure as SVG, for a page whose scripts do not run. It stretches to any width."""

from __future__ import annotations

import base64
import html
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpulab.inspect.text import format_count
from gpulab.notebook.html import theme
from gpulab.notebook.html.theme import Markup, tag

_BOX = 1000  # the side of a plot, in the units of its paths
_PIXELS_A_TICK = {"x": 40, "y": 26}
_MARGIN: dict[str, int] = theme.TEMPLATE["layout"]["margin"]  # type: ignore[assignment]
_LETTER_WIDTH = 7.5  # pixels
_ANCHORS = {"left": "start", "right": "end"}
_PIECE = re.compile(r'<b>(?P<bold>.*?)</b>|<span style="color:(?P<color>#\w+)">(?P<mark>.*?)</span>|(?P<rest>.[^<]*)')


def static_figure(figure: dict[str, Any]) -> Markup | None:
    """Takes a figure's JSON. It is None for one with anything but lines, points and upright bars over numbers."""
    try:
        traces = [_Trace(trace, i) for i, trace in enumerate(figure["data"])]
        return _draw(traces, figure.get("layout", {})) if traces else None
    except (ValueError, TypeError, LookupError):  # a notebook's outputs may hold any figure at all
        return None


def _numbers(values: Any) -> np.ndarray:
    if isinstance(values, dict):
        return np.frombuffer(base64.b64decode(values["bdata"]), values["dtype"]).astype(float)
    return np.array(values, float)


class _Trace:
    def __init__(self, trace: dict[str, Any], position: int) -> None:
        self.look, self.is_bar = trace, trace.get("type") == "bar"
        is_line = trace.get("type", "scatter") in ("scatter", "scattergl") and "text" not in trace.get("mode", "")
        if not (is_line or self.is_bar) or trace.get("orientation") == "h" or {"base", "stackgroup"} & trace.keys():
            raise ValueError("only plotly can draw it")
        self.y = _numbers(trace["y"])
        self.x = _numbers(trace["x"]) if "x" in trace else trace.get("x0", 0) + np.arange(len(self.y), dtype=float)
        self.axes = trace.get("xaxis", "x"), trace.get("yaxis", "y")
        given = trace.get("line", {}).get("color") or trace.get("marker", {}).get("color")
        self.color = given or theme.COLORS[position % len(theme.COLORS)]
        self.half_width = 0.4 * min(np.diff(np.unique(self.x)), default=1) * self.is_bar

    def extent(self, axis: str) -> np.ndarray:
        if axis[0] == "x":
            return np.concatenate([self.x - self.half_width, self.x + self.half_width])
        return np.append(self.y, 0) if self.is_bar else self.y


class _Axis:
    """`fraction` places values along it, and `percent` places those fractions in the figure."""

    def __init__(self, name: str, layout: dict[str, Any], traces: list[_Trace], pixels: float) -> None:
        self.look = look = layout.get(f"{name[0]}axis{name[1:]}", {})
        self.is_upright, self.is_log, self.domain = (
            name[0] == "y",
            look.get("type") == "log",
            look.get("domain", [0, 1]),
        )
        self.room = max(2, int(pixels * (self.domain[1] - self.domain[0]) / _PIXELS_A_TICK[name[0]]))
        values = self._scaled(np.concatenate([trace.extent(name) for trace in traces if name in trace.axes]))
        values = values[np.isfinite(values)]
        low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 1.0)
        low = min(low, 0) if look.get("rangemode") == "tozero" else low
        margin = (high - low) * 0.05 * self.is_upright if high > low else abs(high) / 2 or 1
        ends: list[float] = look.get("range") or [low - margin * (low != 0), high + margin]
        self.low, self.high = ends

    def _scaled(self, values: Any) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.log10(values) if self.is_log else np.asarray(values, float)

    def fraction(self, values: Any) -> np.ndarray:
        return (self._scaled(values) - self.low) / (self.high - self.low)

    def in_box(self, values: Any) -> np.ndarray:
        fractions = self.fraction(values)
        return _BOX * (1 - fractions if self.is_upright else fractions)

    def percent(self, fraction: float) -> str:
        place = self.domain[0] + fraction * (self.domain[1] - self.domain[0])
        return f"{100 * (1 - place if self.is_upright else place):.2f}%"

    def ticks(self) -> Iterator[tuple[str, str]]:
        """The place and the text of each."""
        if not (self.look.get("visible", True) and self.look.get("showticklabels", True)):
            return
        values = _numbers(self.look["tickvals"]) if "tickvals" in self.look else self._round_values()
        for value, text in zip(values, self.look.get("ticktext") or map(self._text, values), strict=False):
            if -1e-9 <= (fraction := float(self.fraction(value))) <= 1 + 1e-9:
                yield self.percent(fraction), html.unescape(str(text))

    def _round_values(self) -> np.ndarray:
        low, high = sorted((self.low, self.high))
        least = max((high - low) / self.room, float(self.is_log))
        power = 10.0 ** math.floor(math.log10(least))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
        values = step * np.arange(math.ceil(low / step), math.floor(high / step) + 1)
        return 10**values if self.is_log else values

    def _text(self, value: float) -> str:
        if self.look.get("tickformat", "").endswith("%"):
            return f"{100 * value:.4g}%"
        is_large = 1e4 <= abs(value) < 1e18
        text = re.sub(r"\.0+ | ", "", format_count(value)) if is_large else f"{value:.6g}"
        return text + self.look.get("ticksuffix", "")


def _draw(traces: list[_Trace], layout: dict[str, Any]) -> Markup:
    height, margin = int(layout.get("height", 400)), _MARGIN | layout.get("margin", {})
    if layout.get("legend", {}).get("y", 0) < 0:  # here the legend makes room for itself
        height, margin = height - margin["b"] + _MARGIN["b"], margin | {"b": _MARGIN["b"]}
    pixels = {"x": theme.NARROWEST_PLOT, "y": height - margin["t"] - margin["b"]}
    parts: list[Markup] = []
    for names in dict.fromkeys(trace.axes for trace in traces):
        x, y = (_Axis(name, layout, traces, pixels[name[0]]) for name in names)
        size = {"width": x.domain[1] - x.domain[0], "height": y.domain[1] - y.domain[0]}
        box = {"x": x.percent(0), "y": y.percent(1), "viewBox": f"0 0 {_BOX} {_BOX}", "preserveAspectRatio": "none"}
        box |= {side: f"{100 * share:.2f}%" for side, share in size.items()}
        marks = _marks([trace for trace in traces if trace.axes == names], x, y)
        if not x.domain[0]:
            margin["l"] = max([margin["l"], *(5 + _LETTER_WIDTH * len(text) for _, text in y.ticks())])
        parts += [*_grid(x, y), tag("svg", *marks, **box)]
    parts += [
        _caption(note) for note in layout.get("annotations", ()) if note.get("xref") == note.get("yref") == "paper"
    ]
    padding = " ".join(f"{int(margin[side])}px" for side in "trbl")
    return theme.panel(tag("svg", *parts, style=f"height:{height}px;padding:{padding}"), _key(traces, layout))


def _grid(x: _Axis, y: _Axis) -> Iterator[Markup]:
    for place, text in y.ticks():
        yield tag("line", x1=x.percent(0), x2=x.percent(1), y1=place, y2=place)
        yield tag("text", text, x=x.percent(0), y=place, dx=-5, dy=4, text_anchor="end")
    for place, text in x.ticks():
        if angle := x.look.get("tickangle"):
            turned = f"transform-origin:{place} {y.percent(0)};rotate:{int(angle)}deg;font-size:10px"
            yield tag("text", text, x=place, y=y.percent(0), dx=-6, dy=8, text_anchor="end", style=turned)
        else:
            yield tag("line", x1=place, x2=place, y1=y.percent(0), y2=y.percent(1))
            yield tag("text", text, x=place, y=y.percent(0), dy=18, text_anchor="middle")


def _marks(traces: list[_Trace], x: _Axis, y: _Axis) -> Iterator[Markup]:
    before = np.zeros((0, 2))
    for trace in traces:
        points, look = np.column_stack([x.in_box(trace.x), y.in_box(trace.y)]), trace.look
        if trace.is_bar:
            yield from _bars(trace, x, y)
            continue
        line, mode = look.get("line", {}), look.get("mode", "lines")
        if line.get("shape") in ("vh", "hv"):
            twice = np.repeat(points, 2, axis=0)
            early, late = twice[:-1], twice[1:]
            points = np.where([line["shape"] == "vh", line["shape"] == "hv"], early, late)
        if look.get("fill") == "tonexty":
            outline = np.concatenate([points, before[::-1]])
            yield tag(
                "path", d=_path(outline[np.isfinite(outline).all(axis=1)]), fill=look.get("fillcolor", theme.GRID)
            )
        pen = {"fill": "none", "stroke": trace.color if isinstance(trace.color, str) else theme.BLUE}
        if "lines" in mode and line.get("width", 2):
            yield tag("path", d=_path(points), stroke_width=line.get("width", 2), class_="gl-curve", **pen)
        if "markers" in mode or len(points) == 1:
            yield tag("path", d="".join(_path(point[None]) for point in points), stroke_width=5, **pen)
        before = points


def _bars(trace: _Trace, x: _Axis, y: _Axis) -> Iterator[Markup]:
    colors = [trace.color] * len(trace.y) if isinstance(trace.color, str) else trace.color
    lefts, rights = x.in_box(trace.x - trace.half_width), x.in_box(trace.x + trace.half_width)
    foot = _BOX if y.is_log else y.in_box(0)
    for left, right, top, color in zip(lefts, rights, y.in_box(trace.y), colors, strict=True):
        if math.isfinite(top):
            yield tag("path", d=f"M{left:.1f} {foot:.1f}V{top:.1f}H{right:.1f}V{foot:.1f}", fill=color)


def _path(points: np.ndarray) -> str:
    """It has a gap at each point that is not finite, and a dot where a point stands alone."""
    pieces, is_drawing = [], False
    for x, y in points.tolist():
        if is_finite := math.isfinite(x) and math.isfinite(y):
            pieces.append(f"L{x:.1f} {y:.1f}" if is_drawing else f"M{x:.1f} {y:.1f}h0")
        is_drawing = is_finite
    return "".join(pieces)


def _caption(note: dict[str, Any]) -> Markup:
    """Of plotly's tags, bold and colour are kept."""
    spans = []
    for piece in _PIECE.finditer(note.get("text", "")):
        text = _bare(piece["bold"] or piece["mark"] or piece["rest"] or "")
        spans.append(tag("tspan", text, font_weight=piece["bold"] and "bold", fill=piece["color"]))
    place = {"x": f"{100 * note['x']:.2f}%", "y": f"{100 * (1 - note['y']):.2f}%", "dy": -note.get("yshift", 0) - 5}
    return tag("text", *spans, text_anchor=_ANCHORS.get(note.get("xanchor", ""), "middle"), **place)


def _bare(text: str) -> str:
    return html.unescape(re.sub("<[^>]*>", "", text))


def _key(traces: list[_Trace], layout: dict[str, Any]) -> Markup:
    """The figure's titles, and its legend."""
    owners = {"": layout, "across: ": layout.get("xaxis", {}), "upward: ": layout.get("yaxis", {})}
    titles = [role + _bare(text) for role, owner in owners.items() if (text := owner.get("title", {}).get("text"))]
    named = [trace for trace in traces if trace.look.get("name") and trace.look.get("showlegend", True)]
    entries = [theme.dot(str(trace.color), _bare(trace.look["name"])) for trace in named]
    shown = titles + entries * layout.get("showlegend", True)
    return tag("div", *(tag("span", entry) for entry in shown), class_="gl-key")
