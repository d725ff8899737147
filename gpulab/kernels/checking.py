"""`check`: a kernel against a reference, over awkward sizes."""

from __future__ import annotations

import functools
import math
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpulab.autograd.numerical import compare_gradient
from gpulab.graph import no_grad
from gpulab.kernels import references
from gpulab.kernels.domains import find_ranges
from gpulab.kernels.examples import Example, Examples, Inputs, Ranges
from gpulab.kernels.kernel import Kernel
from gpulab.kernels.pairing import GRAD, KernelOp, forward_of, refuse_stale
from gpulab.kernels.sanitizer import Problem
from gpulab.kernels.verdicts import Case, judge, results
from gpulab.ops.random import fork_rng, randn
from gpulab.runtime import device as runtime
from gpulab.tensors.tensor import Tensor

GRADIENTS = "gradcheck"  # in place of a kernel's name, for the cases that compare gradients

_SAMPLES = 8  # of a gradient's elements, beside those that a search and the corners give
_CARRIED_SCALE = 0.05  # a case of one cell says nothing of a typical value, so it borrows this much of the largest
_READABLE = 1500  # cells, in the case that is drawn


@dataclass(frozen=True, repr=False)
class Check:
    """What `check` found. It is true if no case failed, and each kind of case could be judged at some size."""

    name: str
    cases: list[Case]
    compared: bool  # with a reference
    ranges: Ranges  # of the inputs that standard normal values did not suit

    @property
    def passed(self) -> bool:
        proven = {case.kernel for case in self.cases if case.passed}
        return all(case.kernel in proven and not case.problems for case in self.cases)

    @property
    def shown(self) -> Case | None:
        """The failed case that is best to look at."""
        return max((case for case in self.cases if case.problems), key=_merit, default=None)

    @property
    def problems(self) -> list[tuple[Case, Problem]]:
        """Each distinct fault once, with a case that has it."""
        found: dict[object, tuple[Case, Problem]] = {}
        for case in sorted(self.cases, key=_merit, reverse=True):
            for problem in case.problems:
                found.setdefault((case.kernel, problem.kind, problem.excerpt, problem.subject), (case, problem))
        return sorted(found.values(), key=lambda pair: not pair[1].excerpt)  # causes before effects

    @property
    def headline(self) -> str:
        failed, count = sum(bool(case.problems) for case in self.cases), len(self.cases)
        unknown = sum(bool(case.unknown) for case in self.cases)
        if failed:
            return f"fails {failed} of {count} cases"
        if not self.passed:
            return f"could not be judged in {unknown} of {count} cases"
        errors = [case.error for case in self.cases if case.error is not None]
        remark = (
            f"the largest error is {max(errors):.2g}" if errors else "no reference was given to compare values with"
        )
        if unknown:
            return f"passes {count - unknown} of {count} cases, and {unknown} could not be judged; {remark}"
        return f"passes {f'all {count} cases' if count > 1 else 'its one case'}; {remark}"

    @property
    def remarks(self) -> list[str]:
        """Where the inputs came from, if that is not the usual, and why any cases could not be judged."""
        drawn = ", ".join(f"{name} from {low:g} to {high:g}" for name, (low, high) in self.ranges.items())
        found = [f"Normal numbers gave NaN or infinity, so inputs were drawn from a range: {drawn}."] * bool(drawn)
        for reason in dict.fromkeys(case.unknown for case in self.cases if case.unknown):
            labels = "; ".join(case.label for case in self.cases if case.unknown == reason)
            found.append(
                f"Not judged at {labels}: {reason}."
                + " Give inputs that suit it." * (not self.passed and not self.shown)
            )
        return found

    def place(self, case: Case) -> str:
        return f"{case.kernel} at {case.label}" if case.kernel != self.name else f"At {case.label}"

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        faults = [
            f"{self.place(case)}: {textwrap.indent(str(problem), '  ').lstrip()}" for case, problem in self.problems
        ]
        return "\n".join([f"{self.name} {self.headline}", *faults, *self.remarks])


def _merit(case: Case) -> tuple[bool, float]:
    """A case is good to look at if it has many kinds of fault, and is large enough for a pattern but not too large."""
    cells = max((output.got.size for output in case.outputs), default=0)
    is_thin = all(output.got.ndim > 1 and min(output.got.shape) < 4 for output in case.outputs)
    kinds = {problem.kind for problem in case.problems if problem.subject}
    if case.kernel == GRADIENTS:  # it has no picture, and several elements tell more than one
        return False, -float(any("of the 1 elements" in problem.message for problem in case.problems))
    return bool(kinds), len(kinds) - abs(math.log((cells + 1) / _READABLE)) - 3 * is_thin


def check(
    kernel: Kernel | KernelOp,
    reference: Callable[..., Any] | None = None,
    /,
    *,
    inputs: Inputs | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    **arguments: Any,
) -> Check:
    """Runs a kernel at awkward sizes and says where it is wrong: `assert gl.kernels.check(matmul, np.matmul)`.

    It finds wrong values, cells that are never written or change between runs, and the lines with a stray index, a
    race or a barrier that some threads miss. For an op from `gl.differentiable` it checks the backward too,
    and compares the gradients with finite differences at every size.

    `reference` is a NumPy or gpulab function, or another kernel. It takes the kernel's inputs by name or in order.
    Inputs are random unless `arguments` gives them, or `inputs`, a function from sizes to a dict of arguments. A size
    in `arguments` is a number or a list to try. A value passes within `atol + rtol * |expected|`; by default `rtol`
    suits the type (1e-4 for float32), and `atol` is that share of a typical value. Random inputs are kept to where the
    reference is finite.
    """
    runtime.current().stream.refuse_in_capture("check")
    forward = forward_of(kernel)
    refuse_stale(kernel, reference)
    references.refuse_negative(rtol=rtol, atol=atol)
    with no_grad():
        examples, ranges = suited(forward, Examples(forward, inputs, arguments).awkward(), reference)
        cases = judge_all(forward, examples, reference, rtol, atol)
        if isinstance(kernel, KernelOp):
            kernel.paired()
            # With no reference the kernel itself shows its domain, now that it is known to be safe to run.
            if reference is None and (sound := _sound(examples, cases)):
                ranges = find_ranges(sound, functools.partial(results, forward))
                examples = [example.within(ranges) for example in examples]
                cases = judge_all(forward, examples) if ranges else cases
            examples = _sound(examples, cases)
            for backward in kernel.backwards:
                own = judge_all(backward, [_for_backward(kernel, backward, each) for each in examples])
                cases, examples = cases + own, _sound(examples, own)
            cases += [_compare_gradients(kernel, example) for example in examples]
    return Check(kernel.name, cases, reference is not None, ranges)


def suited(
    kernel: Kernel, examples: list[Example], reference: Callable[..., Any] | None
) -> tuple[list[Example], Ranges]:
    """The examples with their made-up inputs inside the reference's domain, and the ranges that this took."""
    for example in examples:
        kernel.prepare(example.given)  # a wrong argument is named before the reference trips over it
    if reference is None:
        return examples, {}
    ranges = find_ranges(examples, functools.partial(references.expected, reference, kernel))
    return [example.within(ranges) for example in examples], ranges


def judge_all(
    kernel: Kernel,
    examples: list[Example],
    reference: Callable[..., Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> list[Case]:
    wanted = [{} if reference is None else references.expected(reference, kernel, example) for example in examples]
    scales = {
        name: _CARRIED_SCALE * max(references.typical_size(each[name]) for each in wanted)
        for name in set().union(*wanted)
    }
    cases = []
    for example, right in zip(examples, wanted, strict=True):
        leeway: Callable[[], references.Arrays] = dict
        if reference is not None:
            leeway = functools.cache(functools.partial(references.leeway, reference, kernel, example, right))
        cases.append(judge(kernel, example, right, rtol, atol, scales, leeway))
        if not cases[-1].outputs:
            break
    return cases


def _sound(examples: list[Example], cases: list[Case]) -> list[Example]:
    """The examples that showed no fault, and so are worth going on with."""
    return [example for example, case in zip(examples, cases, strict=False) if not case.problems]


def _for_backward(op: KernelOp, backward: Kernel, example: Example) -> Example:
    launch = op.forward.prepare(example.given, guard=True)
    launch.run()
    tensors = launch.tensors
    with fork_rng():
        gradients = {GRAD + name: randn(tensors[name].shape).to(tensors[name].dtype) for name in op.outputs}
    numbers = op.handed_on(example.given, launch, backward)
    return Example(example.sizes, op.arguments_for(backward, tensors | gradients, numbers))


def _compare_gradients(op: KernelOp, example: Example) -> Case:
    problems, unknown = [], ""
    for name in op.differentiated:

        def run(x: Tensor, name: str = name) -> Any:
            return op(**example.given | {name: x})

        x = example.given[name].to(op.forward.declared.operands[name].dtype).clone().requires_grad_()
        found = compare_gradient(run, x, name, _SAMPLES)
        problems += [Problem("wrong gradient", found.wrong, subject=name)] * bool(found.wrong)
        unknown = unknown or found.unknown
    return Case(GRADIENTS, example.label, problems, unknown="" if problems else unknown)
