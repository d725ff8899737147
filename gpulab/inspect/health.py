"""The health of each layer at one moment: its activations, gradients, units and updates, as host statistics."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gpulab import nn
from gpulab.inspect.statistics import Statistics, describe_all, looking
from gpulab.inspect.trial import Activation, Trial
from gpulab.runtime import device as runtime
from gpulab.tensors.tensor import Tensor

_FEWEST_EXAMPLES = 16  # with fewer, a healthy unit may well be silent for them all
# A unit's middle, and how far from there its slope has fallen to 4% of the steepest.
_FLAT_BEYOND = {"sigmoid": (0.5, 0.49), "tanh": (0.0, 0.98)}
_CHANNELS_FIRST = ("in_channels", "num_features", "num_channels")


@dataclass(frozen=True)
class ParameterHealth:
    """`gradient` is None for a parameter that is frozen or unused; `update`, if no optimiser is known."""

    name: str
    learned: bool
    value: Statistics
    gradient: Statistics | None
    update: Statistics | None


@dataclass(frozen=True)
class LayerHealth:
    """`dead` is the share of ReLU units that no example switched on; `saturated`, of outputs on a flat tail."""

    name: str
    kind: str
    activation: Statistics | None
    activation_gradient: Statistics | None
    dead: float | None
    saturated: float | None
    parameters: tuple[ParameterHealth, ...]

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
    """Every layer after `step` steps of training, if that is known. `loss` is None if there were no targets."""

    step: int | None
    loss: float | None
    layers: tuple[LayerHealth, ...]

    @property
    def gradient_norm(self) -> float | None:
        return _norm(each.gradient for layer in self.layers for each in layer.parameters)


def _norm(parts: Iterable[Statistics | None]) -> float | None:
    norms = [math.nan if part.non_finite else part.norm for part in parts if part is not None and part.count]
    return math.hypot(*norms) if norms else None


def measure(model: nn.Module, trial: Trial, step: int | None) -> Sample:
    """Reduces a trial's tensors on the device, and reads all their statistics at once."""
    owners = {name: name.rpartition(".")[0] or "output" for name in trial.weights}
    modules = {name or "output": module for name, module in model.named_modules()}
    activations = {
        name: activation
        for name, activation in trial.activations.items()
        if activation.value.dtype.is_floating_point and not name.endswith("]")
        if name in owners.values() or next(activation.module.children(), None) is None
    }
    wanted: dict[tuple[str, str], Tensor | None] = {("loss", ""): trial.loss}
    channels_first = False
    with looking("measuring a network"), runtime.fusion(False):
        for name, activation in activations.items():
            if activation.value.ndim == 3 and name in owners.values():
                channels_first = any(hasattr(activation.module, setting) for setting in _CHANNELS_FIRST)
            wanted |= {("value", name): activation.value, ("back", name): activation.gradient}
            wanted |= {(kind, name): x for kind, x in _unit_tests(activation, channels_first).items()}
        for kind, tensors in (("weight", trial.weights), ("gradient", trial.gradients), ("update", trial.updates)):
            wanted |= {(kind, name): x for name, x in tensors.items()}
        present = {key: x for key, x in wanted.items() if x is not None}
        found = dict(zip(present, describe_all(list(present.values())), strict=True))

    def layer(name: str) -> LayerHealth:
        module = activations[name].module if name in activations else modules[name]
        parameters = [
            ParameterHealth(
                own,
                own in trial.gradients,
                found["weight", own],
                *(found.get((k, own)) for k in ("gradient", "update")),
            )
            for own, owner in owners.items()
            if owner == name
        ]
        dead, saturated = [found[kind, name].mean if (kind, name) in found else None for kind in ("dead", "saturated")]
        built_in = getattr(module, "activation", None)
        kind = type(module).__name__ + (f" + {built_in}" if isinstance(built_in, str) else "")
        return LayerHealth(
            name, kind, found.get(("value", name)), found.get(("back", name)), dead, saturated, tuple(parameters)
        )

    loss = found["loss", ""].mean if trial.loss is not None else None
    return Sample(step, loss, tuple(map(layer, dict.fromkeys([*activations, *owners.values()]))))


def _unit_tests(activation: Activation, channels_first: bool) -> dict[str, Any]:
    """Which units are dead, or which outputs saturated, where the layer's function can do that."""
    x, module = activation.value, activation.module
    layers = {nn.ReLU: "relu", nn.Sigmoid: "sigmoid", nn.Tanh: "tanh"}
    function = layers.get(type(module)) or getattr(module, "activation", None)
    if not isinstance(function, str) or not x.numel():
        return {}
    if function in _FLAT_BEYOND:
        middle, reach = _FLAT_BEYOND[function]
        return {"saturated": (x - middle).abs() > reach}
    if function == "relu" and x.ndim > 1:
        units = 1 if x.ndim > 3 or channels_first else x.ndim - 1
        if x.numel() // x.shape[units] >= _FEWEST_EXAMPLES:
            return {"dead": x.amax([axis for axis in range(x.ndim) if axis != units]) == 0}
    return {}
