"""`check`: a kernel against a reference, over awkward sizes."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpulab.autograd.numerical import GradcheckError, gradcheck
from gpulab.graph import no_grad
from gpulab.kernels import references
from gpulab.kernels.examples import Example, Examples, Inputs
from gpulab.kernels.kernel import Kernel
from gpulab.kernels.pairing import GRAD, KernelOp, forward_of
from gpulab.kernels.sanitizer import Problem
from gpulab.kernels.verdicts import Case, judge
from gpulab.ops.random import fork_rng, randn
from gpulab.runtime import device as runtime
from gpulab.tensors.tensor import Tensor

_CARRIED_SCALE = 0.05  # a case of one cell says nothing of a typical value, so it borrows this much of the largest
_READABLE = 1500  # cells, in the case that is drawn


@dataclass(frozen=True, repr=False)
class Check:
    """What `check` found. It is true if every case passed."""

    name: str
    cases: list[Case]
    compared: bool  # with a reference

    @property
    def passed(self) -> bool:
        return all(case.passed for case in self.cases)

    @property
    def shown(self) -> Case | None:
        """The failed case that is best to look at."""
        return max((case for case in self.cases if not case.passed), key=_merit, default=None)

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
        failed, count = sum(not case.passed for case in self.cases), len(self.cases)
        if failed:
            return f"fails {failed} of {count} cases"
        errors = [case.error for case in self.cases if case.error is not None]
        remark = (
            f"the largest error is {max(errors):.2g}" if errors else "no reference was given to compare values with"
        )
        return f"passes {f'all {count} cases' if count > 1 else 'its one case'}; {remark}"

    def place(self, case: Case) -> str:
        return f"{case.kernel} at {case.label}" if case.kernel != self.name else f"At {case.label}"

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        faults = [
            f"{self.place(case)}: {textwrap.indent(str(problem), '  ').lstrip()}" for case, problem in self.problems
        ]
        return "\n".join([f"{self.name} {self.headline}", *faults])


def _merit(case: Case) -> tuple[bool, float]:
    """A case is good to look at if it has many kinds of fault, and is large enough for a pattern but not too large."""
    cells = max((output.got.size for output in case.outputs), default=0)
    is_thin = all(output.got.ndim > 1 and min(output.got.shape) < 4 for output in case.outputs)
    kinds = {problem.kind for problem in case.problems if problem.subject}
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
    race or a barrier that some threads miss. For an op from `gl.differentiable` it checks the backward too.

    `reference` is a NumPy or gpulab function, or another kernel. It takes the kernel's inputs by name or in order.
    Inputs are random unless `arguments` gives them, or `inputs`, a function from sizes to a dict of arguments. A size
    in `arguments` is a number or a list to try. A value passes within `atol + rtol * |expected|`; by default `rtol`
    suits the type (1e-4 for float32), and `atol` is that share of a typical value.
    """
    runtime.current().stream.refuse_in_capture("check")
    forward = forward_of(kernel)
    with no_grad():
        examples = Examples(forward, inputs, arguments).awkward()
        cases = judge_all(forward, examples, reference, rtol, atol)
        if isinstance(kernel, KernelOp) and all(case.passed for case in cases):
            for backward in kernel.backwards:
                cases += judge_all(backward, [_for_backward(kernel, backward, each) for each in examples])
    if isinstance(kernel, KernelOp) and all(case.passed for case in cases):
        cases += [_differences(kernel, example) for example in _small(examples)]
    return Check(kernel.name, cases, reference is not None)


def judge_all(
    kernel: Kernel,
    examples: list[Example],
    reference: Callable[..., Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> list[Case]:
    for example in examples:
        kernel.prepare(example.given)  # a wrong argument is named before the reference trips over it
    wanted = [{} if reference is None else references.expected(reference, kernel, example) for example in examples]
    scales = {name: _CARRIED_SCALE * max(references.typical_size(each[name]) for each in wanted) for name in wanted[0]}
    cases = []
    for example, right in zip(examples, wanted, strict=True):
        cases.append(judge(kernel, example, right, rtol, atol, scales))
        if not cases[-1].outputs:
            break
    return cases


def _for_backward(op: KernelOp, backward: Kernel, example: Example) -> Example:
    launch = op.forward.prepare(example.given, guard=True)
    launch.run()
    with fork_rng():
        gradients = {GRAD + name: randn(launch.tensors[name].shape) for name in op.outputs}
    return Example(example.sizes, op.arguments_for(backward, launch.tensors | gradients, launch.values))


def _small(examples: list[Example]) -> list[Example]:
    """Finite differences need two runs for each element, so they get a small case and a middling one."""
    uneven = [each for each in examples if all(size > 1 and size % 16 for size in each.sizes.values())] or examples
    return [uneven[i] for i in sorted({0, min(len(uneven) - 1, 2)})]


def _differences(op: KernelOp, example: Example) -> Case:
    problems = []
    for name in op.differentiated:
        x: Tensor = example.given[name].float().clone().requires_grad_()
        try:
            gradcheck(lambda x, name=name: op(**example.given | {name: x}), x, samples=48)
        except GradcheckError as error:
            text = str(error).removeprefix("gradcheck: ").replace("input 0", name).replace("the input", name)
            problems.append(Problem("wrong gradient", text, subject=name))
    return Case("gradcheck", example.label, problems)
