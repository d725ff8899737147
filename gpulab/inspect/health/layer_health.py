"""The health of each layer at one moment: its activations, gradients, units and updates, as host statistics."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from gpulab import nn
from gpulab.inspect.health.units import Site
from gpulab.inspect.model.op_graph import Stage
from gpulab.inspect.model.probe_step import ProbeStep, layer_name
from gpulab.inspect.text import place_label
from gpulab.inspect.values.statistics import Statistics, describe_all, looking
from gpulab.runtime import device as runtime
from gpulab.tensors.tensor import Tensor
from gpulab.tensors.transfer import Download

ENOUGH_CASES = 64  # a unit that is off for so many counts as dead


@dataclass(frozen=True)
class ParameterHealth:
    """`gradient` is None for a parameter that is frozen or unused; `update`, if no known optimiser holds it."""

    name: str
    learned: bool
    value: Statistics
    gradient: Statistics | None
    update: Statistics | None


@dataclass(frozen=True)
class UnitHealth:
    """One activation function's result in a `test`: dead, saturated or stuck. See `units.Site`.

    `share` is what the batch shows. With few `cases` a live unit may be off for them all, so `sure_share` leaves out as
    many as more cases would be expected to switch on. Both are None if an `obstacle` stopped the test.
    """

    function: str
    line: str
    test: str
    cases: int
    share: float | None
    sure_share: float | None
    obstacle: str = ""


@dataclass(frozen=True)
class StageHealth:
    """An op with weights. `gradient` is the norm at its result, and `before` numbers those that feed it."""

    layer: str
    weight: str
    gradient: float | None
    before: tuple[int, ...]
    is_last: bool
    has_equal_units: bool


@dataclass(frozen=True)
class LayerHealth:
    """`units` are the activation functions that the layer ran, or that were applied to its result."""

    name: str
    kind: str
    activation: Statistics | None
    activation_gradient: Statistics | None
    units: tuple[UnitHealth, ...]
    parameters: tuple[ParameterHealth, ...]

    @property
    def dead(self) -> float | None:
        """The share of its units that no example switched on."""
        return self.worst_share("dead")

    @property
    def saturated(self) -> float | None:
        """The share of its outputs on a flat tail."""
        return self.worst_share("saturated")

    def worst_share(self, test: str) -> float | None:
        return max((each.share for each in self.units if each.test == test and each.share is not None), default=None)

    @property
    def gradient_norm(self) -> float | None:
        """Over all the layer's parameters."""
        return _norm(each.gradient for each in self.parameters)

    @property
    def weight_norm(self) -> float | None:
        return _norm(each.value for each in self.parameters)

    @property
    def update_ratio(self) -> float | None:
        """The norm of the optimiser's step over the norm of the weights that it changes."""
        moved = [each for each in self.parameters if each.update is not None]
        step, weights = _norm(each.update for each in moved), _norm(each.value for each in moved)
        return step / weights if step is not None and weights else None


@dataclass(frozen=True)
class Sample:
    """Every layer after `step` steps of training, if that is known. `loss` is None if there were no targets.

    `baseline` is the loss of giving each of the batch's `examples` the same output. `step_needs` names what was
    missing for measuring the optimiser's step.
    """

    step: int | None
    loss: float | None
    layers: tuple[LayerHealth, ...]
    stages: tuple[StageHealth, ...] = ()
    baseline: float | None = None
    examples: int = 0
    has_softmax_twice: bool = False
    batch: tuple[Statistics, ...] = ()
    step_needs: tuple[str, ...] = ()

    @property
    def gradient_norm(self) -> float | None:
        return _norm(each.gradient for layer in self.layers for each in layer.parameters)


def _norm(parts: Iterable[Statistics | None]) -> float | None:
    norms = [math.nan if part.non_finite else part.norm for part in parts if part is not None and part.count]
    return math.hypot(*norms) if norms else None


class _Rows:
    """Which row of the table each parameter, stage and activation function belongs to.

    A row is a module's call. Weights that a module applies by hand, beside others, get a row each.
    """

    def __init__(self, model: nn.Module, probe: ProbeStep) -> None:
        modules = {layer_name(name): module for name, module in model.named_modules()}
        self.owners = {name: layer_name(name.rpartition(".")[0]) for name in probe.weights}
        applied = {stage.weight: stage for stage in probe.stages if stage.weight}
        by_hand = [name for name, stage in applied.items() if stage.nodes[0].name not in ("rnn", "lstm")]
        counts = Counter(self.owners[name] for name in by_hand)
        counts.update(name for name, module in modules.items() if next(module.children(), None) is not None)
        self.apart = {name: applied[name] for name in by_hand if counts[self.owners[name]] > 1}
        self.owners |= {name: name for name in self.apart}
        owning = set(self.owners.values())
        self.activations = {
            name: activation
            for name, activation in probe.activations.items()
            if activation.value.dtype.is_floating_point and not name.endswith("]")
            if name in owning or next(activation.module.children(), None) is None
        }
        self.kinds = {name: type(each.module).__name__ for name, each in self.activations.items()}
        self.kinds |= {name: stage.nodes[0].name for name, stage in self.apart.items()}
        self.kinds |= {name: type(modules[name]).__name__ for name in owning if name not in self.kinds}

        def turn(name: str) -> int:
            return self.apart[name].nodes[0].order if name in self.apart else self.activations[name].order

        self.names = list(dict.fromkeys([*sorted([*self.apart, *self.activations], key=turn), *self.owners.values()]))

    def of_stage(self, stage: Stage) -> str:
        layer = layer_name(stage.layer)
        owner = self.owners.get(stage.weight, layer)
        # A weight that two layers share has one owner, but each layer has its own stage.
        is_leaf = layer in self.activations and next(self.activations[layer].module.children(), None) is None
        return layer if is_leaf and stage.weight not in self.apart else owner

    def of_site(self, site: Site) -> str:
        """An activation layer has its own row. Any other function goes with the weights whose result it takes."""
        layer = layer_name(site.origin.layer)
        before = layer_name(site.after) if site.stage is None else self.of_stage(site.stage)
        is_alone = layer in self.activations and next(self.activations[layer].module.parameters(), None) is None
        return layer if is_alone else next((name for name in (before, layer) if name in self.kinds), self.names[-1])


def measure(model: nn.Module, probe: ProbeStep, step: int | None) -> Sample:
    """Reduces a probe step's tensors on the device, and reads all their statistics at once."""
    rows = _Rows(model, probe)
    sites: dict[str, list[Site]] = {}
    for site in probe.sites:
        sites.setdefault(rows.of_site(site), []).append(site)
    wanted: dict[tuple[str, object], Tensor | None] = {("loss", ""): probe.loss, ("baseline", ""): probe.baseline}
    wanted |= {("batch", i): x for i, x in enumerate(probe.batch)}
    with looking("measuring a network"), runtime.fusion(False):
        for name, activation in rows.activations.items():
            wanted |= {("value", name): activation.value, ("back", name): activation.gradient}
        for name, stage in rows.apart.items():
            wanted["value", name] = next((site.output for site in sites.get(name, ())), None)
            wanted["back", name] = next(iter(probe.stages[stage]), None)
        for kind, tensors in (("weight", probe.weights), ("gradient", probe.gradients), ("update", probe.updates)):
            wanted |= {(kind, name): x for name, x in tensors.items()}
        for stage, gradients in probe.stages.items():
            wanted |= {("flow", (stage, i)): gradient for i, gradient in enumerate(gradients)}
            wanted["unlike", stage] = _difference_between_units(stage, probe)
        counts = {site: Download(site.counts) for site in probe.sites if site.counts is not None}
        present = {key: x for key, x in wanted.items() if x is not None}
        found = dict(zip(present, describe_all(list(present.values())), strict=True))
        units = {site: _unit_health(site, counts[site].result() if site in counts else None) for site in probe.sites}

    parameters: dict[str, list[ParameterHealth]] = {}
    for name, owner in rows.owners.items():
        changes = (found.get((kind, name)) for kind in ("gradient", "update"))
        health = ParameterHealth(name, name in probe.gradients, found["weight", name], *changes)
        parameters.setdefault(owner, []).append(health)

    def layer(name: str) -> LayerHealth:
        functions = [site.function for site in sites.get(name, ()) if site.function != rows.kinds[name].lower()]
        kind = " + ".join([rows.kinds[name], *dict.fromkeys(functions)])
        own = tuple(units[site] for site in sites.get(name, ()))
        sides = found.get(("value", name)), found.get(("back", name))
        return LayerHealth(name, kind, *sides, own, tuple(parameters.get(name, ())))

    positions = {stage: i for i, stage in enumerate(probe.stages)}
    stages = tuple(
        StageHealth(
            rows.of_stage(stage),
            stage.weight,
            _norm(found["flow", (stage, i)] for i in range(len(gradients))),
            tuple(sorted(positions[each] for each in stage.before)),
            stage.is_last,
            ("unlike", stage) in found and found["unlike", stage].maximum == 0,
        )
        for stage, gradients in probe.stages.items()
    )
    loss, baseline = (_value(found[key, ""]) if (key, "") in found else None for key in ("loss", "baseline"))
    batch = tuple(found["batch", i] for i in range(len(probe.batch)))
    layers = tuple(map(layer, rows.names))
    return Sample(
        step, loss, layers, stages, baseline, probe.examples, probe.has_softmax_twice, batch, probe.step_needs
    )


def _value(found: Statistics) -> float:
    return math.inf if found.positive_infinities else found.mean


def _difference_between_units(stage: Stage, probe: ProbeStep) -> Tensor | None:
    """Zero if all of a hidden layer's units have the same weights, and their gradients will keep them so."""
    weight, gradient = probe.weights.get(stage.weight), probe.gradients.get(stage.weight)
    if weight is None or gradient is None or stage.is_last or weight.shape[stage.weight_axis] < 2:
        return None
    a, b = ((x - x.narrow(stage.weight_axis, 0, 1)).abs() for x in (weight.detach(), gradient))
    return a + b


def _unit_health(site: Site, counts: np.ndarray | None) -> UnitHealth:
    facts = site.function, place_label(*site.origin[:2]), site.test, site.cases
    if counts is None:
        return UnitHealth(*facts, None, None, site.obstacle or "the loss does not depend on the last function's output")
    if site.test != "dead":
        share = float(counts.mean(dtype=float)) / site.cases
        return UnitHealth(*facts, share, share)
    never, once, twice = (int((counts == times).sum()) for times in range(3))
    return UnitHealth(*facts, never / counts.size, (never - _yet_to_wake(site.cases, never, once, twice)) / counts.size)


def _yet_to_wake(cases: int, never: int, once: int, twice: int) -> float:
    """How many of the units that were never on would be, given enough cases.

    It is Chao's estimate of unseen species: the more units were on only once, the more were missed altogether.
    """
    if cases < 4:
        return never
    missed = once * once / (2 * twice + 1)
    if not missed or cases >= ENOUGH_CASES:
        return 0
    return min(never, missed * (1 - (1 - once / (cases * missed + once)) ** (ENOUGH_CASES - cases)))
