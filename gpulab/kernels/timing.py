"""`bench`: kernels and other functions, timed side by side on the same arguments."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpulab.autograd.engine import grad
from gpulab.graph import set_grad_enabled
from gpulab.inspect.profiler.profile import Profile, profile
from gpulab.inspect.profiler.roofline import Ceilings, ceilings
from gpulab.inspect.text import device_label, format_count, format_time, text_table
from gpulab.kernels import references
from gpulab.kernels.examples import Example, Examples, Inputs
from gpulab.kernels.kernel import Kernel
from gpulab.kernels.pairing import GRAD, KernelOp, forward_of, refuse_stale
from gpulab.ops.random import fork_rng, randn
from gpulab.runtime import device as runtime
from gpulab.tensors.tensor import Tensor
from gpulab.tuning.measuring import device_seconds, raise_clocks

COLUMNS = ("variant", "median", "spread", "runs", "speed-up", "arithmetic", "memory", "of the ceiling")

_FEWEST_RUNS, _MOST_RUNS = 5, 100
_NOT_ON_THE_GPU = (
    "bench: {} ran nothing on the GPU, so there is nothing to time. Time gpulab's own function; NumPy's are for `check`"
)
_SECONDS_EACH = 0.2


@dataclass(frozen=True)
class Timing:
    """The runs of one variant. `agrees` says whether its results are those of the first."""

    name: str
    times_us: list[float]
    agrees: bool = True
    on_cooperative_matrices: bool = False

    @property
    def median_us(self) -> float:
        return float(np.median(self.times_us))

    @property
    def quartiles_us(self) -> tuple[float, float]:
        """Half of the runs lie between these."""
        low, high = np.percentile(self.times_us, [25, 75])
        return float(low), float(high)

    @property
    def spread(self) -> str:
        low, high = self.quartiles_us
        return f"±{(high - low) / 2 / self.median_us:.1%}"


@dataclass(frozen=True, repr=False)
class Benchmark:
    """What `bench` measured. `flops` and `bytes` are the least that the job takes, so they hold for every variant."""

    label: str  # the sizes
    timings: list[Timing]
    flops: int
    bytes: int
    ceilings: Ceilings
    notes: list[str]

    def __getitem__(self, name: str) -> Timing:
        return {timing.name: timing for timing in self.timings}[name]

    def bound(self, timing: Timing) -> tuple[str, float]:
        """The ceiling that limits a variant, and the share of it that is reached."""
        peak = (timing.on_cooperative_matrices and self.ceilings.matrix_flops) or self.ceilings.flops
        least = {"arithmetic": 1e6 * self.flops / peak, "memory": 1e6 * self.bytes / self.ceilings.bandwidth}
        least["latency"] = self.ceilings.latency_us or 0.0
        by = max(least, key=least.__getitem__)
        return by, least[by] / timing.median_us

    def cells(self, timing: Timing) -> list[str]:
        median, (by, reached) = timing.median_us, self.bound(timing)
        return [
            *(timing.name, format_time(median), timing.spread, str(len(timing.times_us))),
            f"{self.timings[0].median_us / median:.2f}×",
            *(format_count(1e6 * self.flops / median, "FLOP/s"), format_count(1e6 * self.bytes / median, "B/s")),
            f"{reached:.0%} of {by}" if reached >= 0.1 else f"{reached:.1%} of {by}",
        ]

    @property
    def remarks(self) -> list[str]:
        beyond = any(self.bound(each)[1] > 1 and self.bound(each)[0] == "memory" for each in self.timings)
        return self.notes + ["Data that fits in a cache can pass the memory ceiling; try larger sizes."] * beyond

    @property
    def warnings(self) -> list[str]:
        first = self.timings[0].name
        return [f"{each.name} does not give the results of {first}." for each in self.timings if not each.agrees]

    def __repr__(self) -> str:
        table = text_table(COLUMNS, map(self.cells, self.timings), COLUMNS[1:])
        return "\n".join(
            [f"{self.label} on {device_label(self.ceilings.device)}", table, *self.warnings, *self.remarks]
        )


def bench(
    *variants: Callable[..., Any],
    inputs: Inputs | None = None,
    repeats: int | None = None,
    flops: int | None = None,
    backward: bool = False,
    **arguments: Any,
) -> Benchmark:
    """Times kernels by the GPU's timestamps: `gl.kernels.bench(naive, tiled, gl.matmul, m=512, n=512, k=512)`.

    A variant is a kernel or any function of tensors. All get the arguments of the first kernel, which are made as for
    `check`; sizes that are not given are large. They take turns, `repeats` times or for about 0.2 s each. A kernel's
    FLOPs come from its `flops` declaration, or from the argument here. With `backward`, the first variant is an op from
    `gl.differentiable`, and each run also works out the gradients.
    """
    runtime.current().stream.refuse_in_capture("bench")
    refuse_stale(*variants)
    if backward and not (variants and isinstance(variants[0], KernelOp)):
        raise TypeError("bench: to time backward, the first variant must be an op from gl.differentiable")
    functions: list[Any] = list(variants) if backward else _specialised(variants, arguments)
    kernel = next(each for each in map(forward_of, functions) if isinstance(each, Kernel))
    example = Examples(kernel, inputs, arguments).large()
    tensors = dict(kernel.prepare(example.given).tensors)
    if backward:
        with fork_rng():
            tensors |= {
                GRAD + name: randn(tensors[name].shape) for name in [*kernel.written, *functions[0].differentiated]
            }
    calls, firsts = [], []
    with set_grad_enabled(backward):
        for name, function in zip(_names(functions), functions, strict=True):
            if isinstance(function, np.ufunc):
                raise ValueError(_NOT_ON_THE_GPU.format(name))
            with references.blamed_on_function(f"bench: {name}", kernel, example):
                if backward:
                    calls.append(_with_backward(function, functions[0], example, tensors))
                else:
                    calls.append(references.bound(function, kernel, example.fresh(kernel)))
                with profile() as run:
                    result = calls[-1]()
            firsts.append(_first_run(name, result, run, kernel))
        times = time_calls(calls, repeats)
    timings = [
        Timing(
            first.name, own, references.agrees(first.results, firsts[0].results, tensors), first.on_cooperative_matrices
        )
        for first, own in zip(firsts, times, strict=True)
    ]
    built_in = [
        first.flops for first, each in zip(firsts, functions, strict=True) if not isinstance(forward_of(each), Kernel)
    ]
    flops = flops or next(filter(None, [first.declared_flops for first in firsts] + built_in), 0)
    notes = [] if flops else ["No kernel declares its `flops`, so one is counted for each element written."]
    for name in {each.label for i, each in enumerate(variants) if isinstance(each, Kernel) and each in variants[:i]}:
        notes.append(
            f"{name} is given twice. A cell that is run again changes its kernel, so give each version a name."
        )
    if "timestamps" not in runtime.current().info.features:
        notes.append("These are the host's times, and include the submission.")
    for each in functions:
        if isinstance(each, Kernel) and not each.fixed and (tuned := each.tuned_for(example.given)):
            notes.append(f"{each.name} runs as it was tuned: {each.specialise(**tuned).label}.")
    flops = flops or sum(tensors[name].numel() for name in kernel.written)
    moved = sum(x.nbytes * (2 if kernel.roles.get(name) == "inout" else 1) for name, x in tensors.items())
    return Benchmark(example.label + ", forward and backward" * backward, timings, flops, moved, ceilings(), notes)


def _specialised(variants: Sequence[Any], arguments: dict[str, Any]) -> list[Any]:
    """The variants, each kernel with those of the arguments that are its constants. These leave `arguments`."""
    functions = list(map(forward_of, variants))
    kernels = [each for each in functions if isinstance(each, Kernel)]
    if not kernels or not all(map(callable, functions)):
        raise TypeError("bench: takes functions and at least one gl.Kernel, which says what the arguments are")
    constants = {name: arguments.pop(name) for each in kernels for name in each.constants if name in arguments}
    for i, each in enumerate(functions):
        if isinstance(each, Kernel):
            functions[i] = each.specialise(**{name: constants[name] for name in each.constants if name in constants})
    return functions


class _Gradients(dict[str, Tensor]):
    """What a run with backward returns."""


def _with_backward(function: Any, op: KernelOp, example: Example, tensors: dict[str, Tensor]) -> Callable[[], Any]:
    leaves = {name: example.given[name].detach().requires_grad_() for name in op.differentiated}
    forward = references.bound(function, op.forward, example.given | leaves)

    def call() -> _Gradients:
        result = forward()
        outputs = result if isinstance(result, tuple) else (result,)
        gradients = grad(outputs, list(leaves.values()), [tensors[GRAD + name] for name in op.outputs])
        return _Gradients(zip([*op.outputs, *(GRAD + name for name in leaves)], [*outputs, *gradients], strict=True))

    return call


class _FirstRun(NamedTuple):
    name: str
    results: references.Arrays
    flops: int
    declared_flops: int  # by users' kernels
    on_cooperative_matrices: bool


def _first_run(name: str, result: Any, run: Profile, kernel: Kernel) -> _FirstRun:
    if isinstance(result, np.ndarray) or not run.dispatches:
        raise ValueError(_NOT_ON_THE_GPU.format(name))
    # A built-in shader holds the text for cooperative matrices whether or not it takes that path.
    marks = (
        (
            "coopMatMulAdd"
            if "#if COOPERATIVE_MATRIX" not in each.source and not each.step.assembly.built_in
            else "#define MMA_M "
        )
        in each.source
        for each in run.dispatches
    )
    declared = sum(each.flops for each in run.dispatches if not each.step.assembly.built_in)
    if isinstance(result, _Gradients):
        results = {key: references.host(x) for key, x in result.items()}
    else:
        results = references.by_output(kernel, result)
    return _FirstRun(name, results, sum(each.flops for each in run.dispatches), declared, any(marks))


def time_calls(calls: Sequence[Callable[[], Any]], repeats: int | None) -> list[list[float]]:
    """Microseconds for each run of each call. They take turns, so that a drifting clock treats all alike."""
    if repeats is not None and not (isinstance(repeats, int) and repeats >= 1):
        raise ValueError(f"repeats must be a whole number of at least 1, not {repeats!r}")
    for call in calls:
        device_seconds(call)  # builds its pipeline
    raise_clocks(calls[0])
    times: list[list[float]] = [[] for _ in calls]
    end = time.perf_counter() + _SECONDS_EACH * len(calls)
    for turn in range(repeats or _MOST_RUNS):
        if repeats is None and turn >= _FEWEST_RUNS and time.perf_counter() > end:
            break
        for call, own in zip(calls, times, strict=True):
            own.append(1e6 * device_seconds(call))
    return times


def _names(functions: list[Any]) -> list[str]:
    names = list(map(_name, functions))
    return [f"{name} ({names[: i + 1].count(name)})" if names.count(name) > 1 else name for i, name in enumerate(names)]


def _name(function: Callable[..., Any]) -> str:
    if isinstance(function, Kernel):
        return function.label
    name = references.name_of(function)
    is_built_in = str(getattr(inspect.unwrap(function), "__module__", "")).startswith("gpulab.ops")
    return f"built-in {name}" if is_built_in else name
