"""The one thing to tell a student whose answer failed, from what its threads were seen to do."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gpulab.course.exercise import Exercise
from gpulab.course.measures import MEASURES, accesses_by_thread
from gpulab.inspect.text import counted
from gpulab.kernels import Kernel, Trace, trace
from gpulab.kernels.examples import Example
from gpulab.kernels.sanitizer import Problem
from gpulab.kernels.tracing import Line
from gpulab.kernels.verdicts import Case, Output, Verdict

_CAUSES = ("uneven barrier", "out of bounds", "race", "unset shared memory")  # each can bring about those after it
_LISTED = 4  # of the elements that a thread read


def for_faults(kernel: Kernel, examples: list[Example], cases: list[Case]) -> Problem:
    """The likeliest cause, in the smallest case that shows it."""
    for kind in _CAUSES:
        for case in cases:
            if found := next((problem for problem in case.problems if problem.kind == kind), None):
                return replace(found, message=f"At {case.label}, {found.message}")
    faulty = [(*pair, x) for pair in zip(examples, cases, strict=False) for x in pair[1].outputs if x.verdicts.any()]
    # An output that is written in part shows where the writing stops.
    example, case, output = min(faulty, key=lambda each: bool((each[2].verdicts == Verdict.UNWRITTEN).all()))
    found = _for_values(kernel, example, output, trace(kernel, **example.given))
    return replace(found, message=f"At {case.label}, {found.message}")


def _for_values(kernel: Kernel, example: Example, output: Output, seen: Trace) -> Problem:
    verdict = Verdict(output.verdicts.max())
    cell = int(output.verdicts.argmax())
    name = _element(output.name, output.got.shape, cell)
    stores = _accesses(seen, output.name, "write", "atomic")
    if verdict is Verdict.UNWRITTEN:
        if not stores.size:
            return Problem(verdict.label, f"no thread writes to {output.name}.")
        count = f"{(output.verdicts == verdict).sum():,} of {output.got.size:,} cells stay unset"
        started = f"{counted(int(np.prod(seen.grid)), 'workgroup')} of {np.prod(seen.workgroup_size)} threads"
        message = f"no thread writes {name}: {count}, with {started}. Do the index and its bounds check cover them all?"
        return Problem(verdict.label, message, _excerpt(kernel, seen.lines[seen.accesses.line[stores[0]]]))
    if verdict is not Verdict.WRONG or output.wanted is None:
        return output.problems()[0]

    message = f"{name} is {output.got.flat[cell]:.6g} and should be {output.wanted.flat[cell]:.6g}."
    shapes = {key: example.given[key].shape for key, role in kernel.roles.items() if role == "input"}
    if ignored := [key for key in shapes if seen.complete and not seen.loads[key]]:
        return Problem("input not read", f"{message} No thread ever reads {' or '.join(ignored)}.")
    made, excerpt = seen.accesses, ""
    own = stores[(made.element[stores] <= cell) & (cell < (made.element + made.width)[stores])]
    if own.size:
        message += f" {_story(seen, int(own[-1]), shapes)}"
        excerpt = _excerpt(kernel, seen.lines[made.line[own[-1]]])
    for key, shape in shapes.items() if seen.complete else ():
        if (unread := np.setdiff1d(np.arange(np.prod(shape)), _elements(seen, _accesses(seen, key, "read")))).size:
            message += f" No thread reads {_element(key, shape, int(unread[0]))}."
            break
    if not np.isfinite(output.got.flat[cell]):
        message += " Look for an exp that overflows, a division by zero, or infinity minus infinity."
    return Problem(verdict.label, message, excerpt)


def _story(seen: Trace, store: int, shapes: dict[str, tuple[int, ...]]) -> str:
    """Who made this store, and what that thread had read."""
    made = seen.accesses
    earlier = np.flatnonzero((made.workgroup == made.workgroup[store]) & (made.thread == made.thread[store]))
    read: dict[str, None] = {}
    for access in earlier[earlier < store]:
        line, element = seen.lines[made.line[access]], int(made.element[access])
        if line.kind == "read" and (line.is_shared or line.array in shapes):
            read[f"shared {line.array}" if line.is_shared else _element(line.array, shapes[line.array], element)] = None
    names = list(read)
    listed = ", ".join(names if len(names) <= _LISTED else [*names[:2], "...", *names[-2:]]) or "nothing"
    return f"Thread {made.thread[store]} of workgroup {made.workgroup[store]} writes it, after reading {listed}."


def for_budget(
    exercise: Exercise, kernel: Kernel, example: Example, seen: Trace, spent: dict[str, int]
) -> Problem | None:
    """The line that spends most of the first limit that is broken, if one is."""
    for measure, limit in exercise.budget.limits.items():
        if spent[measure] > limit:
            if measure == "reads" and (again := _read_again(seen)).size >= spent[measure] - limit:
                line = seen.lines[np.bincount(seen.accesses.line[again]).argmax()]
                finding = f"On {line.place} a thread reads the element of {line.array} that it has just read."
                advice = "Read it once, into a variable."
            else:
                (line, finding), advice = _culprit(measure, seen), exercise.advice
            message = f"{spent[measure]:,} {MEASURES[measure].label}, where {limit:,} are allowed. {finding} {advice}"
            return Problem("over budget", message.rstrip(), _excerpt(kernel, line))
    if not seen.complete:
        return Problem("not counted", f"At {example.label}, there are more threads or accesses than a trace can count.")
    return None


def _read_again(seen: Trace) -> np.ndarray:
    """The reads that repeat their thread's last one of that buffer, with no barrier between."""
    made, found = seen.accesses, []
    for buffer in seen.loads:
        reads = _accesses(seen, buffer, "read")
        keys = np.stack([made.workgroup, made.thread, made.step, made.element])[:, reads]
        found.append(reads[1:][(keys[:, 1:] == keys[:, :-1]).all(0)])
    return np.concatenate(found)


def _culprit(measure: str, seen: Trace) -> tuple[Line, str]:
    if measure == "per_thread":
        made, (threads, counts) = seen.accesses, accesses_by_thread(seen)
        own = threads == counts.argmax()
        places = [line.place for line in seen.lines]  # one line of code has an entry for each array and kind of access
        firsts = np.array([places.index(place) for place in places])
        by_line, first = np.bincount(firsts[made.line[own]]), own.argmax()
        line = seen.lines[by_line.argmax()]
        who = f"thread {made.thread[first]} of workgroup {made.workgroup[first]}"
        average = counts.sum() / (len(seen.workgroups) * np.prod(seen.workgroup_size))
        return line, f"It is {who}, with {by_line.max():,} of them on {line.place}; the average is {average:,.0f}."
    lines = [line for line in seen.lines if line.is_shared == (measure == "conflicts")]
    if measure in ("transactions", "conflicts"):
        line = max(lines, key=lambda line: (line.waste, line.transactions))
        return line, line.verdict if line.waste else f"Most are for {line.array}, on {line.place}."
    is_read = measure == "reads"
    lines = [line for line in lines if (line.kind == "read") == is_read]

    def repeats(line: Line) -> int:
        touched = _elements(seen, _accesses(seen, line.array, line.kind))
        return touched.size - np.unique(touched).size

    line = max(lines, key=lambda line: (repeats(line), line.accesses))
    touched = _elements(seen, _accesses(seen, line.array, line.kind))
    verb, times = "read" if is_read else "written", touched.size / np.unique(touched).size
    return line, f"An element of {line.array} is {verb} {times:.3g} times on average, as on {line.place}."


def _accesses(seen: Trace, buffer: str, *kinds: str) -> np.ndarray:
    """Their positions in the trace."""
    lines = [i for i, each in enumerate(seen.lines) if each.array == buffer and each.kind in kinds]
    return np.flatnonzero(np.isin(seen.accesses.line, lines))


def _elements(seen: Trace, accesses: np.ndarray) -> np.ndarray:
    return seen.accesses.touched(accesses)[0]


def _element(name: str, shape: tuple[int, ...], cell: int) -> str:
    if len(shape) < 2 or cell >= np.prod(shape):
        return f"{name}[{cell}]"
    return f"{name}({', '.join(map(str, np.unravel_index(cell, shape)))})"


def _excerpt(kernel: Kernel, line: Line) -> str:
    return kernel.listing.excerpt(line.file, line.line)
