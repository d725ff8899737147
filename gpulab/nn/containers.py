"""Modules that hold other modules in order or by name."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from gpulab.nn.module import Module


class ModuleList(Module):
    """A list whose modules count as children."""

    def __init__(self, modules: Iterable[Module] = ()) -> None:
        super().__init__()
        for i, module in enumerate(modules):
            self.add_module(str(i), module)

    def __iter__(self) -> Iterator[Module]:
        return iter([module for _, module in self._layers()])

    def __len__(self) -> int:
        return len(self._layers())

    def __getitem__(self, index: int | slice) -> Any:
        return list(self)[index] if isinstance(index, slice) else self._layers()[index][1]

    def __setitem__(self, index: int, module: Module) -> None:
        self.add_module(self._layers()[index][0], module)

    def __delitem__(self, index: int | slice) -> None:
        modules = list(self)
        del modules[index]
        self._renumber(modules)

    def insert(self, index: int, module: Module) -> Self:
        modules = list(self)
        modules.insert(index, module)
        return self._renumber(modules)

    def append(self, module: Module) -> Self:
        self.add_module(str(len(self)), module)
        return self

    def extend(self, modules: Iterable[Module]) -> Self:
        for module in modules:
            self.append(module)
        return self

    def _renumber(self, modules: list[Module]) -> Self:
        for name, _ in self._layers():
            delattr(self, name)
        return self.extend(modules)


class Sequential(ModuleList):
    """Runs layers one after another. Give them in order, or as one dict to name them."""

    def __init__(self, *layers: Any) -> None:
        named = len(layers) == 1 and isinstance(layers[0], Mapping)
        super().__init__(() if named else layers)
        for name, layer in layers[0].items() if named else ():
            self.add_module(name, layer)

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return super().__getitem__(index)
        part = Sequential()
        part.__dict__.update(self._layers()[index])  # the layers keep their paths in the whole
        return part

    def forward(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
        return x


class ModuleDict(Module):
    """A dict whose modules count as children."""

    def __init__(self, modules: Mapping[str, Module] | None = None) -> None:
        super().__init__()
        for name, module in (modules or {}).items():
            self.add_module(name, module)

    def __getitem__(self, name: str) -> Module:
        return dict(self._layers())[name]

    def __setitem__(self, name: str, module: Module) -> None:
        self.add_module(name, module)

    def __delitem__(self, name: str) -> None:
        delattr(self, name)

    def __iter__(self) -> Iterator[str]:
        return (name for name, _ in self._layers())

    def __len__(self) -> int:
        return sum(1 for _ in self)

    keys = __iter__

    def values(self) -> list[Module]:
        return [module for _, module in self._layers()]

    def items(self) -> list[tuple[str, Module]]:
        return list(self._layers())
