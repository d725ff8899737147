"""Figures as plain dictionaries and arrays. plotly's objects check every value, which is too slow for a live view."""

from __future__ import annotations

from typing import Any

import plotly.graph_objects as go

from gpulab.notebook.html import theme

Plot = dict[str, Any]  # with plotly's `data` and `layout`


def as_figure(plot: Plot) -> go.Figure:
    return theme.figure(plot["data"], **plot["layout"])


def time_unit(microseconds: float) -> tuple[float, str]:
    """How many microseconds a unit that suits this length has, and its name."""
    return (1e6, "s") if microseconds >= 2e6 else (1e3, "ms") if microseconds >= 2e3 else (1.0, "µs")


def title(text: str, x: float, y: float = 1.0) -> dict[str, object]:
    """The annotation that names one plot of several."""
    place = {"x": x, "y": y, "xref": "paper", "yref": "paper", "xanchor": "left", "yanchor": "bottom"}
    return place | {"text": text, "showarrow": False, "yshift": 4}
