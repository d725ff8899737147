"""What a network's health means, in plain words."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gpulab.inspect.health import LayerHealth, Sample
from gpulab.inspect.statistics import Statistics, percent

_FADING = 1e3  # between the gradients of two layers
_SWELLING = 1e3  # of the whole gradient over training
_MOST_IDLE = 0.5  # share of dead units or saturated outputs
_SLOWEST, _FASTEST = 1e-6, 0.1  # update-to-weight ratios


@dataclass(frozen=True)
class Finding:
    """`kind` is one of: non-finite, no gradient, vanishing, exploding, dead, saturated, slow and fast."""

    kind: str
    layers: tuple[str, ...]
    what: str
    advice: str

    @property
    def is_severe(self) -> bool:
        return self.kind in ("non-finite", "no gradient", "vanishing", "exploding")

    def __str__(self) -> str:
        return f"{self.what} {self.advice}"


def findings(samples: Sequence[Sample]) -> list[Finding]:
    """What is wrong in the last sample, worst first. The earlier ones show what has been so all along."""
    layers = samples[-1].layers
    if broken := list(_non_finite(layers)):
        return [*broken, *_units(layers)]  # gradients then say nothing, but idle units may be the cause
    return [*_absent(layers), *_flow(samples), *_units(layers), *_pace(samples)]


def _listed(names: Sequence[str]) -> str:
    if len(names) > 4:
        return f"{', '.join(names[:3])} and {len(names) - 3} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _layers(names: Sequence[str]) -> str:
    return f"layer{'s' * (len(names) > 1)} {_listed(names)}"


def _non_finite(layers: Sequence[LayerHealth]) -> Iterator[Finding]:
    """Only the source is named: the weights, or the first layer on the way forward, or the first on the way back."""
    advice = "Train under %%gpulab debug, or gl.detect_anomaly(), to find the dispatch that makes them."
    places: list[tuple[str, LayerHealth, Statistics | None]]
    places = [("weights", layer, each.value) for layer in layers for each in layer.parameters]
    places += [("outputs", layer, layer.activation) for layer in layers]
    for layer in reversed(layers):
        gradients = [layer.activation_gradient, *(each.gradient for each in layer.parameters)]
        places += [("gradients", layer, gradient) for gradient in gradients]
    for part, layer, found in places:
        # -inf among the outputs is what a mask looks like.
        if found is not None and found.non_finite > found.negative_infinities * (part == "outputs"):
            what = f"Non-finite values: the {part} of layer {layer.name} hold {' and '.join(found.alarms())}."
            yield Finding("non-finite", (layer.name,), what, advice)
            return


def _absent(layers: Sequence[LayerHealth]) -> Iterator[Finding]:
    unused = [(layer, p) for layer in layers for p in layer.parameters if p.learned and p.gradient is None]
    if unused:
        what = f"No gradient at all reaches {_listed([p.name for _, p in unused])}."
        advice = "The loss does not depend on them: look for a layer that is never called, a detach() or no_grad()."
        yield Finding("no gradient", tuple(dict.fromkeys(layer.name for layer, _ in unused)), what, advice)
    if names := tuple(layer.name for layer in layers if layer.gradient_norm == 0):
        advice = "Something further on passes nothing back: dead units, or weights that are all zero."
        yield Finding("no gradient", names, f"The gradient is exactly zero in {_layers(names)}.", advice)


def _flow(samples: Sequence[Sample]) -> Iterator[Finding]:
    # The gradient at a layer's output is compared, because that does not depend on how the weights are scaled.
    sizes = {
        layer.name: layer.activation_gradient.norm
        for layer in samples[-1].layers
        if layer.parameters and layer.activation_gradient is not None and layer.activation_gradient.norm > 0
    }
    if sizes:
        last, reference = list(sizes.items())[-1]
        if names := tuple(name for name, size in sizes.items() if size * _FADING < reference):
            worst = min(names, key=sizes.__getitem__)
            what = (
                f"Vanishing gradient: it is {_times(reference / sizes[worst])} smaller at layer {worst} than at {last}."
            )
            advice = "Try ReLU or GELU for sigmoid, Kaiming initialisation, normalisation or residual connections."
            yield Finding("vanishing", names, what, advice)
        if names := tuple(name for name, size in sizes.items() if size > reference * _FADING):
            worst = max(names, key=sizes.__getitem__)
            what = (
                f"Exploding gradient: it is {_times(sizes[worst] / reference)} larger at layer {worst} than at {last}."
            )
            yield Finding("exploding", names, what, "Start with smaller weights, or add normalisation.")
    first, now = samples[0].gradient_norm, samples[-1].gradient_norm
    if first and now and now > first * _SWELLING:
        what = f"Exploding gradient: its norm is {_times(now / first)} larger than at step {samples[0].step}."
        yield Finding("exploding", (), what, "Lower the learning rate, or clip the gradients.")


def _times(factor: float) -> str:
    return f"{round(factor, 1 - int(math.log10(factor))):,.0f} times" if factor < 1e9 else f"{factor:.0e} times"


def _units(layers: Sequence[LayerHealth]) -> Iterator[Finding]:
    if shares := {layer.name: layer.dead for layer in layers if layer.dead and layer.dead > _MOST_IDLE}:
        what = f"Dead units: up to {percent(max(shares.values()))} of those in {_layers(list(shares))} are zero"
        advice = "Lower the learning rate, or use LeakyReLU or GELU."
        yield Finding("dead", tuple(shares), f"{what} for the whole batch.", advice)
    if shares := {layer.name: layer.saturated for layer in layers if layer.saturated and layer.saturated > _MOST_IDLE}:
        what = f"Saturated units: up to {percent(max(shares.values()))} of the outputs of {_layers(list(shares))}"
        advice = "Scale the inputs down, or put normalisation before them."
        yield Finding("saturated", tuple(shares), f"{what} lie where the function is flat.", advice)


def _pace(samples: Sequence[Sample]) -> Iterator[Finding]:
    """Judged over the whole run, since a schedule makes the first and last steps small on purpose."""
    ratios: dict[str, list[float]] = {}
    for layer in (layer for sample in samples for layer in sample.layers if layer.gradient_norm):
        if layer.update_ratio is not None:
            ratios.setdefault(layer.name, []).append(layer.update_ratio)
    if names := tuple(name for name, each in ratios.items() if 0 < max(each) < _SLOWEST):
        what = f"Barely learning: a step changes the weights of {_layers(names)} by less than a millionth."
        yield Finding("slow", names, what, "About a thousandth is usual.")
    if names := tuple(name for name, each in ratios.items() if statistics.median_low(each) > _FASTEST):
        what = f"Large updates: a step changes the weights of {_layers(names)} by more than a tenth."
        yield Finding("fast", names, what, "About a thousandth is usual; lower the learning rate.")
