"""The loss and the accuracy of a training run, as a figure."""

from __future__ import annotations

from typing import Any

import numpy as np
import plotly.graph_objects as go

from gpulab.inspect.downsampling import Downsampled
from gpulab.notebook.html import theme
from gpulab.notebook.html.plots import Plot, as_figure, title
from gpulab.training.history import History

_SERIES = ("loss", "accuracy", "validation_loss", "validation_accuracy", "validation_steps")


class Curves:
    """Follows a History. Drawing it costs the same after ten steps as after ten million."""

    def __init__(self) -> None:
        self.series = {name: Downsampled() for name in _SERIES}

    halted_at: int | None = None  # the step whose NaN stopped training, and so is not in the history

    def follow(self, history: History) -> Curves:
        for name, series in self.series.items():
            series.follow(getattr(history, name))
        return self

    def plot(self, total_steps: int | None = None, height: int = 260, bottom: float = 0, continued_at: int = 0) -> Plot:
        """The curves side by side, from `bottom` to the top of the figure. A line marks where training went on."""
        plot: Plot = {"data": [], "layout": {"height": height, "annotations": [], "shapes": []}}
        if self.series["validation_loss"].length:  # the legend gets a line of its own, above the titles
            legend = {"x": 1, "xanchor": "right", "yref": "container", "y": 1, "yanchor": "top"}
            plot["layout"] |= {"legend": legend, "margin": {"t": 48}, "height": height + 12}
        places = {"loss": [0, 0.44], "accuracy": [0.56, 1]} if self.series["accuracy"].length else {"loss": [0.0, 1]}
        steps: dict[str, Any] = {"rangemode": "nonnegative", "tickangle": 0}
        if total_steps:  # the whole run, unless that would squeeze what there is of it
            steps["range"] = [0, min(total_steps, 2 << self.series["loss"].length.bit_length())]
        for (name, across), suffix in zip(places.items(), ("", "2"), strict=False):
            axes = {"xaxis": f"x{suffix}", "yaxis": f"y{suffix}"}
            plot["data"] += [trace | axes for trace in self._traces(name)]
            plot["layout"][f"xaxis{suffix}"] = {"domain": across, "anchor": f"y{suffix}"} | steps
            plot["layout"][f"yaxis{suffix}"] = {"domain": [bottom, 1], "anchor": f"x{suffix}"} | self._scale(name)
            plot["layout"]["annotations"].append(title(f"<b>{name.title()}</b> by step", across[0]))
            if continued_at:
                plot["layout"]["shapes"].append(_upright(continued_at, suffix, color=theme.GREY, width=1, dash="dot"))
        broken = self.series["loss"].first_not_finite
        if step := self.halted_at or (broken is not None and broken + 1):
            plot["layout"]["shapes"].append(_upright(step, "", color=theme.RED, width=2))
        return plot

    def _traces(self, name: str) -> list[dict[str, Any]]:
        train, held_out = self.series[name], self.series[f"validation_{name}"]
        line = {"type": "scatter", "mode": "lines", "x": train.steps, "legendgroup": "training", "showlegend": False}
        named = {"showlegend": name == "loss" and held_out.length > 0, "hovertemplate": "step %{x:,.0f}: %{y:.4g}"}
        traces = []
        if train.width > 1:
            band = line | {"line": {"width": 0}, "hoverinfo": "skip", "fillcolor": "rgba(59,130,246,0.2)"}
            traces += [band | {"y": train.low}, band | {"y": train.high, "fill": "tonexty"}]
        traces.append(line | named | {"y": train.mean, "name": "training", "line": {"color": theme.BLUE, "width": 1.5}})
        if held_out.length:
            points = {"x": self.series["validation_steps"].mean, "y": held_out.mean}
            look: dict[str, Any] = {
                "mode": "lines+markers" if held_out.length <= 40 else "lines",
                "marker": {"size": 5},
            }
            look |= {"name": "validation", "legendgroup": "validation", "line": {"color": theme.ORANGE, "width": 2}}
            traces.append(line | named | points | look)
        return traces

    def _scale(self, name: str) -> dict[str, Any]:
        if name == "accuracy":
            return {"tickformat": ".0%", "range": [0, 1.03], "nticks": 6}
        loss = self.series["loss"]
        low, high = np.fmin.reduce(loss.low, initial=np.inf), np.fmax.reduce(loss.high, initial=-np.inf)
        if low > 0 and high > 30 * low:  # a loss that falls this far would lie flat on the axis
            return {"type": "log", "dtick": max(1, round(np.log10(high / low) / 5)), "tickformat": "~g"}
        return {"type": "linear", "nticks": 6}


def _upright(step: int, axes: str, **line: object) -> dict[str, object]:
    across = {"xref": f"x{axes}", "x0": step, "x1": step}
    return {"type": "line", "yref": f"y{axes} domain", "y0": 0, "y1": 1, "line": line} | across


def training_figure(history: History) -> go.Figure:
    """A run's loss and accuracy. A long run is drawn as means, inside a band from the least to the greatest."""
    return as_figure(Curves().follow(history).plot())
