"""`trace` itself."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

from gpulab.errors import ShaderError
from gpulab.graph import no_grad
from gpulab.kernels.arguments import describe
from gpulab.kernels.examples import Examples, Inputs, listed
from gpulab.kernels.kernel import Kernel
from gpulab.kernels.pairing import KernelOp, forward_of, refuse_stale
from gpulab.kernels.tracing import subjects
from gpulab.kernels.tracing.analysis import analyse
from gpulab.kernels.tracing.costs import MemoryModel
from gpulab.kernels.tracing.recording import Recorder
from gpulab.kernels.tracing.report import Trace
from gpulab.runtime import device as runtime


def trace(
    kernel: Kernel | KernelOp | Callable[..., object],
    /,
    *positional: Any,
    inputs: Inputs | None = None,
    op: str | None = None,
    workgroups: int | Sequence[int] | None = None,
    subgroup_size: int = 32,
    transaction_bytes: int = 32,
    banks: int = 32,
    bank_bytes: int = 4,
    **arguments: Any,
) -> Trace:
    """Records which thread touches which element, and gives each line's memory transactions and bank conflicts.

        gl.kernels.trace(transpose, rows=64, columns=64).verdict
        gl.kernels.trace(gl.matmul, a, b)

    A kernel takes its arguments, sizes and `inputs` as in `check`, and runs on copies. Any other function is called
    once with the arguments, and its heaviest dispatch is traced, or the heaviest that is named `op`.

    The costs are those of a GPU with the given `subgroup_size`, `transaction_bytes`, `banks` and `bank_bytes`, whatever
    device runs the trace. A large grid is sampled, unless `workgroups` has the numbers of those to trace.
    """
    runtime.current().stream.refuse_in_capture("trace")
    model = MemoryModel(subgroup_size, transaction_bytes, banks, bank_bytes)
    if isinstance(kernel, (Kernel, KernelOp)):
        refuse_stale(kernel)
        forward = forward_of(kernel)
        given = forward.bind(positional, arguments | ({} if op is None else {"op": op}))
        with no_grad():
            subject = subjects.of_kernel(forward, Examples(forward, inputs, given).small())
    elif callable(kernel):
        named = arguments | ({} if inputs is None else {"inputs": inputs})
        subject = subjects.of_function(functools.partial(kernel, *positional, **named), op)
    else:
        raise TypeError(f"trace: needs a gl.Kernel or a function that runs ops, not {describe(kernel)}")
    chosen, groups = None if workgroups is None else listed(workgroups), math.prod(subject.grid)
    if not groups:
        raise ShaderError(f"{subject.name}: starts no workgroup, so there is nothing to trace")
    if chosen == [] or not all(isinstance(n, numbers.Integral) and 0 <= int(n) < groups for n in chosen or ()):
        raise ValueError(f"{subject.name}: its workgroups are numbered 0 to {groups - 1:,}, but got {workgroups!r}")
    with no_grad():
        recorder = Recorder(subject)
        return analyse(recorder, recorder.record(chosen and list(map(int, chosen))), model)
