"""Runs one call of a kernel on poisoned outputs, and gives a verdict on every cell that it should write."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from gpulab import dtypes
from gpulab.dtypes import DType
from gpulab.kernels import references
from gpulab.kernels.examples import Example
from gpulab.kernels.kernel import Kernel
from gpulab.kernels.references import Arrays
from gpulab.kernels.sanitizer import Problem
from gpulab.tensors.mapping import fill
from gpulab.tensors.tensor import Tensor

# Two values for each kind of type, which no result is likely to have and even bfloat16 holds exactly.
_POISONS = {"float": (float("nan"), -1504.0), "int": (1515870811, 1246382666), "bool": (True, False)}
_REPEATS = 3  # runs with the second poison


class Verdict(IntEnum):
    """Of one cell. Where several apply, the highest counts."""

    RIGHT = 0
    WRONG = 1
    STALE = 2
    CHANGING = 3
    UNWRITTEN = 4

    @property
    def label(self) -> str:
        return ("right", "wrong", "read before written", "changes between runs", "never written")[self]


@dataclass(frozen=True)
class Output:
    """A tensor that the kernel wrote. `verdicts` has a Verdict for each cell."""

    name: str
    got: np.ndarray
    wanted: np.ndarray | None
    verdicts: np.ndarray

    @property
    def error(self) -> float | None:
        """The largest difference from the reference, among the cells where both are finite."""
        if self.wanted is None:
            return None
        finite = np.isfinite(self.got) & np.isfinite(self.wanted)
        return float(np.abs(self.got[finite] - self.wanted[finite]).max(initial=0))

    def problems(self) -> list[Problem]:
        found = []
        for verdict in reversed(Verdict):
            cells = np.argwhere(self.verdicts == verdict)
            if verdict and len(cells):
                first = tuple(cells[0])
                count = f"{len(cells):,} of the {self.got.size:,} cells of {self.name}"
                text = f"{count}, from {self.name}{''.join(f'[{i}]' for i in first)} on, {self._fault(verdict, first)}"
                found.append(Problem(verdict.label, text, subject=self.name))
        return found

    def _fault(self, verdict: Verdict, first: tuple[int, ...]) -> str:
        if verdict is Verdict.WRONG and self.wanted is not None:
            return f"are wrong: the first is {self.got[first]:.7g} and should be {self.wanted[first]:.7g}."
        return {
            Verdict.STALE: "depend on what they held before. An output starts unset: write it before adding to it.",
            Verdict.CHANGING: "change from one run to the next.",
            Verdict.UNWRITTEN: "are never written. Are there enough threads, and is the index right?",
        }[verdict]


@dataclass(frozen=True)
class Case:
    """One call that was checked. If it showed no fault but proves nothing either, `unknown` says why."""

    kernel: str
    label: str  # its sizes
    problems: list[Problem]
    outputs: list[Output] = field(default_factory=list)
    unknown: str = ""

    @property
    def passed(self) -> bool:
        return not (self.problems or self.unknown)

    @property
    def error(self) -> float | None:
        return max((output.error for output in self.outputs if output.error is not None), default=None)


def watch(kernel: Kernel, example: Example) -> list[Problem]:
    """What the sanitizer finds in one run."""
    launch = kernel.prepare(example.fresh(kernel), guard=True, watch=True)
    sanitizer = launch.program.sanitizer
    assert sanitizer is not None
    buffers = sanitizer.buffers(math.prod(launch.grid))
    launch.run(**buffers)
    return sanitizer.problems(buffers, kernel.listing)


def run_poisoned(kernel: Kernel, example: Example, poison: int = 0) -> dict[str, Tensor]:
    """Every tensor of a guarded run whose outputs started with the first or the second poison."""
    launch = kernel.prepare(example.fresh(kernel), guard=True)
    for name, role in kernel.roles.items():
        if role == "output":
            fill(launch.tensors[name], _poisons(launch.tensors[name].dtype)[poison])
    launch.run()
    return launch.tensors


def results(kernel: Kernel, example: Example) -> Arrays:
    """What a guarded run writes."""
    tensors = run_poisoned(kernel, example, 1)
    return {name: references.written(kernel, name, tensors[name]) for name in kernel.written}


def judge(
    kernel: Kernel,
    example: Example,
    wanted: Arrays,
    rtol: float | None,
    atol: float | None,
    scales: dict[str, float],
    leeway: Callable[[], Arrays],
) -> Case:
    """`scales` are the least sizes that each output's errors are measured against.

    Under the default tolerances, a cell may also be off by its `leeway`, which is worked out only if one needs it.
    """
    problems = watch(kernel, example)
    if any(problem.kind == "uneven barrier" for problem in problems):  # not to be run again: a GPU may hang on it
        return Case(kernel.name, example.label, problems)
    runs = [run_poisoned(kernel, example, min(run, 1)) for run in range(1 + _REPEATS)]
    outputs = []
    for name in kernel.written:
        dtype, shape, right = runs[0][name].dtype, runs[0][name].shape, wanted.get(name)
        shape = shape if right is None else references.common_shape(name, shape, right.shape)
        got, second, *others = (references.written(kernel, name, run[name]).reshape(shape) for run in runs)
        verdicts = np.zeros(shape, np.uint8)
        if right is not None:
            right = right.reshape(shape)
            relative = references.default_rtol(runs[0], name) if rtol is None else rtol
            absolute = relative * (references.typical_size(right) + scales[name]) if atol is None else atol
            wrong = references.differs(got, right, relative, absolute)
            if wrong.any() and rtol is None and atol is None:
                with np.errstate(invalid="ignore"):
                    wrong &= ~(np.abs(got - right) <= leeway()[name].reshape(shape) * (1 + relative) + absolute)
            verdicts[wrong] = Verdict.WRONG
        poisons, is_poisoned = _poisons(dtype), kernel.roles[name] == "output"
        # A race can make two runs differ by chance, so a float counts as stale only if the NaN came through.
        carried = is_poisoned and (np.isnan(got) if dtype.is_floating_point else not problems)
        changed = ~_same(got, second)
        verdicts[changed] = Verdict.CHANGING
        verdicts[changed & carried] = Verdict.STALE
        for other in others:
            verdicts[~_same(second, other)] = Verdict.CHANGING
        verdicts[is_poisoned & _same(got, poisons[0]) & _same(second, poisons[1])] = Verdict.UNWRITTEN
        outputs.append(Output(name, got, right, verdicts))
    problems += [each for x in outputs for each in x.problems()]
    is_void = not problems and any(x.size for x in wanted.values()) and all(np.isnan(x).all() for x in wanted.values())
    return Case(kernel.name, example.label, problems, outputs, "the reference gives nothing but NaN" * is_void)


def _poisons(dtype: DType) -> tuple[float, float]:
    if dtype is dtypes.uint8:
        return 1, 2  # adding to these is unlikely to overflow
    return _POISONS["int" if dtype.is_integer else dtype.kind]


def _same(a: np.ndarray, b: np.ndarray | float) -> np.ndarray:
    return (a == b) | (np.isnan(a) & np.isnan(b))
