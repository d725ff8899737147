"""A kernel's trace: the cost of each line, the worst request, and who touches what in each step."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict

import numpy as np

from gpulab.inspect.text import ABSENT, counted
from gpulab.kernels.rewriting import VERBS
from gpulab.kernels.tracing import Line, Trace
from gpulab.kernels.tracing.report import Array
from gpulab.notebook.html import theme, thread_maps
from gpulab.notebook.html.theme import Markup, tag

_STYLE = theme.style_sheet("trace.css")
_STEPS, _MOST_STEPS, _FEW_ACCESSES = 6, 16, 4096  # more steps are drawn while they are small, as a tree's are
_TERMS = "A request is what one subgroup asks for with one instruction. In shared memory, its cost is in passes."
_MOST_PASSES, _MOST_TRANSACTIONS = 8, 32  # that are drawn of one request
_MOST_CELLS = 64  # of a row of banks, or of one transaction
_EMPTY = "rgba(128,128,128,0.14)"


def trace_panel(trace: Trace, first_step: int = 0) -> Markup:
    colors = thread_maps.thread_colors(math.prod(trace.workgroup_size), trace.model.subgroup_size)
    parts = [
        theme.heading(trace.name, trace.label),
        theme.note(trace.verdict, kind="warning" if trace.worst else "good"),
    ]
    parts += [_line_table(trace), theme.note(_TERMS), _totals(trace)] if trace.lines else []
    parts += [theme.note(trace.scope), *map(theme.note, [*trace.left_out, *trace.remarks])]
    parts += _worst_request(trace, trace.worst, colors) if trace.worst else []
    parts += _steps(trace, first_step, colors) if trace.lines else []
    return theme.panel(_STYLE, *parts, tag("gl-trace"), theme.script("trace.js"), class_="gl-trace")


def _line_table(trace: Trace) -> Markup:
    """Each line's code has a row to itself, above its accesses."""

    def row(name: str, access: object, *numbers: object, finding: object) -> Markup:
        cells = (tag(name, each, class_="gl-number") for each in numbers)
        return tag("tr", tag(name, access), *cells, tag(name, finding))

    rows = []
    for (place, text), lines in itertools.groupby(trace.lines, lambda line: (line.place, line.text)):
        code = tag("span", place, class_="gl-muted"), " ", tag("code", text)
        rows.append(tag("tr", tag("td", *code, colspan=5, class_="gl-code", style="text-align:left")))
        for line in lines:
            finding = tag("span", line.finding, class_="gl-warning" if line.waste else "gl-good", title=line.verdict)
            rows.append(
                row("td", f"{VERBS[line.kind]} {line.array}", f"{line.requests:,}", *line.each, finding=finding)
            )
    head = row("th", "access", "requests", "transactions each", "fewest", finding="finding")
    table = tag("table", tag("thead", head), tag("tbody", *rows))
    return tag("div", table, class_="gl-table gl-lines", style="overflow:auto")


def _totals(trace: Trace) -> Markup:
    rows = []
    for array in trace.arrays:
        totals = (
            (trace.shared_loads, trace.shared_stores, trace.shared_atomics)
            if array.is_shared
            else (trace.loads, trace.stores, trace.atomics)
        )
        rereads = 0 if array.is_shared else trace.rereads(array.name)
        counts = [f"{each[array.name]:,}" for each in totals]
        rows.append([array.name + " (shared)" * array.is_shared, *counts, f"{rereads:.3g}" if rereads else ABSENT])
    header = "elements of", "loaded", "stored", "atomic", "loads of each"
    return theme.table(header, rows, header[1:])


def _worst_request(trace: Trace, line: Line, colors: np.ndarray) -> list[Markup]:
    """A cell for each word, with the first thread that wants it."""
    model, (threads, starts, width) = trace.model, line.example
    word_bytes = model.bank_bytes if line.is_shared else max(4, model.transaction_bytes // _MOST_CELLS)
    wanted = [
        (int(thread), word)
        for thread, start in zip(threads, starts, strict=True)
        for word in range(start // word_bytes, (start + width - 1) // word_bytes + 1)
    ]
    groups: dict[tuple[int, int], dict[int, int]] = defaultdict(dict)  # the cells of each pass or transaction
    if line.is_shared:
        queues: dict[tuple[int, int], list[object]] = defaultdict(list)
        for thread, word in wanted:
            phase, bank = thread % model.subgroup_size // model.phase_lanes(width), word % model.banks
            if (turn := (word, thread * (line.kind == "atomic"))) not in queues[phase, bank]:
                groups[phase, len(queues[phase, bank])][bank] = thread
                queues[phase, bank].append(turn)
        cells, most, unit, meaning = model.banks, _MOST_PASSES, "passes", "each row is a pass, and each column a bank"
    else:
        for thread, word in wanted:
            transaction, byte = divmod(word * word_bytes, model.transaction_bytes)
            groups[transaction, 0].setdefault(byte // word_bytes, thread)
        cells, most, unit = model.transaction_bytes // word_bytes, _MOST_TRANSACTIONS, "transactions"
        meaning = "each strip is a transaction, and grey words are moved for nothing"
    strips = [_strip(groups[key], min(cells, _MOST_CELLS), colors, line.is_shared) for key in sorted(groups)[:most]]
    more = [theme.note(f"and so on, for {len(groups)} {unit} in all")] * (len(groups) > most)
    head = theme.heading("The worst request", f"{line.place} {VERBS[line.kind]} {line.array}: {meaning}")
    return [head, tag("div", *strips, class_="gl-request"), *more]


def _strip(threads: dict[int, int], cells: int, colors: np.ndarray, is_alone: bool) -> Markup:
    """With inline styles, which an untrusted notebook keeps."""
    boxes = []
    for cell in range(cells):
        thread = threads.get(cell)
        fill = _EMPTY if thread is None else f"#{colors[thread, :3].tobytes().hex()}"
        style = (
            f"display:inline-block;width:{min(13, 448 // cells - 1)}px;height:13px;margin-right:1px;background:{fill}"
        )
        boxes.append(tag("span", style=style, title=None if thread is None else f"thread {thread}"))
    style = f"display:{'block' if is_alone else 'inline-block'};margin:0 8px 2px 0;line-height:0;white-space:nowrap"
    return tag("div", *boxes, style=style)


def _steps(trace: Trace, first_step: int, colors: np.ndarray) -> list[Markup]:
    made, workgroup = trace.accesses, int(trace.accesses.workgroup[0])
    own = np.flatnonzero(made.workgroup == workgroup)
    steps = np.unique(made.step[own])
    later = steps[steps >= first_step]
    about = "a thread's hue is its lane, and its shade its subgroup"
    parts = [theme.heading(f"Workgroup {workgroup}", about), thread_maps.key_map(colors, trace.model.subgroup_size)]
    arrays = {(array.name, array.is_shared): array for array in trace.arrays}
    frames = {key: _frame(trace, array, own) for key, array in arrays.items()}
    sizes = np.bincount(made.step[own])[later]
    drawn = later[: np.clip(np.count_nonzero(np.cumsum(sizes) - sizes <= _FEW_ACCESSES), _STEPS, _MOST_STEPS)]
    for step in drawn:
        during, maps = own[made.step[own] == step], []
        uses = defaultdict(list)  # in the order of their first accesses
        for number in dict.fromkeys(made.line[during].tolist()):
            line = trace.lines[number]
            uses[line.kind, line.array, line.is_shared].append(number)
        for (kind, name, is_shared), numbers in uses.items():
            chosen, array = during[np.isin(made.line[during], numbers)], arrays[name, is_shared]
            element, thread = made.touched(chosen)
            maps.append(
                thread_maps.element_map(
                    f"{VERBS[kind]} {name}", array, element, thread, colors, frames[name, is_shared]
                )
            )
        when = f"after {counted(int(step), 'barrier')}" if step else "before any barrier" * bool(trace.barriers)
        parts.append(tag("div", theme.heading(f"Step {step}", when), *maps, class_="gl-step"))
    if drawn.size < steps.size:
        advice = "%gpulab trace --step N starts at another."
        parts.append(theme.note(f"Its accesses are in steps {steps[0]} to {steps[-1]}. {advice}"))
    return parts


def _frame(trace: Trace, array: Array, accesses: np.ndarray) -> np.ndarray:
    """The elements that these touch, of a shared array. A buffer has none, since steps tend to move along it."""
    numbers = [
        i for i, line in enumerate(trace.lines) if array.is_shared and line.is_shared and line.array == array.name
    ]
    return np.unique(trace.accesses.touched(accesses[np.isin(trace.accesses.line[accesses], numbers)])[0])
