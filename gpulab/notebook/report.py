"""`report.html`: the notebook's own views in one file, which needs no kernel and no network."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import plotly.graph_objects as go
import plotly.offline

from gpulab.filesystem import replacing
from gpulab.notebook.html import theme
from gpulab.notebook.html.plots import as_figure
from gpulab.notebook.html.static_figures import static_figure
from gpulab.notebook.html.theme import Markup, tag
from gpulab.notebook.views.run_comparison import comparison_frame
from gpulab.notebook.views.run_view import run_parts
from gpulab.runs import record
from gpulab.runs.comparing import Runs
from gpulab.runs.record import Run

_FIGURE = "application/vnd.plotly.v1+json"
_LOG_BYTES = 20_000
_NO_SCRIPTS = 'Scripts are off here, so figures cannot be zoomed. In JupyterLab, "Trust HTML" above turns them on.'
_NEEDS_SCRIPTS = "This figure is drawn when the page's scripts run."


def is_one_run(runs: Sequence[Run]) -> bool:
    return len(runs) == 1 and not (isinstance(runs, Runs) and runs.waiting)


def report_parts(runs: Sequence[Run]) -> list[go.Figure | str]:
    """The views of one run, or the comparison of several."""
    if is_one_run(runs):
        return run_parts(runs[0])
    above, plot, below = comparison_frame(runs if isinstance(runs, Runs) else Runs(runs))
    return [above, *([as_figure(plot)] if plot["data"] else []), below]


def write_report(runs: Sequence[Run], path: str | os.PathLike[str]) -> None:
    """Writes the report on one run, with its notebook's outputs or its log, or the comparison of several."""
    body = [_output(theme.bundle(part)) for part in report_parts(runs)]
    body.insert(0, tag("noscript", theme.panel(theme.note(_NO_SCRIPTS))))
    if is_one_run(runs):
        notebook = runs[0].folder / record.NOTEBOOK
        body += _notebook(notebook) if notebook.is_file() else _log(runs[0].folder / record.LOG)
    head = tag(
        "head",
        Markup('<meta charset="utf-8"><meta name="viewport" content="width=device-width">'),
        tag("title", f"{runs[0].name if len(runs) == 1 else f'{len(runs)} runs'} - gpulab"),
        theme.style_sheet("report.css"),
        tag("script", Markup(plotly.offline.get_plotlyjs())),
    )
    page = tag("html", head, tag("body", tag("main", *body), theme.script("report.js")), lang="en")
    with replacing(Path(path)) as partial:
        partial.write_text(f"<!doctype html>\n{page}", encoding="utf-8", errors="replace")


def _output(data: dict[str, Any]) -> Markup:
    """The richest form of an output that needs no kernel."""
    if _FIGURE in data:
        static = static_figure(data[_FIGURE]) or theme.panel(theme.note(_NEEDS_SCRIPTS))
        return tag("div", static, class_="figure", data_figure=json.dumps(data[_FIGURE], separators=(",", ":")))
    for kind in ("text/html", "image/svg+xml"):
        if kind in data:
            return tag("div", Markup("".join(data[kind])), class_="output")
    for kind in ("image/png", "image/jpeg"):
        if kind in data:
            return tag("img", src=f"data:{kind};base64,{''.join(data[kind])}")
    return _text("".join(data.get("text/markdown") or data.get("text/plain", "")))


def _text(text: str) -> Markup:
    return tag("pre", record.without_colours(text), class_="text") if text.strip() else Markup()


def _notebook(path: Path) -> Iterator[Markup]:
    """The headings, the code folded away, and the outputs."""
    yield Markup("<hr>")
    for cell in json.loads(path.read_text(encoding="utf-8"))["cells"]:
        source = "".join(cell["source"]).strip()
        first_line = source.partition("\n")[0]
        if cell["cell_type"] == "markdown" and source.startswith("#"):
            yield tag("h3" if source.startswith("##") else "h2", first_line.lstrip("# "))
        elif cell.get("execution_count"):
            yield tag("details", tag("summary", f"[{cell['execution_count']}] {first_line}"), tag("pre", source))
            for output in cell["outputs"]:
                text = "".join(output.get("text", "")) + "\n".join(output.get("traceback", ()))
                yield _output(output["data"]) if "data" in output else _text(text)


def _log(path: Path) -> Iterator[Markup]:
    if path.is_file() and (size := path.stat().st_size):
        with path.open("rb") as file:
            file.seek(max(0, size - _LOG_BYTES))
            yield theme.panel(theme.heading("Output", f"the end of {path.name}" if size > _LOG_BYTES else ""))
            yield _text(file.read().decode(errors="replace"))
