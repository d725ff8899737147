"""Marks one answer: its values, its races and its budget."""

from __future__ import annotations

import functools
import textwrap
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpulab import kernels
from gpulab.course import hints
from gpulab.course.exercise import Exercise
from gpulab.course.measures import MEASURES
from gpulab.errors import LimitError, ShaderError
from gpulab.graph import no_grad
from gpulab.kernels import Kernel
from gpulab.kernels.checking import judge_all, suited
from gpulab.kernels.examples import Example, Examples, Inputs
from gpulab.kernels.sanitizer import Problem
from gpulab.kernels.verdicts import Case
from gpulab.ops.creation import tensor
from gpulab.runtime.compiler.declarations import Operand
from gpulab.tensors.tensor import Tensor

FULL_MARKS = 3


@dataclass(frozen=True, repr=False)
class Result:
    """How an answer did. It is true with full marks, and otherwise has one `hint`.

    `values`, `safe` and `within_budget` are None where an earlier fault kept them from being judged.
    """

    exercise: Exercise
    cases: list[Case] = field(default_factory=list)
    spent: dict[str, int] = field(default_factory=dict)  # by measure
    values: bool | None = None
    safe: bool | None = None
    within_budget: bool | None = None
    hint: Problem | None = None

    @property
    def verdicts(self) -> dict[str, bool | None]:
        return {"values": self.values, "races": self.safe, "budget": self.within_budget}

    @property
    def marks(self) -> int:
        """Each counts only with those before it, since a kernel that does nothing has no race and spends nothing."""
        return [*map(bool, self.verdicts.values()), False].index(False)

    @property
    def headline(self) -> str:
        return f"{self.marks} of {FULL_MARKS} marks"

    def __bool__(self) -> bool:
        return self.marks == FULL_MARKS

    def __repr__(self) -> str:
        words = {True: "passed", False: "failed", None: "not judged"}
        lines = [f"{name}: {words[verdict]}" for name, verdict in self.verdicts.items()]
        limits = self.exercise.budget.limits
        lines += [f"  {count:,} {MEASURES[key].label}, of {limits[key]:,}" for key, count in self.spent.items()]
        lines += [f"Hint: {self.hint}"] * (self.hint is not None)
        return f"{self.exercise.name}: {self.headline}\n" + textwrap.indent("\n".join(lines), "  ")


def mark(exercise: Exercise, answer: Kernel | str) -> Result:
    """Checks a kernel, or its source, as an answer to the exercise."""
    *_, result = stages(exercise, answer if isinstance(answer, Kernel) else Kernel(answer, exercise.name))
    return result


def stages(exercise: Exercise, kernel: Kernel) -> Iterator[Result]:
    """The result as it grows, so that a grader knows what was earned if the trace never ends."""
    kernel.refuse_stale()
    result = Result(exercise, hint=_changed_declaration(exercise, kernel))
    if result.hint is None:
        examples, counted = _examples(exercise, kernel)
        try:
            yield (result := _judged(exercise, kernel, examples))
            result = _traced(result, kernel, examples, counted)
        except (ShaderError, LimitError) as error:  # such as a constant of its own with no default, or an empty grid
            result = replace(result, hint=Problem("does not run", str(error)))
    yield result


def as_counted(exercise: Exercise, kernel: Kernel) -> dict[str, Any]:
    """The arguments with which `trace` sees an answer as its budget does; none, if it has other tensors."""
    if _changed_declaration(exercise, kernel):
        return {}
    return {"inputs": _inputs(exercise, _random(kernel)), **exercise.budget.at}


def _judged(exercise: Exercise, kernel: Kernel, examples: list[Example]) -> Result:
    with no_grad():
        cases = judge_all(kernel, examples, exercise.reference, exercise.rtol)
    if not any(case.passed or case.problems for case in cases):
        raise ValueError(f"{exercise.name}: {cases[0].unknown}; give the exercise inputs that suit it")
    problems = [problem for case in cases for problem in case.problems]
    is_wrong, is_safe = any(each.subject for each in problems), all(each.subject for each in problems)
    ran_all = all(case.outputs for case in cases)
    return Result(exercise, cases, values=False if is_wrong else ran_all or None, safe=is_safe)


def _traced(result: Result, kernel: Kernel, examples: list[Example], counted: Example) -> Result:
    """With a hint for its faults, or else with what it spends."""
    if not (result.values and result.safe):
        return replace(result, hint=hints.for_faults(kernel, examples, result.cases))
    exercise, trace = result.exercise, kernels.trace(kernel, **counted.given)
    spent = {measure: MEASURES[measure].count(trace) for measure in exercise.budget.limits}
    hint = hints.for_budget(exercise, kernel, counted, trace, spent)
    return replace(result, spent=spent, within_budget=hint is None, hint=hint)


def _changed_declaration(exercise: Exercise, kernel: Kernel) -> Problem | None:
    """Other types would loosen the tolerance, and a `coherent` buffer is not searched for races."""

    def spelled(operand: Operand) -> str:
        return " ".join([operand.role, *operand.qualifiers & {"coherent"}, operand.type, str(operand)])

    wanted, got = (list(map(spelled, each.operands.values())) for each in (exercise.declared, kernel.declared))
    constants = exercise.declared.constants
    has_tensors = [each.replace(" ", "") for each in got] == [each.replace(" ", "") for each in wanted]
    if has_tensors and len(kernel.roles) == len(wanted) and constants.items() <= kernel.declared.constants.items():
        return None
    lines = [*wanted, *(f"constant {kind} {name}" for name, kind in constants.items())]
    message = "Keep the starter's tensors and constants, in their order, and add no tensor:"
    return Problem("changed declarations", message, "\n".join(f"{line};" for line in lines))


def _examples(exercise: Exercise, kernel: Kernel) -> tuple[list[Example], Example]:
    """Calls at awkward sizes and at the budget's, smallest first; and that at the budget's."""
    random = _random(kernel)
    inputs = _inputs(exercise, random)
    starter = Kernel(exercise.starter, exercise.name)  # the answer has no say in the sizes
    made = [
        *Examples(starter, inputs, exercise.sizes).awkward(),
        *Examples(starter, inputs, exercise.budget.at).awkward(),
    ]
    examples, ranges = suited(starter, made, exercise.reference)
    examples = [_drawn_again(example, ranges, random) for example in examples]
    by_label = {example.label: example for example in examples}
    return sorted(by_label.values(), key=lambda example: np.prod(list(example.sizes.values()))), examples[-1]


def _random(kernel: Kernel) -> np.random.Generator:
    """The answer's own text is the seed. So it always gets the same marks, and no results can be written into it."""
    return np.random.default_rng(zlib.crc32("".join(kernel.source.split()).encode()))


def _inputs(exercise: Exercise, random: np.random.Generator) -> Inputs | None:
    return functools.partial(exercise.inputs, random) if exercise.inputs else None


def _drawn_again(example: Example, ranges: dict[str, tuple[float, float]], random: np.random.Generator) -> Example:
    given = dict(example.given)
    for name in example.made_up:
        if isinstance(old := given[name], Tensor):
            values = random.uniform(*ranges[name], old.shape) if name in ranges else random.standard_normal(old.shape)
            given[name] = tensor(np.asarray(values, np.float32), old.dtype)
    return replace(example, given=given)
