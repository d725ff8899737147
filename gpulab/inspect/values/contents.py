"""Every tensor of a network by name: parameters, buffers, activations, gradients and the optimiser's state."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gpulab.capturing.arguments import tensors_of
from gpulab.inspect.model.probe_step import run_probe_step
from gpulab.inspect.model.recipe import Recipe
from gpulab.inspect.text import shorten, text_table
from gpulab.inspect.values.fingerprint import Fingerprint
from gpulab.inspect.values.statistics import describe_all
from gpulab.nn.module import Module
from gpulab.tensors.tensor import Tensor

Key = tuple[str, str]  # a kind and a name

_FROM_PROBE_STEP = ("gradient", "activation", "activation gradient")
_GRADIENT_KINDS = {"parameter": ("gradient", "stored .grad"), "activation": ("activation gradient",)}


class Contents(Mapping[Key, Tensor]):
    """A network's tensors by kind and name, such as `contents["activation", "features.0"]`.

    The kinds are parameter, buffer, "stored .grad", those of the optimiser's state such as exp_avg, and, from a probe
    step on one batch: gradient, activation and "activation gradient". These last are made afresh each time, so
    that nothing is held, and that changes nothing in the network. What is not given comes from a `Net`'s last training.
    """

    def __init__(self, model: Module, x: Any = None, y: Any = None, *, loss: Any = None, optimizer: Any = None) -> None:
        self._model: Callable[[], Module | None] = lambda: model
        self._given = x, y, loss, optimizer
        self.has_loss = False
        self.refresh()

    @property
    def model(self) -> Module:
        if (model := self._model()) is None:
            raise ReferenceError("the network has been deleted")
        return model

    def hold_weakly(self) -> None:
        """From now on it does not keep the network alive."""
        self._model = weakref.ref(self.model)

    def refresh(self) -> None:
        """Takes the `statistics` of every tensor, as the network is now."""
        self.recipe = Recipe.of(self.model, *self._given)  # it may have been trained since
        found = self._gather(bool(self.recipe.inputs))
        self.statistics = dict(zip(found, describe_all(list(found.values())), strict=True))
        self.fingerprint = self._fingerprint_now()

    def change(self, since: Fingerprint | None = None) -> str:
        """What has changed since the statistics were taken: the network's "layers", its "values", or nothing."""
        return self._fingerprint_now().change_since(since or self.fingerprint)

    def _fingerprint_now(self) -> Fingerprint:
        batch = tensors_of([self.recipe.inputs, self.recipe.target])
        return Fingerprint.of(self.model, [*batch, *(parameter.grad for parameter in self.model.parameters())])

    @property
    def caveat(self) -> str:
        if not self.recipe.inputs:
            return "Give a batch after the network to see its activations and gradients."
        return self.recipe.caveat(self.has_loss)

    def most_telling(self) -> Key:
        """Where non-finite values begin, in the order in which a step spreads them; with none, the first tensor."""
        by_kind = {kind: [key for key in self if key[0] == kind] for kind in ("parameter", *_FROM_PROBE_STEP)}
        course = [*by_kind["parameter"], *by_kind["activation"], *reversed(by_kind["activation gradient"]), *self]
        return next((key for key in course if self.statistics[key].is_broken), next(iter(self)))

    def _gather(self, with_probe_step: bool) -> dict[Key, Tensor]:
        parameters = dict(self.model.named_parameters())
        kinds: dict[str, Mapping[str, Tensor | None]] = {"parameter": parameters}
        if with_probe_step:
            probe = run_probe_step(self.model, self.recipe)
            self.has_loss = probe.loss is not None
            kinds["gradient"] = probe.gradients
            given = tensors_of([self.recipe.inputs, self.recipe.keywords])
            inputs = {"input" + f"[{i}]" * (i > 0): x for i, x in enumerate(given)}
            kinds["activation"] = inputs | {name: each.value for name, each in probe.activations.items()}
            kinds["activation gradient"] = {name: each.gradient for name, each in probe.activations.items()}
        kinds["stored .grad"] = {name: parameter.grad for name, parameter in parameters.items()}
        kinds["buffer"] = dict(self.model.named_buffers())
        found = {(kind, name): x.detach() for kind, own in kinds.items() for name, x in own.items() if x is not None}
        states = {id(parameter): own for parameter, own in getattr(self.recipe.optimizer, "state", {}).items()}
        for name, parameter in parameters.items():
            found |= {(kind, name): x for kind, x in states.get(id(parameter), {}).items() if isinstance(x, Tensor)}
        return found

    def fetch(self, *keys: Key) -> list[Tensor]:
        """Several tensors, from the same probe step. If the network has changed, the statistics are taken again."""
        if self.change():
            self.refresh()
        for key in keys:
            if key not in self:
                kinds = dict.fromkeys(kind for kind, _ in self)
                known = [name for kind, name in self if kind == key[0]] or kinds
                what = f"{key[0]} {key[1]!r}" if key[0] in kinds else f"kind {key[0]!r}"
                raise KeyError(f"there is no {what}; there are: {shorten(', '.join(known), 400)}")
        found = self._gather(any(kind in _FROM_PROBE_STEP for kind, _ in keys) and bool(self.recipe.inputs))
        return [found[key] for key in keys]

    def gradient_key(self, key: Key) -> Key | None:
        """Where the gradient of a parameter or an activation is, if it has one."""
        return next(((kind, key[1]) for kind in _GRADIENT_KINDS.get(key[0], ()) if (kind, key[1]) in self), None)

    def __getitem__(self, key: Key) -> Tensor:
        return self.fetch(key)[0]

    def __contains__(self, key: object) -> bool:
        return key in self.statistics

    def __iter__(self) -> Iterator[Key]:
        return iter(self.statistics)

    def __len__(self) -> int:
        return len(self.statistics)

    def __repr__(self) -> str:
        rows = [[*key, found.shape, found] for key, found in self.statistics.items()]
        return f"{text_table(['kind', 'name', 'shape', 'values'], rows)}\n{self.caveat}".rstrip()
