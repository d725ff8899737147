"""What a network's health means, in plain words: the tests that it passes, fails, or could not be put to."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from gpulab.inspect.health.layer_health import LayerHealth, ParameterHealth, Sample, UnitHealth
from gpulab.inspect.model.probe_step import layer_name
from gpulab.inspect.text import counted
from gpulab.inspect.values.statistics import Statistics, number, percent

_FADING, _FADING_IF_STALLED = 1e3, 1e2  # between the gradients of two layers
_SWELLING = 1e3  # of the whole gradient over training
_MOST_IDLE = {"dead": 0.6, "saturated": 0.5, "stuck": 0.2}
_WHOLLY_FLAT = 0.97
_SLOWEST, _FASTEST = 1e-6, 0.1  # update-to-weight ratios
_LEARNED, _STALLED = 0.2, 0.03  # shares of the baseline's loss that training has taken off
_FEWEST_STEPS, _FEWEST_EXAMPLES = 100, 32  # to tell whether it learns


@dataclass(frozen=True)
class Finding:
    """`kind` is one of: non-finite, no gradient, identical, vanishing, exploding, dead, saturated, slow, fast,
    softmax twice and not learning.
    """

    kind: str
    layers: tuple[str, ...]
    what: str
    advice: str

    @property
    def is_severe(self) -> bool:
        return self.kind in ("non-finite", "no gradient", "identical", "vanishing", "exploding", "not learning")

    def __str__(self) -> str:
        return f"{self.what} {self.advice}"


@dataclass(frozen=True)
class Check:
    """One test of the network. Its `outcome` is "passed", "failed" or "not made", and `remark` says why not."""

    name: str
    outcome: str
    remark: str = ""


class _NotMade(str):
    """Why a test, or a part of it, could not be made."""


_Results = Iterator[Finding | str]  # a plain string is a remark on a test that passed


def judge(samples: Sequence[Sample], is_real_batch: bool = True) -> tuple[tuple[Finding, ...], tuple[Check, ...]]:
    """What is wrong in the last sample, worst first, and how each test went. Earlier samples show the course.

    A test that does not apply, such as that for saturation in a network of ReLUs, is left out.
    """
    case = _Case(samples, is_real_batch)
    found: list[Finding] = []
    checks = []
    for name, test in case.tests().items():
        spoiled = any(each.kind == "non-finite" for each in found)
        results = list(test())
        if spoiled:  # gradients then say nothing, but idle units may be the cause
            results = [each for each in results if isinstance(each, Finding) and each.kind in _MOST_IDLE]
            results = results or [_NotMade("there are non-finite values")]
        failures = [each for each in results if isinstance(each, Finding)]
        obstacles: list[str] = [each for each in results if isinstance(each, _NotMade)]
        remarks = obstacles or [each for each in results if isinstance(each, str)]
        outcome = "failed" if failures else "not made" if obstacles else "passed"
        checks.append(Check(name, outcome, "; ".join(list(dict.fromkeys(remarks))[:3])))
        found += failures
    return tuple(found), tuple(checks)


class _Case:
    def __init__(self, samples: Sequence[Sample], is_real_batch: bool) -> None:
        self.samples, self.now, self.is_real_batch = samples, samples[-1], is_real_batch
        self.layers = self.now.layers
        self.parameters = {each.name: each for layer in self.layers for each in layer.parameters}
        self.stages = self.now.stages
        loss, baseline = self.now.loss, self.now.baseline
        baseline = samples[0].loss if baseline is None and len(samples) > 1 else baseline
        self.gain = (baseline - loss) / abs(baseline) if baseline and loss is not None else None
        # Sure answers need large weights, which look like faults in a network that has yet to learn.
        self.has_learned = loss == 0 or (self.gain is not None and self.gain > _LEARNED)
        self.learning = list(self._learning())

    def tests(self) -> dict[str, Callable[[], Iterable[Finding | str]]]:
        tested = {each.test for layer in self.layers for each in layer.units}
        tests: dict[str, tuple[object, Callable[[], Iterable[Finding | str]]]] = {
            "finite values": (True, self._non_finite),
            "gradients arrive": (True, self._absent),
            "distinct units": (len(self.stages) > 1, self._identical),
            "gradient flow": (len(self.stages) > 1 or len(self.samples) > 1, self._flow),
            "dead units": ("dead" in tested, lambda: self._idle("dead")),
            "saturated units": ("saturated" in tested, lambda: self._idle("saturated")),
            "stuck outputs": ("stuck" in tested, lambda: self._idle("stuck")),
            "step size": (True, self._pace),
            "logits": (self.now.has_softmax_twice, self._softmax_twice),
            "learning": (True, lambda: self.learning),
        }
        return {name: test for name, (applies, test) in tests.items() if applies}

    def _non_finite(self) -> _Results:
        """Only the source is named: weights, the batch, the first layer on the way forward, or on the way back."""
        advice = "Train under %%gpulab debug, or gl.detect_anomaly(), to find the dispatch that makes them."
        places: list[tuple[str, LayerHealth | None, Statistics | None]]
        places = [("weights", layer, each.value) for layer in self.layers for each in layer.parameters]
        places += [("batch", None, each) for each in self.now.batch]
        places += [("outputs", layer, layer.activation) for layer in self.layers]
        for layer in reversed(self.layers):
            gradients = [layer.activation_gradient, *(each.gradient for each in layer.parameters)]
            places += [("gradients", layer, gradient) for gradient in gradients]
        # -inf in the batch or among the outputs is what a mask looks like.
        broken = [
            (part, layer, found)
            for part, layer, found in places
            if found is not None and (found.is_broken if part in ("batch", "outputs") else found.non_finite)
        ]
        loss_is_broken = self.now.loss is not None and not math.isfinite(self.now.loss)
        if broken and (loss_is_broken or any(layer for _, layer, _ in broken)):  # the network may skip missing values
            part, source, found = broken[0]
            kinds = " and ".join(found.alarms())
            if source is None:
                yield Finding("non-finite", (), f"Non-finite values: the batch holds {kinds}.", "Mend the data.")
            else:
                owner = "the model itself" if source.name == layer_name("") else f"layer {source.name}"
                what = f"Non-finite values: the {part} of {owner} hold {kinds}."
                yield Finding("non-finite", (source.name,), what, advice)
        elif loss_is_broken:
            yield Finding("non-finite", (), f"Non-finite values: the loss is {number(self.now.loss or 0.0)}.", advice)

    def _absent(self) -> _Results:
        if not any(each.learned for each in self.parameters.values()):
            yield _NotMade("no parameter is learned")
        unused = [(layer, p) for layer in self.layers for p in layer.parameters if p.learned and p.gradient is None]
        if unused:
            what = f"No gradient at all reaches {_listed([p.name for _, p in unused])}."
            advice = "The loss does not depend on them: look for a layer that is never called, a detach() or no_grad()."
            yield Finding("no gradient", tuple(dict.fromkeys(layer.name for layer, _ in unused)), what, advice)
        if names := tuple(layer.name for layer in self.layers if layer.gradient_norm == 0):
            waking = [p.name for p in self.parameters.values() if p.gradient and p.gradient.rms and _is_zero(p)]
            if self.now.loss == 0:
                yield _NotMade("the loss on this batch is zero, so there is no gradient to follow")
            elif waking and not self.now.step and all(layer.dead != 1 for layer in self.layers):
                yield _NotMade(f"{_layers(names)} can get none until a step moves {_listed(waking)} from zero")
            else:
                advice = "Something further on passes nothing back: dead units, or weights that are all zero."
                yield Finding("no gradient", names, f"The gradient is exactly zero in {_layers(names)}.", advice)

    def _identical(self) -> _Results:
        if names := tuple(dict.fromkeys(stage.layer for stage in self.stages if stage.has_equal_units)):
            what = f"Identical units: all those in {_layers(names)} have the same weights and gradients."
            yield Finding("identical", names, what, "They can never come to differ. Start from random weights.")

    def _flow(self) -> _Results:
        """Compares the gradients at the results of the ops with weights, whose scale does not matter there."""
        sizes = [stage.gradient or 0.0 for stage in self.stages]
        ends = [i for i, stage in enumerate(self.stages) if stage.is_last] or list(range(len(sizes)))[-1:]
        last = max(ends, key=sizes.__getitem__, default=None)
        if len(sizes) > 1 and (last is None or not sizes[last] or sum(map(bool, sizes)) < 2):
            yield _NotMade("fewer than two layers get a gradient")
        elif last is not None and len(sizes) > 1:
            yield from self._fading(sizes, last)
            worst = max(range(len(sizes)), key=sizes.__getitem__)
            names = self._names(i for i, size in enumerate(sizes) if size > sizes[last] * _FADING)
            if names and not self.has_learned:
                what = f"Exploding gradient: it is {_times(sizes[worst] / sizes[last])} larger {self._at(worst, last)}."
                yield Finding("exploding", names, what, "Start with smaller weights, or add normalisation.")
        first, now = self.samples[0].gradient_norm, self.now.gradient_norm
        if first and now and now > first * _SWELLING and not self.has_learned:
            what = f"Exploding gradient: its norm is {_times(now / first)} larger than at step {self.samples[0].step}."
            yield Finding("exploding", (), what, "Lower the learning rate, or clip the gradients.")

    def _fading(self, sizes: list[float], last: int) -> _Results:
        """A weak gradient in a side branch, such as a residual block's, has not vanished: it goes round."""
        reach, fed_by = list(sizes), [0.0] * len(sizes)
        for i, stage in enumerate(self.stages):
            reach[i] = max([reach[i], *(reach[before] for before in stage.before)])
            for before in stage.before:
                fed_by[before] = max(fed_by[before], sizes[i])
        is_stalled = any(isinstance(each, Finding) for each in self.learning)
        least = sizes[last] / (_FADING_IF_STALLED if is_stalled else _FADING)
        weak = [i for i, size in enumerate(sizes) if size and reach[i] < least and self.stages[i].weight]
        # One layer that starts near zero, as an adapter's does, soon grows.
        is_deep = any(fed_by[i] * 10 < sizes[last] and not self.stages[i].is_last for i in weak)
        if weak and (is_stalled or is_deep):
            worst = min(weak, key=sizes.__getitem__)
            what = f"Vanishing gradient: it is {_times(sizes[last] / sizes[worst])} smaller {self._at(worst, last)}."
            advice = "Try ReLU or GELU for sigmoid, Kaiming initialisation, normalisation or residual connections."
            yield Finding("vanishing", self._names(weak), what, advice)

    def _names(self, stages: Iterable[int]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.stages[i].layer for i in stages))

    def _at(self, stage: int, other: int) -> str:
        return f"at layer {self.stages[stage].layer} than at {self.stages[other].layer}"

    def _idle(self, test: str) -> _Results:
        idle: dict[str, UnitHealth] = {}
        tested = [(layer, each) for layer in self.layers for each in layer.units if each.test == test]
        for layer, each in tested:
            most = _MOST_IDLE["dead" if each.function == "relu" else test]  # half of a new ReLU's outputs are off
            if each.share is None or each.sure_share is None:
                yield _NotMade(each.obstacle)
            elif each.sure_share > most:
                idle[layer.name] = max(each, idle.get(layer.name, each), key=lambda unit: unit.share or 0)
            elif each.share > most:
                silent = f"{percent(each.share)} of layer {layer.name}'s units were off"
                yield _NotMade(f"{silent}, but {counted(each.cases, 'example')} cannot show if they always are")
        if not self.is_real_batch:
            yield _NotMade("random inputs say little about the real ones")
        if not idle:
            return
        names, worst = tuple(idle), max(idle.values(), key=lambda unit: unit.share or 0)
        share = f"{'up to ' * (len(idle) > 1)}{percent(worst.share or 0)}"
        where = f"{_layers(names)} ({worst.function} at {worst.line})"
        if test == "dead":
            what = f"Dead units: {share} of those in {where} are off for the whole batch."
            cure = "use LeakyReLU" if worst.function in ("relu", "clamp", "maximum") else "add normalisation"
            yield Finding("dead", names, what, f"Lower the learning rate, or {cure}.")
        elif test == "stuck":
            what = f"Stuck outputs: {share} of those of {where} are wrong, and lie where the function is flat."
            advice = "Leave the last function out, and give the loss the plain outputs."
            yield Finding("dead" if worst.function == "relu" else "saturated", names, what, advice)
        elif self.has_learned and not any(map(self._was_always_flat, names)):
            yield f"{share} of the outputs of {_layers(names)} are flat, but the network has learned"
        else:
            what = f"Saturated units: {share} of the outputs of {where} lie where the function is flat."
            yield Finding("saturated", names, what, "Scale the inputs down, or put normalisation before them.")

    def _was_always_flat(self, name: str) -> bool:
        """Then it is no sign of sureness: only the layers after it have learned."""
        first = next((layer.saturated or 0.0 for layer in self.samples[0].layers if layer.name == name), 0.0)
        return first > (_MOST_IDLE["saturated"] if self.samples[0].step == 0 else _WHOLLY_FLAT)

    def _pace(self) -> _Results:
        """Judged over the whole run, since a schedule makes the first and last steps small on purpose."""
        has_matrices = any(len(each.value.shape) > 1 and each.learned for each in self.parameters.values())
        ratios: dict[str, list[float]] = {}
        for layer in (layer for sample in self.samples for layer in sample.layers if layer.gradient_norm):
            weights = [p for p in layer.parameters if len(p.value.shape) > 1 or not has_matrices]
            moved = [p for p in weights if p.update and p.gradient and p.gradient.rms]
            if size := math.hypot(*map(_usual_norm, moved)):
                ratios.setdefault(layer.name, []).append(math.hypot(*(p.update.norm for p in moved if p.update)) / size)
        left_out = [layer.name for layer in self.layers if layer.gradient_norm and not _is_updated(layer)]
        if self.now.step_needs:
            yield _NotMade(f"it needs {_listed(self.now.step_needs)}")
        elif left_out:
            yield _NotMade(f"the optimiser does not hold {_layers(left_out)}")
        elif not ratios:
            yield _NotMade("there is no gradient to step along")
        if self.has_learned:
            return
        if ratios and not any(map(max, ratios.values())):
            what = "Barely learning: a step changes no weight at all."
            yield Finding("slow", tuple(ratios), what, "The learning rate is zero, or too small to count.")
        elif names := self._slow(ratios):
            what = f"Barely learning: a step changes the weights of {_layers(names)} by less than a millionth."
            yield Finding("slow", names, what, "About a thousandth is usual.")
        if names := tuple(name for name, each in ratios.items() if statistics.median_low(each) > _FASTEST):
            what = f"Large updates: a step changes the weights of {_layers(names)} by more than a tenth."
            yield Finding("fast", names, what, "About a thousandth is usual; lower the learning rate.")

    def _slow(self, ratios: dict[str, list[float]]) -> tuple[str, ...]:
        """A few slow layers are usual: a table of which a batch touches little, or a branch that starts small."""
        names = tuple(name for name, each in ratios.items() if max(each) < _SLOWEST)
        return names if 2 * len(names) >= len(ratios) else ()

    def _softmax_twice(self) -> _Results:
        what = "Softmax twice: cross_entropy is given the result of a softmax, and takes another."
        yield Finding("softmax twice", (), what, "That flattens the gradient. Give it the logits.")

    def _learning(self) -> _Results:
        now = self.now
        if self.has_learned:
            return
        if self.gain is None or now.loss is None:
            yield _NotMade("it needs targets, or a record of the training")
        elif (now.step or 0) < _FEWEST_STEPS:
            made = "no training is known" if now.step is None else f"there were {now.step:,}"
            yield _NotMade(f"it needs {_FEWEST_STEPS} steps, and {made}")
        elif self.gain > _STALLED:
            return
        # On a few examples a network that has learned may lose by chance, but hardly ever draw.
        elif now.examples < _FEWEST_EXAMPLES and abs(self.gain) > _STALLED / 10:
            yield _NotMade(f"it needs a batch of {_FEWEST_EXAMPLES} examples")
        else:
            other = f"at step {self.samples[0].step:,} it was {number(self.samples[0].loss or 0.0, 3)}"
            if now.baseline is not None:
                other = f"one answer for every example gives {number(now.baseline, 3)}"
            what = f"Not learning: after {now.step:,} steps the batch's loss is {number(now.loss, 3)}, and {other}."
            advice = "If nothing else is listed, check the learning rate, and that inputs and targets belong together."
            yield Finding("not learning", (), what, advice)


def _is_zero(parameter: ParameterHealth) -> bool:
    """Biases start at zero, and block nothing."""
    return parameter.value.zeros == parameter.value.count and not parameter.name.endswith("bias")


def _is_updated(layer: LayerHealth) -> bool:
    return any(each.update is not None for each in layer.parameters)


def _usual_norm(parameter: ParameterHealth) -> float:
    """Any step is large beside weights that start at zero, so they count as being of the usual first size."""
    shape = parameter.value.shape
    return max(parameter.value.norm, math.sqrt(min(shape[0], math.prod(shape[1:])) / 3) if len(shape) > 1 else 1.0)


def _listed(names: Sequence[str]) -> str:
    if len(names) > 4:
        return f"{', '.join(names[:3])} and {len(names) - 3} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _layers(names: Sequence[str]) -> str:
    return f"layer{'s' * (len(names) > 1)} {_listed(names)}"


def _times(factor: float) -> str:
    return f"{round(factor, 1 - int(math.log10(factor))):,.0f} times" if factor < 1e9 else f"{factor:.0e} times"
