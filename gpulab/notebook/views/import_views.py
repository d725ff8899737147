"""What `%gpulab import` made, and a ModelComparison, as HTML."""

from __future__ import annotations

from gpulab.inspect.model.comparison import COLUMNS, ModelComparison
from gpulab.inspect.model.summary import Summary, format_shapes
from gpulab.nn.module import Module
from gpulab.notebook.html import theme
from gpulab.notebook.html.theme import Markup, tag
from gpulab.notebook.views.layer_table import breakable, layer_table


def import_view(name: str, summary: Summary, model: Module) -> Markup:
    mode = "training" if model.training else "evaluation"
    shapes = f"{format_shapes(summary.input_shapes)} → {format_shapes(summary.whole.shapes[:2])}"
    return theme.panel(
        theme.heading(name, f"{summary.whole.kind} from PyTorch, in {mode} mode: {shapes}"),
        theme.tiles({"layers": f"{sum(1 for _ in model.modules()) - 1:,}"} | summary.totals()),
    )


def comparison_view(comparison: ModelComparison) -> Markup:
    shown, first, rows = comparison.shown(), comparison.first, []
    for layer in shown:
        name, kind, *texts = comparison.cells(layer)
        label = tag("b" if layer is first else "span", "▶ " * (layer is first), breakable(name, "."))
        figures = [
            tag("b", text, style=f"color:{theme.RED}") if comparison.departs(figure) else text
            for text, figure in zip(texts, layer.figures, strict=True)
        ]
        rows.append([tag("span", label, " ", tag("span", kind, style="opacity:0.68")), *figures])
    header, rest = (COLUMNS[0], *COLUMNS[2:]), len(comparison.layers) - len(shown)
    which = "around the first that departs" if first else "that differ most"
    return theme.panel(
        theme.heading("Differences", f"relative to the largest value; the tolerance is {comparison.tolerance:g}"),
        theme.note(comparison.verdict(), kind="bad" if first else "good"),
        *map(theme.note, comparison.notes),
        layer_table(header, rows, header[1:], [format_shapes(layer.shapes) for layer in shown]),
        theme.note(f"These are the {len(shown)} {which}. All are in _comparison.layers.") if rest else "",
    )
