"""`gl.tune`: tries the built-in kernels' candidates inside a network's own step, and keeps the faster ones."""

from __future__ import annotations

import inspect
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rich.console import Console

from gpulab import autograd, graph
from gpulab.capturing import trees
from gpulab.dtypes import DType
from gpulab.errors import LimitError, OutOfMemoryError, ShaderError
from gpulab.inspect.model.restore_state import without_side_effects
from gpulab.inspect.progress_bar import terminal_bar
from gpulab.inspect.text import device_label, format_time, text_table
from gpulab.nn.module import Module
from gpulab.ops.creation import as_tensor
from gpulab.ops.joining import stack
from gpulab.ops.random import manual_seed, randn_like
from gpulab.runtime import device as runtime
from gpulab.runtime.vulkan.adapters import DeviceInfo
from gpulab.tensors.tensor import Tensor
from gpulab.training.data import read_arguments
from gpulab.training.inference import precision
from gpulab.tuning import chooser
from gpulab.tuning.chooser import Question
from gpulab.tuning.measuring import Frozen, microseconds

COLUMNS = ("kernel", "problem", "choice", "gain")

_LEAST_GAIN = 0.003  # of the step: less is lost in the timing's noise
_JITTER = {True: 2.0**-9, False: 2.0**-20}  # of the weights, like a rounding in half precision and in float32
_NOISES_ALLOWED = 4


class Change(NamedTuple):
    kernel: str
    problem: str
    choice: str
    gain_us: float


class Rejection(NamedTuple):
    kernel: str
    problem: str
    choice: str
    reason: str


@dataclass(repr=False)
class NetworkTuning:
    """What `gl.tune` found. The times are of forward and backward, with the earlier choices and with the new ones."""

    device: DeviceInfo
    problems: int
    candidates: int
    tried: int = 0
    before_us: float = 0
    after_us: float = 0
    changes: list[Change] = field(default_factory=list)
    rejected: list[Rejection] = field(default_factory=list)
    saved: bool = True

    @property
    def speed_up(self) -> float:
        return self.before_us / self.after_us

    @property
    def headline(self) -> str:
        before, after = format_time(self.before_us), format_time(self.after_us)
        found = f"{before} to {after}, {self.speed_up:.2f}× as fast" if self.changes else f"nothing beat {before}"
        tried = f"Tried {self.tried} of {self.candidates} other candidates for {self.problems} problems"
        return f"{tried} on {device_label(self.device)}: {found}."

    @property
    def rows(self) -> list[list[str]]:
        return [[*change[:3], format_time(change.gain_us)] for change in self.changes]

    @property
    def remarks(self) -> list[str]:
        said = [f"Rejected {each.kernel} {each.choice} for {each.problem}: {each.reason}." for each in self.rejected]
        said += ["More seconds would try the rest."] * (self.tried < self.candidates)
        return said + ["The choices could not be stored, so they last for this session."] * (not self.saved)

    def __repr__(self) -> str:
        table = [text_table(COLUMNS, self.rows, ("gain",))] if self.changes else []
        return "\n".join([self.headline, *table, *self.remarks])


def tune(
    model: Module,
    *inputs: Any,
    autocast: bool | DType | None = None,
    backward: bool = True,
    seconds: float = 120,
    progress: bool = True,
) -> NetworkTuning:
    """Finds the fastest tiles for `model(*inputs)` on this device, and uses them from now on, in later sessions too.

    Give a batch of the size that you train with. Each candidate is timed inside the whole forward and backward pass,
    the most promising first, for about `seconds`. One whose results differ by more than rounding is rejected.
    The model and its gradients stay as they are. Results can afterwards differ in their last bits from those before.
    """
    if not isinstance(model, Module):
        raise TypeError(f"tune: needs an nn.Module, got {type(model).__name__}; a kernel takes gl.kernels.tune")
    if not seconds > 0:
        raise ValueError(f"tune: seconds must be positive, got {seconds}")
    try:
        inspect.signature(model.forward).bind(*inputs)
    except TypeError as error:
        raise TypeError(f"tune: give the model's inputs alone, without targets; its forward says: {error}") from None
    deadline = time.perf_counter() + seconds
    with without_side_effects(model), precision(autocast), graph.set_grad_enabled(backward):
        search = _Search(model, [as_tensor(x) for x in read_arguments("tune", model, inputs)])
        with terminal_bar(Console(stderr=True, quiet=not progress)) as bar:
            task = bar.add_task("tuning", total=len(search.trials))
            for question, choice in search.trials:
                if time.perf_counter() > deadline:
                    break
                search.attempt(question, choice)
                bar.update(task, advance=1, description=f"{len(search.gains)} gains so far", refresh=True)
        return search.conclude()


class _Search:
    """Changes one problem's choice at a time, and keeps a change that makes the whole step faster."""

    def __init__(self, model: Module, inputs: list[Tensor]) -> None:
        self.model, self.inputs, info = model, inputs, runtime.current().info
        with chooser.questions() as asked:
            self.first = self.best = self._frozen({})
        self.chosen: dict[Question, Any] = {}
        self.gains: dict[Question, float] = {}
        self.trials = _most_promising_first(asked, info)
        self.report = NetworkTuning(info, len(asked), len(self.trials))
        self.expected = [x.clone() for x in self.first.result]
        if not all(map(math.isfinite, sizes := self._norms(self.expected))):
            raise ValueError("tune: the model's outputs or gradients are not finite, so no candidate can be checked")
        with self._jittered():
            noises = self._errors(self._frozen({}))
        self.limits = [_NOISES_ALLOWED * noise + 1e-5 * size for noise, size in zip(noises, sizes, strict=True)]

    def _step(self) -> list[Tensor]:
        """The outputs, and the gradients that random gradients of those give."""
        manual_seed(0)
        self.model.zero_grad()
        leaves: list[Any] = []
        trees.flatten(self.model(*self.inputs), leaves)
        outputs = [x for x in leaves if isinstance(x, Tensor) and x.dtype.is_floating_point]
        if not outputs:
            raise TypeError("tune: the model returns no floating-point tensor")
        if roots := [x for x in outputs if x.requires_grad]:
            # Through a loss, backward waits for the outputs. Were it free to start sooner, other tiles would win.
            self.noise = [randn_like(x) / math.sqrt(max(x.numel(), 1)) for x in roots]
            autograd.backward(roots, [noise + 0 * x.detach() for noise, x in zip(self.noise, roots, strict=True)])
        return [x.detach() for x in outputs] + [p.grad for p in self.model.parameters() if p.grad is not None]

    def _frozen(self, choices: dict[Question, Any]) -> Frozen:
        with chooser.forced(choices), without_side_effects(self.model):
            frozen = Frozen(self._step)
            frozen.run()
        return frozen

    @contextmanager
    def _jittered(self) -> Iterator[None]:
        """A deep network magnifies a change of rounding. This shows by how much."""
        weights = [(p, p.detach()) for p in (*self.model.parameters(), *self.inputs) if p.dtype.is_floating_point]
        try:
            for p, values in weights:
                jitter = _JITTER[graph.mode.autocast is not None or p.dtype.itemsize == 2]
                p.data = (values * (1 + jitter * randn_like(values.float()))).to(p.dtype)
            yield
        finally:
            for p, values in weights:
                p.data = values

    def _norms(self, tensors: list[Tensor]) -> list[float]:
        return stack([x.float().norm() for x in tensors]).tolist()

    def _errors(self, frozen: Frozen) -> list[float]:
        return self._norms([x.float() - y for x, y in zip(frozen.result, self.expected, strict=True)])

    def attempt(self, question: Question, choice: Any) -> None:
        self.report.tried += 1
        try:
            rival = self._frozen(self.chosen | {question: choice})
            reason = None if all(map(float.__le__, self._errors(rival), self.limits)) else "its results are wrong"
        except (ShaderError, LimitError, OutOfMemoryError) as error:
            reason = str(error).partition("\n")[0]
        if reason:
            self.report.rejected.append(Rejection(*_names(question, choice), reason))
            return
        for rounds in (1, 7):  # most lose at a glance; a winner must win again
            best_us, rival_us = microseconds([self.best, rival], rounds, warm=rounds > 1)
            if rival_us > (1 - _LEAST_GAIN) * best_us:
                return
        self.best, self.chosen[question] = rival, choice
        self.gains[question] = self.gains.get(question, 0) + best_us - rival_us

    def conclude(self) -> NetworkTuning:
        report = self.report
        report.before_us, report.after_us = microseconds([self.first, self.best], rounds=9)
        if not self.chosen or report.after_us >= report.before_us:
            report.after_us = report.before_us
            return report
        report.changes = [Change(*_names(each, self.chosen[each]), gain) for each, gain in self.gains.items()]
        report.changes.sort(key=lambda change: -change.gain_us)
        report.saved = chooser.remember(self.chosen)
        return report


def _most_promising_first(asked: dict[Question, int], info: DeviceInfo) -> list[tuple[Question, Any]]:
    """By the model's rank, with more turns for the problems that have more of the work."""
    trials = []
    for question, count in list(asked.items()):
        present, weight = chooser.choose(*question), math.sqrt(1 + count * question[0].flops(question[1]))
        others = [choice for choice in chooser.ranked(*question, info) if choice != present]
        trials += [((1 + rank) / weight, question, choice) for rank, choice in enumerate(others)]
    return [trial[1:] for trial in sorted(trials, key=lambda trial: trial[0])]


def _names(question: Question, choice: Any) -> tuple[str, str, str]:
    return question[0].name, str(question[1]), str(choice)
