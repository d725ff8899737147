"""What the driver reports of a pipeline: registers, spills and shared memory in sight, and the rest folded away."""

from __future__ import annotations

from gpulab.inspect.text import counted
from gpulab.notebook.html import theme
from gpulab.notebook.html.theme import Markup, tag
from gpulab.runtime.vulkan.executables import DriverReport

_MOST_LINES = 2000  # of assembly, since it is saved with the notebook


def driver_html(report: DriverReport) -> Markup:
    parts = []
    if key := [each for each in report.statistics if each.is_key]:
        facts = (tag("span", f"{each.name} ", tag("b", each.text), " ", title=each.description) for each in key)
        parts.append(tag("div", tag("span", "the driver reports ", class_="gl-muted"), *facts, class_="gl-legend"))
    if report.statistics:
        rows = [(each.name, each.text, tag("div", each.description, class_="gl-wrapped")) for each in report.statistics]
        table = theme.table(("statistic", "value", "meaning"), rows, ["value"])
        parts.append(tag("details", tag("summary", f"All {counted(len(rows), 'statistic')}"), table))
    if report.assembly:
        lines = report.assembly.splitlines()
        cut = f"; the first {_MOST_LINES:,} are here, and all in driver_report().assembly" * (len(lines) > _MOST_LINES)
        code = tag("pre", "\n".join(lines[:_MOST_LINES]), class_="gl-assembly")
        parts.append(tag("details", tag("summary", f"Assembly, {counted(len(lines), 'line')}{cut}"), code))
    return tag("div", *parts, theme.note(report.absence) if report.absence else "", class_="gl-driver")
