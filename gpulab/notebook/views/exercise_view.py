"""How an answer to an exercise did."""

from __future__ import annotations

import math

import numpy as np
import plotly.graph_objects as go

from gpulab.course import Result
from gpulab.course.measures import MEASURES
from gpulab.kernels.verdicts import Output
from gpulab.notebook.html import theme
from gpulab.notebook.html.theme import Markup, tag
from gpulab.notebook.views.kernel_views import verdict_figure

_STYLE = theme.style_sheet("course.css")
_SIGNS = {True: ("✓", "good"), False: ("✗", "bad"), None: ("–", "muted")}
_ONCE_RIGHT = "; this mark counts once the values are right"
_READABLE = 1500  # cells, in the output that is drawn


def result_parts(result: Result) -> list[go.Figure | str]:
    """The marks, a row for each check, the hint, and where values are at fault a picture of the cells."""
    kind = "good" if result else "warning" if result.marks else "bad"
    marks = tag("span", result.headline, class_=f"gl-{kind}")
    head = tag("div", tag("b", result.exercise.title), " ", marks, class_="gl-heading")
    details = (_values(result), _safety(result), _budget(result))
    rows = [_row(*check, detail) for check, detail in zip(result.verdicts.items(), details, strict=True)]
    parts = [head, *rows]
    if hint := result.hint:
        excerpt = tag("pre", hint.excerpt) if hint.excerpt else ""
        parts.append(tag("div", tag("b", "Hint"), " ", hint.message, excerpt, class_="gl-hint"))
    return [theme.panel(_STYLE, *parts, class_="gl-exercise"), *_picture(result)]


def _row(name: str, verdict: bool | None, detail: object) -> Markup:
    sign, kind = _SIGNS[verdict]
    label = tag("b", tag("span", sign, class_=f"gl-sign gl-{kind}"), " ", name.capitalize())
    return tag("div", label, " ", tag("div", detail, class_="gl-muted" if verdict is None else None), class_="gl-check")


def _values(result: Result) -> str:
    if result.values is None:
        return "not judged"
    wrong = [case for case in result.cases if any(problem.subject for problem in case.problems)]
    if not wrong:
        return f"right in all {len(result.cases)} cases, up to {result.cases[-1].label}"
    return f"wrong in {len(wrong)} of {len(result.cases)} cases, first at {wrong[0].label}"


def _safety(result: Result) -> str:
    if result.safe is None:
        return "not judged"
    kinds = dict.fromkeys(problem.kind for case in result.cases for problem in case.problems if not problem.subject)
    return ", ".join(kinds) or "no race, stray index or uneven barrier" + _ONCE_RIGHT * (not result.values)


def _budget(result: Result) -> object:
    budget = result.exercise.budget
    if not result.spent:
        return "counted once the checks above pass"
    lines = [tag("div", f"at {budget.label}")]
    for measure, count in result.spent.items():
        limit = budget.limits[measure]
        is_over = count > limit
        bar = theme.bar(count / limit if limit else is_over, theme.RED if is_over else theme.GREEN)
        number = tag("b", f"{count:,}", class_="gl-bad" if is_over else None)
        allowed = tag("span", f"({limit:,} allowed)", class_="gl-muted gl-allowed")
        lines.append(tag("div", bar, number, f" {MEASURES[measure].label} ", allowed))
    return theme.join(lines)


def _picture(result: Result) -> list[go.Figure]:
    """Only where the pattern tells something: no race is behind it, and more cells are right than chance explains."""
    mixed = [
        (output, case.label)
        for case in result.cases
        for output in case.outputs
        if result.safe and output.verdicts.any() and np.count_nonzero(output.verdicts) < 0.95 * output.got.size
    ]
    best = min(mixed, key=lambda each: _distance(each[0]), default=None)
    return [verdict_figure(*best)] if best else []


def _distance(output: Output) -> float:
    """From a size that is good to look at. A thin matrix is not."""
    return abs(math.log(output.got.size / _READABLE)) + 3 * (min(output.got.shape) < 4)
