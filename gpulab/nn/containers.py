"""Modules that hold other modules, or parameters, in order or by name."""

from __future__ import annotations

import operator
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from gpulab.nn.module import Module, Parameter, layers_of, with_gaps


class _OfModules(Module):
    def _gl_entries(self) -> list[tuple[str, Any]]:
        return layers_of(self)

    def _gl_put(self, name: str, value: Any) -> None:
        self.add_module(name, value)


class _OfParameters(_OfModules):
    def _gl_entries(self) -> list[tuple[str, Any]]:
        return list(self.named_parameters(recurse=False, remove_duplicate=False))

    def _gl_put(self, name: str, value: Any) -> None:
        self.register_parameter(name, value if value is None or isinstance(value, Parameter) else Parameter(value))

    def extra_repr(self) -> str:
        return ", ".join(f"{name}: {list(x.shape)}" for name, x in self._parameters.items())


class _List(_OfModules):
    def _gl_entries(self) -> list[tuple[str, Any]]:
        return with_gaps(self, super()._gl_entries())

    def __iter__(self) -> Iterator[Any]:
        return iter([value for _, value in self._gl_entries()])

    def __len__(self) -> int:
        return len(self._gl_entries())

    def __getitem__(self, index: int | slice) -> Any:
        return self._gl_part(self._gl_entries()[index]) if isinstance(index, slice) else self._gl_entries()[index][1]

    def _gl_part(self, entries: list[tuple[str, Any]]) -> Module:
        part = ParameterList() if isinstance(self, ParameterList) else ModuleList()
        vars(part).update({str(i): value for i, (_, value) in enumerate(entries)})  # they keep their paths in the whole
        return part

    def __setitem__(self, index: int, value: Any) -> None:
        self._gl_put(self._gl_entries()[index][0], value)

    def __delitem__(self, index: int | slice) -> None:
        values = list(self)
        del values[index]
        self._gl_renumber(values)

    def __iadd__(self, values: Iterable[Any]) -> Self:
        return self.extend(values)

    def __add__(self, other: Iterable[Any]) -> Any:
        return self._gl_part([(str(i), value) for i, value in enumerate([*self, *other])])

    def insert(self, index: int, module: Any) -> Self:
        values = list(self)
        values.insert(index, module)
        return self._gl_renumber(values)

    def append(self, module: Any) -> Self:
        return self.extend([module])

    def extend(self, modules: Iterable[Any]) -> Self:
        number = len(self)
        for value in list(modules):
            while str(number) in vars(self):  # a slice of a Sequential keeps the numbers of the whole
                number += 1
            self._gl_put(str(number), value)
        return self

    def pop(self, key: int | slice = -1) -> Any:
        value = self[key]
        del self[key]
        return value

    def _gl_renumber(self, values: list[Any]) -> Self:
        for name, _ in self._gl_entries():
            delattr(self, name)
        return self.extend(values)


class ModuleList(_List):
    """A list whose modules count as children."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self.extend(() if modules is None else modules)


class ParameterList(_List, _OfParameters):
    """A list whose tensors count as parameters."""

    def __init__(self, values: Iterable[Any] | None = None) -> None:
        super().__init__()
        self.extend(() if values is None else values)


class Sequential(ModuleList):
    """Runs layers one after another. Give them in order, or as one dict to name them."""

    def __init__(self, *layers: Any) -> None:
        named = len(layers) == 1 and isinstance(layers[0], Mapping)
        super().__init__(() if named else layers)
        for name, layer in layers[0].items() if named else ():
            self.add_module(name, layer)

    def _gl_part(self, entries: list[tuple[str, Any]]) -> Module:
        part = Sequential()
        vars(part).update(entries)
        return part

    def forward(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
        return x


class _Dict(_OfModules):
    def __getitem__(self, key: str) -> Any:
        return dict(self._gl_entries())[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._gl_put(key, value)

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self._gl_entries())

    def keys(self) -> Any:
        return dict(self._gl_entries()).keys()

    def values(self) -> list[Any]:
        return [value for _, value in self._gl_entries()]

    def items(self) -> list[tuple[str, Any]]:
        return list(self._gl_entries())

    def pop(self, key: str) -> Any:
        value = self[key]
        delattr(self, key)
        return value

    def clear(self) -> None:
        for key in self:
            delattr(self, key)

    def update(self, modules: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        for key, value in dict(modules).items():
            self[key] = value


class ModuleDict(_Dict):
    """A dict whose modules count as children."""

    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None) -> None:
        super().__init__()
        self.update(() if modules is None else modules)


class ParameterDict(_OfParameters, _Dict):
    """A dict whose tensors count as parameters. As in PyTorch, those of a plain dict come in the order of its keys."""

    def __init__(self, parameters: Mapping[str, Any] | Iterable[tuple[str, Any]] | None = None) -> None:
        super().__init__()
        self.update(() if parameters is None else parameters)

    def update(self, modules: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        is_plain = isinstance(modules, Mapping) and not isinstance(modules, OrderedDict)
        super().update(sorted(dict(modules).items(), key=operator.itemgetter(0)) if is_plain else modules)

    def get(self, key: str, default: Any = None) -> Any:
        return dict(self._gl_entries()).get(key, default)
