"""A Summary as HTML: its totals, its graph, and the table of layers."""

from __future__ import annotations

from gpulab.inspect.model.summary import COLUMNS, Summary
from gpulab.notebook.html import theme
from gpulab.notebook.html.theme import Markup, tag
from gpulab.notebook.views.graph_view import draw_graph, tooltip
from gpulab.notebook.views.layer_table import breakable, indented, layer_table


def summary_view(summary: Summary) -> Markup:
    longest = max((layer.total_us for layer in summary.layers), default=0.0)
    rows = []
    for layer in summary.layers:
        name, kind, *figures = summary.cells(layer)
        label = [
            tag("span" if layer.is_leaf else "b", breakable(name, ".")),
            " ",
            tag("span", kind, style="opacity:0.68"),
        ]
        share = layer.total_us / (summary.whole.total_us or 1)
        bar = theme.bar(layer.total_us / longest, theme.ORANGE, f"{share:.0%}") if layer.total_us else ""
        rows.append([indented(*label, depth=max(layer.depth - 1, 0)), *figures, bar])
    header = ("layer", "output", "params", *COLUMNS[4:], "share")
    return theme.panel(
        theme.heading(summary.whole.kind, summary.caption()),
        theme.tiles(summary.totals()),
        draw_graph(summary.graph) if summary.graph else "",
        layer_table(header, rows, header[2:], [tooltip(layer) for layer in summary.layers]),
    )
