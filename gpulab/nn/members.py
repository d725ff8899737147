"""A module's `_modules`, `_parameters` and `_buffers`, which programs written for PyTorch read and assign."""

from __future__ import annotations

from collections.abc import Callable, Iterator, MutableMapping
from typing import Any


class Members(MutableMapping[str, Any]):
    """Some of a module's attributes as a dict. Changing it changes the module."""

    def __init__(
        self, module: Any, names: Callable[[], list[str]], put: Callable[[str, Any], None] | None = None
    ) -> None:
        self._module, self._names, self._put = module, names, put

    def __getitem__(self, name: str) -> Any:
        if name not in self._names():
            raise KeyError(name)
        return getattr(self._module, name)

    def __setitem__(self, name: str, value: Any) -> None:
        if self._put is not None:
            return self._put(name, value)
        if name in vars(self._module):  # any tensor may take a parameter's place in this way
            setattr(self._module, name, None)
        setattr(self._module, name, value)

    def __delitem__(self, name: str) -> None:
        self[name]
        delattr(self._module, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names())

    def __len__(self) -> int:
        return len(self._names())

    def items(self) -> Any:
        return {name: getattr(self._module, name) for name in self._names()}.items()

    def values(self) -> Any:
        return dict(self.items()).values()

    def __repr__(self) -> str:
        return repr(dict(self.items()))
