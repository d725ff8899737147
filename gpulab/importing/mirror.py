"""A throwaway PyTorch model that is what the survey found: the originals' code, around today's layers and settings."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch

from gpulab.importing.stock import their_layer
from gpulab.importing.survey import Held, Layer, Original, is_state

_MEMBERS = "_parameters", "_buffers", "_modules"


class _KeepsShape(torch.nn.Module):
    def forward(self, x: Any, *others: Any, **options: Any) -> Any:
        return x.clone()


class Mirror:
    """`borrowed` lists the tensors of stand-ins. Each stands for a layer that the user has put in, to give shapes."""

    def __init__(self, described: tuple[Layer, ...]) -> None:
        self.described = described
        self.layers: list[Any] = []
        self._templates: dict[int, Any] = {}
        self._replaced: dict[int, Any] = {}  # the layer that the import had in each one's place
        self._find_templates(0, None)
        self.borrowed = [
            (number, name, x)
            for number, layer in enumerate(described)
            if layer.source is None
            for name, x in _tensors_of(self._templates[number])
        ]

    def _find_templates(self, number: int, replaced: Any) -> None:
        if number in self._templates:
            return
        source, attributes, _, children = self.described[number]
        if isinstance(source, Original):
            template = source.layer
        elif source is None:
            wrapped = dict(attributes).get("wraps")
            template = replaced if replaced is not None else wrapped.layer if wrapped else _KeepsShape()
        else:
            template = their_layer(source, ()) if isinstance(source, str) else their_layer(*source)
        self._templates[number], self._replaced[number] = template, replaced
        before = getattr(replaced if isinstance(source, str) else template, "_modules", {})
        is_renumbered = hasattr(template, "__len__") and len(before) != len(children)
        for name, child in children:
            self._find_templates(child, None if is_renumbered else before.get(name))

    def build(self, state: list[Any], borrowed: list[Any]) -> None:
        """Makes the layers around these tensors."""
        memo = {id(x): given for (*_, x), given in zip(self.borrowed, borrowed, strict=True)}
        literals = {
            id(each.source.literals): each.source for each in self.described if isinstance(each.source, Original)
        }
        memo |= {id(x): x for original in literals.values() for x in original.literals}

        def value_of(entry: Any) -> Any:
            if isinstance(entry, Held):
                state[entry.number]._is_param = entry.is_parameter  # for isinstance(x, Parameter)
                return state[entry.number]
            return tuple(map(value_of, entry)) if type(entry) is tuple else entry

        for number, layer in enumerate(self.described):
            template = self._templates[number]
            self.layers.append(object.__new__(type(template)))
            if layer.source is None:
                self.layers[-1] = copy.deepcopy(template, dict(memo)).train(
                    dict(self.described[0].attributes)["training"]
                )
        # An original may also reach its layers and tensors through lists, partials or bound methods.
        for number, layer in enumerate(self.described):
            template = self._templates[number]
            memo.setdefault(
                id(template if self._replaced[number] is None else self._replaced[number]), self.layers[number]
            )
            if isinstance(layer.source, Original):
                memo[id(template)] = self.layers[number]
                members = vars(template) | template._parameters | template._buffers
                held = [(members.get(name), x) for name, x in layer.attributes if isinstance(x, Held)]
                memo |= {id(old): value_of(x) for old, x in held if isinstance(old, torch.Tensor)}
        for number, layer in enumerate(self.described):
            if layer.source is not None:
                self._fill(number, layer, memo, value_of)
        self._before = [_attributes(layer) for layer in self.layers]

    def _fill(self, number: int, layer: Layer, memo: dict[int, Any], value_of: Callable[[Any], Any]) -> None:
        template, replaced, own = self._templates[number], self._replaced[number], vars(self.layers[number])
        is_imported = isinstance(layer.source, Original)
        fields = vars(template)
        if not is_imported and type(replaced) is type(template):  # with what the model had noted on its layer
            fields = vars(replaced) | fields
        given = dict(layer.attributes)
        kept = {name: x for name, x in fields.items() if name not in _MEMBERS and not (is_imported and name in given)}
        if is_imported:
            own.update({name: copy.deepcopy(x, memo) for name, x in kept.items()})
        else:
            own.update({name: copy.copy(x) if isinstance(x, (dict, set)) else x for name, x in kept.items()})
        own.update(_parameters={}, _buffers={}, _modules={name: self.layers[child] for name, child in layer.children})
        for name, entry in given.items():
            if name in layer.buffers:
                own["_buffers"][name] = value_of(entry)
            elif (isinstance(entry, Held) and entry.is_parameter) or name in template._parameters:
                own["_parameters"][name] = value_of(entry)
            elif is_imported or name == "training" or isinstance(entry, Held):
                own[name] = value_of(entry)

    def assigned(self) -> dict[tuple[int, str], Any]:
        """The attributes that the model's code has given other values since `build`."""
        changed = {}
        for number, (layer, before) in enumerate(zip(self.layers, self._before, strict=True)):
            if isinstance(self.described[number].source, Original):
                for name, value in _attributes(layer).items():
                    old = before.get(name, ...)
                    is_equal = type(old) is type(value) and type(old) in (int, float, str) and old == value
                    if value is not old and not is_equal and is_state(value, (torch.Tensor, torch.SymInt)):
                        changed[number, name] = value
        return changed


def _attributes(layer: Any) -> dict[str, Any]:
    return vars(layer) | layer._buffers


def _tensors_of(template: Any) -> list[tuple[str, Any]]:
    return [
        (f"{path}.{name}" if path else name, x)
        for path, layer in template.named_modules()
        for name, x in (_attributes(layer) | layer._parameters).items()
        if isinstance(x, torch.Tensor)
    ]
