"""Device memory as HTML and a figure."""

from __future__ import annotations

import numpy as np
import plotly.graph_objects as go

from gpulab.inspect.profiler.memory import COLUMNS, MemoryReport
from gpulab.inspect.text import shorten
from gpulab.notebook.html import theme
from gpulab.runtime.memory.pool import format_bytes


def memory_parts(report: MemoryReport, limit: int = 15) -> list[go.Figure | str]:
    """The outputs that show a report: its numbers, its history and the `limit` places that hold the most."""
    remark = f"{report.device.name} [software device: this is the host's memory]"
    heading = theme.heading("Memory", remark if report.device.is_software else report.device.name)
    rows = []
    for place in report.places[:limit]:
        size, buffers, largest, _, *cells, code = place.cells()
        holders = theme.tag("div", shorten(", ".join(place.holders), 200), class_="gl-wrapped")
        bar = theme.bar(place.bytes / report.places[0].bytes, theme.BLUE, size)
        line = theme.tag("code" if place.origin else "span", code, title=code)
        rows.append([bar, buffers, largest, holders, *cells, line])
    rest = report.places[limit:]
    more = f"{format_bytes(sum(place.bytes for place in rest))} more were made at {len(rest)} other places."
    table = theme.table(COLUMNS, rows, COLUMNS[:3]) if rows else theme.note("No buffer is live.")
    below = theme.panel(
        theme.heading("Largest buffers", "by where they were made"), table, theme.note(more * bool(rest))
    )
    return [theme.panel(heading, theme.tiles(report.headline())), memory_figure(report), below]


def memory_figure(report: MemoryReport) -> go.Figure:
    """Live, peak and pooled bytes since the device was opened."""
    times, live, peak, reserved = np.array(report.history, float).T
    size, unit = (2**30, "GiB") if reserved.max() >= 2**31 else (2**20, "MiB")
    fig = theme.figure(height=250, hovermode="x unified", legend_traceorder="reversed")
    curves = [
        ("live + pooled", reserved, theme.GREY, "rgba(128,128,128,0.10)"),
        ("peak so far", np.maximum.accumulate(peak), theme.ORANGE, None),
        ("live", live, theme.BLUE, "rgba(59,130,246,0.25)"),
    ]
    for name, values, color, fill in curves:
        x, y = times - times[0], values
        if name == "live":  # each span rises to its own peak first, however briefly
            x, y = np.repeat(x, 2), np.column_stack([peak, live]).ravel()
        line = {"color": color, "width": 1.5, "shape": "hv", "dash": "solid" if fill else "dot"}
        shading = {"fill": "tozeroy", "fillcolor": fill} if fill else {}
        fig.add_scatter(x=x.astype("f4"), y=(y / size).astype("f4"), name=name, mode="lines", line=line, **shading)
    if report.baseline is not None:
        line = {"color": theme.GREEN, "width": 1, "dash": "dash"}
        fig.add_vline(max(0.0, report.baseline.time - times[0]), line=line, annotation_text="baseline")
    fig.update_xaxes(ticksuffix=" s", hoverformat=".2f")
    return fig.update_yaxes(ticksuffix=f" {unit}", hoverformat=".1f", rangemode="tozero")
