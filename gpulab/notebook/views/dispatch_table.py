"""The table of dispatches, where selecting a row shows its line, its buffers, its registers and its GLSL."""

from __future__ import annotations

import base64
import functools
import gzip
import html
import itertools
import json
import math
import textwrap
from collections.abc import Sequence

from pygments.lexers import get_lexer_by_name
from pygments.token import Token

from gpulab.inspect.profiler.dispatches import (
    COLUMNS,
    NUMERIC_COLUMNS,
    BufferUse,
    DispatchRow,
    driver_reports,
    row_cells,
    work_key,
)
from gpulab.inspect.profiler.roofline import Ceilings
from gpulab.inspect.profiler.sources import source_files
from gpulab.inspect.text import code_lines, format_count, format_time
from gpulab.notebook.html import theme
from gpulab.notebook.html.theme import Markup, tag
from gpulab.notebook.views.driver_view import driver_html
from gpulab.notebook.views.layer_table import short_name
from gpulab.runtime.memory.pool import format_bytes

MOST_ROWS = 250  # keeps a saved notebook small; the text table and the trace can hold them all
_MOST_REPORTS = 12  # pipelines that are compiled again, for what the driver tells
STYLE = theme.style_sheet("timing.css")

_ORDER = tuple(
    dict.fromkeys(("dispatch", "GPU time", "share", *COLUMNS))
)  # long names must not push the time from view
_TOKEN_CLASSES = ((Token.Comment.Preproc, "p"), (Token.Comment, "c"), (Token.Keyword, "k"), (Token.Number, "m"))


def phase_color(phase: str) -> str:
    return theme.PHASE_COLORS.get(phase, theme.GREY)


def plain_table(rows: Sequence[DispatchRow], limit: int) -> Markup:
    """The slowest rows, and nothing to select."""
    return theme.panel(STYLE, _table(rows, _slowest(rows, limit), sortable=False))


def selectable_table(rows: Sequence[DispatchRow], name: str = "", ceilings: Ceilings | None = None) -> Markup:
    """A click in a figure whose `layout.meta` is `name` selects the row that the point's `customdata` numbers."""
    if not rows:
        return theme.panel(theme.note("No dispatch ran."))
    shown = _slowest(rows, MOST_ROWS)
    files: dict[str, int] = {}
    writers = _Writers(rows, shown)
    drivers = _driver_parts(rows, shown)
    details = {number: _detail(number, rows[number], files, writers, ceilings, drivers[number]) for number in shown}
    payload = json.dumps({"details": details, "files": [highlight(text) for text in files]})
    packed = base64.b64encode(gzip.compress(payload.encode(), mtime=0)).decode()
    fallback = theme.note("Trust this notebook to sort the table and to see each dispatch's GLSL and buffers.")
    detail = tag("div", fallback, class_="gl-detail", data_packed=packed)
    behaviour = tag("gl-dispatches"), theme.script("dispatches.js")
    table = _table(rows, shown, sortable=True)
    return theme.panel(STYLE, table, detail, *behaviour, class_="gl-selectable", data_name=name)


def _slowest(rows: Sequence[DispatchRow], limit: int) -> list[int]:
    return sorted(range(len(rows)), key=lambda number: -rows[number].total_us)[:limit]


def _table(rows: Sequence[DispatchRow], shown: list[int], sortable: bool) -> Markup:
    total, most = sum(row.total_us for row in rows), max((row.total_us for row in rows), default=0)
    lines, attributes = [], []
    for number in shown:
        row = rows[number]
        cells, color = dict(zip(COLUMNS, row_cells(row, total), strict=True)), phase_color(row.phase)
        cells["layer"] = short_name(row.layer)
        cells["phase"] = theme.dot(color, row.phase)
        cells["share"] = theme.bar(row.total_us / most, color, cells["share"]) if most else cells["share"]
        lines.append([number + 1, *map(cells.get, _ORDER)])
        if sortable:
            numbers = math.prod(row.grid), row.calls, row.gpu_us, row.total_us
            keys = [float(f"{n or 0:.5g}") for n in (*numbers, row.flops_per_second, row.bytes_per_second)]
            by_column = dict(zip(NUMERIC_COLUMNS, keys, strict=True))
            attributes.append({"data_row": number, "data_keys": json.dumps([number, *map(by_column.get, _ORDER)])})
    left_out = len(rows) - len(shown)
    note = theme.note(f"{left_out:,} quicker dispatches are not listed.") if left_out else ""
    table = theme.table(("#", *_ORDER), lines, ("#", *NUMERIC_COLUMNS), attributes)
    return tag("div", table, note, class_="gl-rows")


class _Writers:
    """Finds the dispatch that made a buffer's values, among those that were submitted with its reader."""

    def __init__(self, rows: Sequence[DispatchRow], shown: list[int]) -> None:
        self.numbers = {work_key(each.step, each.origin): n for n in shown for each in rows[n].stages or [rows[n]]}

    def link(self, row: DispatchRow, buffer: int) -> Markup:
        writer = row.writer_of(buffer)
        if writer is None:
            return Markup()
        number = self.numbers.get(work_key(writer.step, writer.origin))
        return (
            theme.escape(writer.label)
            if number is None
            else tag("span", f"#{number + 1} {writer.label}", data_row=number)
        )


def _driver_parts(rows: Sequence[DispatchRow], shown: list[int]) -> dict[int, Markup]:
    """The driver is asked about the slowest pipelines only, since each is compiled for it."""
    asked = dict(list({rows[number].source: rows[number] for number in shown}.items())[:_MOST_REPORTS])
    reports = driver_reports(list(asked.values()))
    parts = dict(zip(asked, map(driver_html, reports), strict=True))
    if not any(report.statistics for report in reports):
        return dict.fromkeys(shown, driver_html(reports[0]))
    return {
        number: parts.get(rows[number].source)
        or tag("div", theme.note(f"For its registers and spills, call .rows[{number}].driver_report() on the profile."))
        for number in shown
    }


def _detail(
    number: int, row: DispatchRow, files: dict[str, int], writers: _Writers, ceilings: Ceilings | None, driver: Markup
) -> str:
    where = ", ".join(filter(None, [row.layer and f"layer {row.layer}", row.phase, row.line]))
    facts = [f"{format_time(row.gpu_us)} for"] if row.gpu_us else []
    facts += [f"{format_count(row.flops, 'FLOP')} and"] if row.flops else []
    facts += [f"{format_bytes(row.bytes)}, in a grid of {row.grid_text} on level {row.level}."]
    if ceilings is not None and (bound := ceilings.bound(row)).reached:
        facts += [f"{bound.by.title()} alone would take {format_time(bound.least_us)}: it reaches {bound.reached:.0%}."]
    facts += [f"Fused into it: {row.fused_text}."] if row.fused else []
    buffers = [
        (
            *(use.name, use.access, _type_text(use), format_bytes(use.bytes)),
            *(writers.link(row, use.buffer) if "read" in use.access else "", tag("code", use.glsl_name)),
        )
        for use in row.buffers
    ]
    tabs = (
        tag("button", name.rpartition("/")[2], title=name, data_file=files.setdefault(text, len(files)))
        for name, text in source_files(row).items()
    )
    about = tag(
        "section",
        theme.heading(f"#{number + 1} {row.label}", where),
        theme.note(" ".join(facts)),
        users_code(row.origin.file, row.origin.line, row.file_lines),
    )
    header = "buffer", "access", "type", "size", "made by", "in GLSL"
    operands = tag("section", theme.table(header, buffers, ["size"]))
    return about + operands + driver + tag("div", tag("div", *tabs, class_="gl-tabs"), tag("pre", class_="gl-glsl"))


def _type_text(use: BufferUse) -> str:
    shape = list(itertools.dropwhile(lambda size: size == 1, use.shape)) or [1]  # shaders have axes for batches
    return f"{use.dtype}{shape}{'' if use.contiguous else ' strided'}"


def users_code(file: str, line: int, file_lines: Sequence[str] | None = None) -> Markup:
    """A line of the user's, marked among its neighbours."""
    first = max(1, line - 1)
    text = textwrap.dedent("\n".join(code_lines(file, first, line + 1, file_lines)))
    lines = [(n, f"{n:>3}  {code[:200]}") for n, code in enumerate(text.splitlines(), first)]
    marked = (theme.join([tag("mark", code) if n == line else code, "\n"]) for n, code in lines)
    return tag("pre", *marked, class_="gl-line") if lines else Markup()


@functools.lru_cache(maxsize=256)
def highlight(glsl: str) -> str:
    """GLSL as HTML, with few tags, since every one is saved with the notebook."""
    pieces = []
    for name, tokens in itertools.groupby(get_lexer_by_name("glsl").get_tokens(glsl), lambda pair: _class(pair[0])):
        text = html.escape("".join(text for _, text in tokens), quote=False)
        pieces.append(f'<span class="{name}">{text}</span>' if name else text)
    return "".join(pieces)


@functools.cache
def _class(token: tuple[str, ...]) -> str:
    return next((name for family, name in _TOKEN_CLASSES if token in family), "")
