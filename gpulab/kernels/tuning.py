"""`tune`: finds a kernel's fastest constants among those that give right results."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpulab.errors import LimitError, ShaderError
from gpulab.graph import no_grad
from gpulab.inspect.text import ABSENT, device_label, format_time, text_table
from gpulab.kernels import references, verdicts
from gpulab.kernels.arguments import blamed_on
from gpulab.kernels.checking import judge_all, suited
from gpulab.kernels.examples import Example, Examples, Inputs, listed
from gpulab.kernels.kernel import Kernel
from gpulab.kernels.pairing import KernelOp, forward_of, refuse_stale
from gpulab.kernels.remembered import Choice
from gpulab.kernels.timing import Timing, time_calls
from gpulab.runtime import device as runtime
from gpulab.runtime.vulkan.adapters import DeviceInfo

COLUMNS = ("constants", "median", "spread", "speed-up", "verdict")

_WORKGROUPS = (32, 64, 128, 256, 512, 1024)
_MOST_VARIANTS = 512


@dataclass
class Trial:
    """One choice of constants. One that is `rejected` says why."""

    constants: dict[str, Any]
    timing: Timing | None = None
    rejected: str = ""

    @property
    def label(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.constants.items())


@dataclass(frozen=True, repr=False)
class Tuning:
    """What `tune` found. `trials` are the accepted ones, fastest first, and then the rejected."""

    name: str
    label: str  # the sizes
    device: DeviceInfo
    trials: list[Trial]
    written: Trial  # the constants in the source
    earlier: Trial | None  # those that the call used until now, if it was tuned
    general: bool  # whether the best proved right at awkward sizes too
    saved: bool

    @property
    def best(self) -> dict[str, Any] | None:
        """The fastest constants that gave right results, if any did."""
        return None if self.trials[0].rejected else self.trials[0].constants

    @property
    def headline(self) -> str:
        if self.best is None:
            return "No variant gives right results, so nothing is remembered."
        calls = "Calls on this device use it from now on" if self.general else "Only calls with these shapes use it"
        reason = "" if self.general else ", since it is not known to be right at others"
        return (
            f"{self.trials[0].label} is the fastest. {calls}{reason}."
            + " It could not be saved for later sessions." * (not self.saved)
        )

    def cells(self, trial: Trial) -> list[str]:
        timing, base = trial.timing, self.written.timing
        if trial.rejected or timing is None:
            return [trial.label, ABSENT, ABSENT, ABSENT, f"rejected: {trial.rejected}"]
        gain = f"{base.median_us / timing.median_us:.2f}×" if base else ABSENT
        marks = {"best": self.trials[0], "as written": self.written, "as tuned before": self.earlier}
        verdict = ", ".join(mark for mark, marked in marks.items() if marked is trial)
        return [trial.label, format_time(timing.median_us), timing.spread, gain, verdict]

    def __repr__(self) -> str:
        table = text_table(COLUMNS, map(self.cells, self.trials), COLUMNS[1:-1])
        return f"{self.name} at {self.label} on {device_label(self.device)}\n{table}\n{self.headline}"


def tune(
    kernel: Kernel | KernelOp,
    reference: Callable[..., Any] | None = None,
    /,
    *,
    inputs: Inputs | None = None,
    repeats: int | None = None,
    rtol: float | None = None,
    **arguments: Any,
) -> Tuning:
    """Times every mix of constants and remembers the best: `gl.kernels.tune(tiled, np.matmul, TILE=[8, 16, 32])`.

    Each of `kernel.constants` in `arguments` has a list of values; with none, a body's workgroup size is swept. The
    other arguments are as for `bench`. A variant is rejected if it does not compile, differs from `reference` (by
    default the kernel as written), strays or races. The best is kept in the user's cache folder for this source and
    device, and calls that name no constant use it. Constants that are not swept stay as they were last tuned.
    """
    info = runtime.current().info
    runtime.current().stream.refuse_in_capture("tune")
    kernel = forward_of(kernel)
    refuse_stale(kernel, reference)
    references.refuse_negative(rtol=rtol)
    constants = kernel.constants if isinstance(kernel, Kernel) else {}
    space = {name: listed(arguments.pop(name)) for name in list(arguments) if name in constants}
    examples = Examples(kernel, inputs, arguments)
    space = _search_space(kernel, space)
    reference = kernel.specialise(**constants) if reference is None else reference
    variants: dict[str, Kernel] = {}
    with no_grad():
        (example,), _ = suited(kernel, [examples.large()], reference)
        trials, written, earlier = _trials(kernel, space, kernel.tuned_for(example.given))
        wanted = references.expected(reference, kernel, example)
        for name, x in kernel.prepare(example.given).tensors.items():
            if name in wanted:
                references.common_shape(name, x.shape, wanted[name].shape)
        for trial in trials:
            try:
                variant = kernel.specialise(**constants | trial.constants)
                tensors = verdicts.run_poisoned(variant, example)
                got = {name: references.written(kernel, name, tensors[name]) for name in wanted}
            except (ShaderError, LimitError) as error:
                trial.rejected = str(error).removeprefix(f"{kernel.name}: ").partition("\n")[0]
                continue
            if references.agrees(got, wanted, tensors, rtol):
                variants[trial.label] = variant
            else:
                trial.rejected = "wrong results"
        right = [trial for trial in trials if not trial.rejected]
        calls = [functools.partial(variants[trial.label], **example.fresh(kernel)) for trial in right]
        for trial, times in zip(right, time_calls(calls, repeats) if calls else [], strict=True):
            trial.timing = Timing(trial.label, times)
        trials.sort(key=lambda trial: trial.timing.median_us if trial.timing else math.inf)
        best = next(
            (each for each in trials if not each.rejected and _is_sound(variants[each.label], example, each)), None
        )
        general = saved = False
        if best is not None:
            other_sizes = Examples(
                kernel, inputs, {key: x for key, x in arguments.items() if key not in examples.names}
            )
            general = _is_general(variants[best.label], other_sizes, reference, rtol)
            signature, elements = kernel.signature(example.given)
            saved = kernel.remember(Choice(signature, elements, general, best.constants))
    trials.sort(key=lambda trial: bool(trial.rejected))
    return Tuning(kernel.name, example.label, info, trials, written, earlier, general, saved)


def _search_space(kernel: Kernel, space: dict[str, list[Any]]) -> dict[str, list[Any]]:
    if not space and "local_size_x" in kernel.constants:
        space = {"local_size_x": [size for size in _WORKGROUPS if size <= runtime.current().info.threads]}
    if not kernel.constants:
        raise ValueError(f"tune: {kernel.name} has no constant to sweep; give it one, such as `#define TILE 16`")
    if not space or not all(space.values()):
        raise ValueError(f"tune: give values to try for {' or '.join(kernel.constants)}")
    if (count := math.prod(map(len, space.values()))) > _MOST_VARIANTS:
        raise ValueError(
            f"tune: that makes {count:,} variants, and each must be compiled; try at most {_MOST_VARIANTS}"
        )
    if fixed := sorted(space.keys() & kernel.fixed.keys()):
        raise ValueError(f"tune: {fixed[0]} was fixed by specialise; sweep it on {kernel.name} itself")
    with blamed_on(kernel.name):
        return {name: [kernel.typed({name: value})[name] for value in values] for name, values in space.items()}


def _trials(
    kernel: Kernel, space: dict[str, list[Any]], tuned: dict[str, Any]
) -> tuple[list[Trial], Trial, Trial | None]:
    """All trials, and among them the one as written and the one as tuned before."""
    written = {name: value for name, value in kernel.constants.items() if name in space or name in tuned}
    earlier = written | tuned
    mixes = [earlier | dict(zip(space, mix, strict=True)) for mix in itertools.product(*space.values())]
    trials = {tuple(mix.values()): Trial(mix) for mix in [written, earlier, *mixes]}
    return list(trials.values()), trials[tuple(written.values())], trials[tuple(earlier.values())] if tuned else None


def _is_sound(variant: Kernel, example: Example, trial: Trial) -> bool:
    """Right values can be luck: a race may not show on this run or this device."""
    if problems := verdicts.watch(variant, example):
        trial.rejected = problems[0].message
    return not problems


def _is_general(variant: Kernel, examples: Examples, reference: Callable[..., Any], rtol: float | None) -> bool:
    try:
        awkward, _ = suited(variant, examples.awkward(), reference)
        return len(awkward) > 1 and all(case.passed for case in judge_all(variant, awkward, reference, rtol))
    except (ShaderError, LimitError, ValueError):  # the kernel or its reference refuses those sizes
        return False
