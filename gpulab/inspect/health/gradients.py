"""Gradient and activation health, now and over training."""

from __future__ import annotations

import dataclasses
import time
import warnings
import weakref
from dataclasses import dataclass
from typing import Any

from gpulab import graph
from gpulab.capturing.arguments import tensors_of
from gpulab.errors import LimitError, OutOfMemoryError
from gpulab.inspect.anomaly.failed_step import NetworkCall, keep_failed_call
from gpulab.inspect.health.findings import Check, Finding, judge
from gpulab.inspect.health.layer_health import LayerHealth, Sample, measure
from gpulab.inspect.model.probe_step import Snapshot, run_probe_step
from gpulab.inspect.model.recipe import Recipe
from gpulab.inspect.text import ABSENT, counted, text_table
from gpulab.inspect.values.statistics import Statistics, looking, number, percent
from gpulab.nn.module import Module
from gpulab.runtime import device as runtime
from gpulab.tensors.tensor import Tensor
from gpulab.training.callbacks import Callback, Progress
from gpulab.training.notes import notes_of

Batch = tuple[tuple[Tensor, ...], Tensor | None]  # the inputs and the target

_FEWEST_SNAPSHOTS = 8
_COPIES = 3  # of the weights in a snapshot: themselves, and Adam's two averages
_PROBE_STEPS, _PROBE_SECONDS_A_TENSOR = 4, 3e-3  # a guess at the first probe step's cost


@dataclass(frozen=True)
class GradientReport:
    """`samples` run through training and end with the present, which the rest is about.

    `checks` has every test that applies to this network, and whether it passed, failed or could not be made.
    """

    samples: tuple[Sample, ...]
    findings: tuple[Finding, ...]
    checks: tuple[Check, ...] = ()
    caveat: str = ""

    @property
    def layers(self) -> tuple[LayerHealth, ...]:
        return self.samples[-1].layers

    @property
    def not_made(self) -> tuple[Check, ...]:
        return tuple(check for check in self.checks if check.outcome == "not made")

    @property
    def all_clear(self) -> str:
        """What can be said if there are no findings."""
        if not self.not_made:
            return "Nothing looks wrong."
        made = counted(len(self.checks) - len(self.not_made), "test")
        return f"No fault in {made}, but {len(self.not_made)} more could not be made."

    def __str__(self) -> str:
        def spread(found: Statistics | None) -> str:
            return ABSENT if found is None else f"{found.sparkline(8):8} {figure(found.rms)}"

        header = ["layer", "type", "output (rms)", "its gradient (rms)", "weight gradient", "update/weight", "units"]
        rows = [
            [
                *(layer.name, layer.kind, spread(layer.activation), spread(layer.activation_gradient)),
                *(figure(layer.gradient_norm), figure(layer.update_ratio), idle_units(layer)),
            ]
            for layer in self.layers
        ]
        verdict = [f"- {finding}" for finding in self.findings] or [self.all_clear]
        verdict += [f"Not made: {check.name}: {check.remark}." for check in self.not_made]
        verdict += [f"Passed: {c.name}: {c.remark}." for c in self.checks if c.outcome == "passed" and c.remark]
        return "\n".join([text_table(header, rows, header[4:6]), "", *verdict, self.caveat]).rstrip()

    __repr__ = __str__


def figure(value: float | None) -> str:
    if value is None:
        return ABSENT
    return f"{value:.1e}" if 0 < abs(value) < 0.01 or 1e3 <= abs(value) < float("inf") else number(value, 3)


def idle_units(layer: LayerHealth) -> str:
    def result(test: str) -> str:
        share = layer.worst_share(test)
        return f"{test}?" if share is None else f"{percent(share)} {test}"

    return ", ".join(dict.fromkeys(result(each.test) for each in layer.units))


def gradient_report(
    model: Module,
    x: Any = None,
    y: Any = None,
    *,
    loss: Any = None,
    optimizer: Any = None,
    recorder: GradientRecorder | None = None,
) -> GradientReport:
    """Each layer's activations, gradients, idle units and update-to-weight ratio on one batch, and what they mean.

    Nothing in the model, the optimiser or the random state changes. What is not given comes from the `recorder`,
    which also adds the course of training, or from a `Net`'s last training.
    """
    recorder = recorder or notes_of(model).gradient_history
    recipe = Recipe.of(model, x, y, loss, optimizer, recorder)
    earlier, step = [], _steps_made(recipe.optimizer)
    if recorder is not None and recorder.follows(model) and recorder.recipe.inputs:
        step = recorder.step
        earlier = [sample for sample in recorder.samples if sample.step != step]
    now = measure(model, run_probe_step(model, recipe, thorough=True), step)
    samples = (*earlier, now)
    return GradientReport(samples, *judge(samples, recipe.source != "example"), recipe.caveat(now.loss is not None))


def _steps_made(optimizer: Any) -> int | None:
    counts = [own["step"] for own in getattr(optimizer, "state", {}).values() if "step" in own]
    return int(counts[-1]) if counts else None


class GradientRecorder(Callback):
    """Follows every layer's health through `gl.fit(..., callbacks=[recorder])`, for `gradient_report`.

    It takes at most about `share` of the training time, and keeps at most `capacity` samples, spread over the run.
    If enough copies of a model fit in `snapshot_bytes`, it only copies the weights while training and measures them
    when asked. A larger model is measured on the spot, and so less often. `seconds` is its time, set-up apart.
    """

    def __init__(self, share: float = 0.02, capacity: int = 32, snapshot_bytes: int = 64 << 20) -> None:
        if not share > 0 or capacity < 3:
            raise ValueError(f"GradientRecorder: needs share > 0 and capacity >= 3, got {share} and {capacity}")
        self.share, self.capacity, self.snapshot_bytes = share, capacity, snapshot_bytes
        self.recipe, self.step, self.seconds = Recipe(), 0, 0.0
        self.failed_batch: Batch | None = None  # the one at which `detect_anomaly` stopped the run
        self._model: weakref.ref[Module] | None = None  # weak, because the model may hold its recorder
        self._parameters: list[weakref.ref[Any]] = []
        self._moments: dict[int, Sample | Snapshot] = {}

    def follows(self, model: Module | None) -> bool:
        """Whether what it has recorded is of this model, with the layers that the model has now."""
        if model is None or self._model is None or self._model() is not model:
            return False
        return [id(parameter()) for parameter in self._parameters] == list(map(id, model.parameters()))

    @property
    def samples(self) -> list[Sample]:
        """What was recorded, oldest first. Reading it measures the copies that are waiting, and frees them."""
        model = None if self._model is None else self._model()
        for step, moment in list(self._moments.items()):
            if isinstance(moment, Snapshot) and model is not None and self.follows(model) and self.recipe.inputs:
                self._moments[step] = measure(model, run_probe_step(model, self.recipe, True, moment), step)
        return [moment for moment in self._moments.values() if isinstance(moment, Sample)]

    def record(
        self, step: int, model: Module, x: Any, y: Any = None, *, loss: Any = None, optimizer: Any = None
    ) -> None:
        """For a loop of your own: measures the model now, after `step` steps. That takes as long as several steps."""
        if not self.follows(model):
            self._follow(model)
        self._moments = {sample.step or 0: sample for sample in self.samples if (sample.step or 0) < step}
        self.recipe, self.step = Recipe.of(model, x, y, loss, optimizer), step
        if len(self._moments) >= self.capacity:
            self._downsample()
        self._moments[step] = measure(model, run_probe_step(model, self.recipe, thorough=True), step)

    def _follow(self, model: Module) -> None:
        self._model, self._parameters = weakref.ref(model), list(map(weakref.ref, model.parameters()))
        self._moments, self.step = {}, 0

    def on_start(self, progress: Progress) -> None:
        model, self.failed_batch = progress.model, None
        if not self.follows(model):
            self._follow(model)
        elif progress.optimizer is not self.recipe.optimizer:
            self._moments = {sample.step or 0: sample for sample in self.samples}  # while their optimiser is known
        self._offset = max(self.step - progress.step, 0)  # a further fit counts on from the last
        self.step = self._offset + progress.step
        self.recipe = Recipe(
            (), None, progress.loss_function, progress.optimizer, graph.mode.autocast, progress.max_grad_norm
        )
        nbytes = sum(_COPIES * x.nbytes for x in model.parameters()) + sum(x.nbytes for x in model.buffers())
        room = self.snapshot_bytes // max(nbytes, 1)
        self._defers = room >= _FEWEST_SNAPSHOTS
        self._room = min(self.capacity, room) if self._defers else self.capacity
        self._started, self._first_step, self.seconds = time.perf_counter(), progress.step, 0.0
        self._cost: float | None = None  # of the quickest sample: one slow one must not leave a long gap
        self._plans_to_make = (
            2 * self._defers
        )  # the copies are planned twice: without the optimiser's state, and with it
        if self._defers:
            self._record(progress)

    def on_progress(self, progress: Progress) -> None:
        self.step, elapsed = self._offset + progress.step, time.perf_counter() - self._started
        cost = self._cost
        if cost is None:
            step_seconds = elapsed / max(progress.step - self._first_step, 1)
            cost = _PROBE_STEPS * step_seconds + _PROBE_SECONDS_A_TENSOR * len(self._parameters)
        if self.seconds + cost <= self.share * elapsed and self._is_due():
            self._record(progress)

    def on_end(self, progress: Progress) -> None:
        self.step = self._offset + progress.step
        if progress.error is None or isinstance(progress.error, (KeyboardInterrupt, FloatingPointError)):
            self._take_batch(progress)
        if isinstance(progress.error, FloatingPointError) and (batch := _last_batch(progress)):
            self.failed_batch = inputs, target = batch
            call = NetworkCall(inputs, {}, self.recipe.autocast, target=target, loss=progress.loss_function)
            keep_failed_call(progress.model, call)

    def _is_due(self) -> bool:
        """A sample that downsampling would drop at once is not worth its time."""
        steps = list(self._moments)
        return not steps or self.step - steps[-1] > (len(steps) >= self._room) * (self.step - steps[0]) / self._room

    def _take_batch(self, progress: Progress) -> None:
        """Keeps the first batch of full size: on one batch, the samples differ only by what was learned."""
        if batch := _last_batch(progress):
            inputs, target = batch
            if not self.recipe.inputs or tensors_of(inputs)[0].numel() > tensors_of(self.recipe.inputs)[0].numel():
                self.recipe = dataclasses.replace(self.recipe, inputs=inputs, target=target)

    def _record(self, progress: Progress) -> None:
        started, counters = time.perf_counter(), runtime.current().counters

        # A copy does not wait for itself, so any waiting is for the steps that are still running.
        def others() -> float:
            return counters.compile + counters.waiting * self._defers

        earlier = others()
        if len(self._moments) >= self._room:
            self._downsample()
        try:
            with looking("recording gradients"):
                self._take_batch(progress)
                if self._defers:
                    self._moments[self.step] = Snapshot.of(progress.model, progress.optimizer)
                    runtime.current().stream.flush()
                elif self.recipe.inputs:
                    probe = run_probe_step(progress.model, self.recipe, thorough=True)
                    self._moments[self.step] = measure(progress.model, probe, self.step)
        except (OutOfMemoryError, LimitError) as error:
            warnings.warn(f"GradientRecorder has stopped, and training goes on: {error}", stacklevel=2)
            self._cost = float("inf")
            return
        spent = 0.0 if self._plans_to_make > 0 else time.perf_counter() - started - (others() - earlier)
        self._plans_to_make -= 1
        self.seconds, self._cost = self.seconds + spent, min(self._cost or spent, spent)

    def _downsample(self) -> None:
        """Drops the moment whose neighbours are closest. The first stays."""
        steps = [*self._moments, self.step]
        crowded = min(range(1, len(steps) - 1), key=lambda i: steps[i + 1] - steps[i - 1])
        del self._moments[steps[crowded]]


def _last_batch(progress: Progress) -> Batch | None:
    if not (batch := progress.last_batch):
        return None
    return (tuple(batch[:-1]), batch[-1]) if progress.has_target else (tuple(batch), None)
