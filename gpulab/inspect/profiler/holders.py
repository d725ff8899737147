"""Finds what keeps each buffer alive, by following Python's references from the user's variables."""

from __future__ import annotations

import gc
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any

from gpulab.graph import Node
from gpulab.nn.module import Module
from gpulab.optim.optimizer import Optimizer
from gpulab.runtime import device as runtime
from gpulab.runtime.memory.pool import Buffer
from gpulab.tensors.tensor import Tensor

# From an object of these packages everything in the process can be reached, so no search goes through one.
_HUBS = {"IPython", "ipykernel", "comm", "zmq", "tornado", "asyncio", "logging", "threading"}
_CONTAINERS = list, tuple, dict, set, deque
_ITSELF, _GRADIENTS, _OPTIMIZER, _GRAPH = _PARTS = "{}", "gradients of {}", "optimizer of {}", "autograd graph of {}"


def find_holders(variables: Mapping[str, object]) -> dict[Buffer, list[str]]:
    """For each buffer that is held, the names of all that would have to let go of it, in the variables' order."""
    search = _Search(variables)
    public = [(name, value) for name, value in variables.items() if not name.startswith("_")]
    private = [(name, value) for name, value in variables.items() if name.startswith("_")]
    public.append(("the last error's traceback", getattr(sys, "last_value", None)))
    holders: dict[Buffer, list[str]] = {}
    # A later group is named only where no earlier one is: IPython has four names for each cell's result.
    for roots in (public, private, list(search.other_variables())):
        for buffer, names in search.run(roots).items():
            holders.setdefault(buffer, names)
    return holders


class _Search:
    def __init__(self, variables: Mapping[str, object]) -> None:
        modules = {name: module for name, module in sys.modules.copy().items() if type(module) is ModuleType}
        self.namespaces = {id(variables), id(sys.modules), *(id(vars(module)) for module in modules.values())}
        self.ours = [value for name, m in modules.items() if name.startswith("gpulab.") for value in vars(m).values()]
        self.users = {name: module for name, module in modules.items() if _is_users(name, module)}

    def other_variables(self) -> Iterator[tuple[str, object]]:
        for module_name, module in self.users.items():
            yield from ((f"{module_name}.{name}", value) for name, value in vars(module).items())
        yield "gpulab itself", [self.ours, gc.get_referents(runtime.current())]

    def run(self, roots: list[tuple[str, object]]) -> dict[Buffer, list[str]]:
        useful = self._on_the_way_to_buffers(value for _, value in roots)
        found: dict[Buffer, list[str]] = defaultdict(list)
        for name, root in roots:
            own = f"{name}[…]" if issubclass(type(root), _CONTAINERS) and " " not in name else name
            for buffer, part in _held_by(root, useful):
                found[buffer].append(part.format(own))
        return found

    def _on_the_way_to_buffers(self, roots: Iterable[object]) -> dict[int, list[object]]:
        """What each object refers to, by its id, of only those that lead to a buffer. The rest is visited once."""
        waiting = [root for root in roots if self._is_followed(root)]
        referrers: dict[int, list[object]] = {id(root): [] for root in waiting}
        buffers = []
        while waiting:
            holder = waiting.pop()
            if type(holder) is Buffer:
                buffers.append(holder)
                continue
            for held in filter(self._is_followed, filter(gc.is_tracked, gc.get_referents(holder))):
                if id(held) not in referrers:
                    waiting.append(held)
                referrers.setdefault(id(held), []).append(holder)
        useful: dict[int, list[object]] = {id(buffer): [] for buffer in buffers}
        waiting.extend(buffers)
        while waiting:
            held = waiting.pop()
            for holder in referrers[id(held)]:
                if id(holder) not in useful:
                    waiting.append(holder)
                useful.setdefault(id(holder), []).append(held)
        return useful

    def _is_followed(self, value: Any) -> bool:
        kind = type(value)  # not isinstance, which would run the code of proxies and lazy modules
        if id(value) in self.namespaces or issubclass(kind, (ModuleType, runtime.Device)):
            return False
        if issubclass(kind, type):
            return value.__module__ == "__main__" or str(value.__module__) in self.users
        return str(kind.__module__).partition(".")[0] not in _HUBS


def _is_users(name: str, module: ModuleType) -> bool:
    file = str(vars(module).get("__file__") or sys.prefix)
    is_library = file.startswith((sys.prefix, sys.base_prefix)) or "site-packages" in file
    return not is_library and name.partition(".")[0] != "gpulab"


def _held_by(root: object, references: dict[int, list[object]]) -> Iterator[tuple[Buffer, str]]:
    """Each buffer once, with the first of _PARTS through which it is reached."""
    waiting: dict[str, list[object]] = {part: [] for part in _PARTS} | {_ITSELF: [root]}
    seen = set()
    while part := next((part for part in _PARTS if waiting[part]), None):
        if id(holder := waiting[part].pop()) not in seen:
            seen.add(id(holder))
            if type(holder) is Buffer:
                yield holder, part
            for held in references.get(id(holder), ()):
                waiting[_part(root, holder, held) if part == _ITSELF else part].append(held)


def _part(root: object, holder: Any, held: object) -> str:
    """What lies beyond one reference is to the variable."""
    is_model = issubclass(type(root), Module)
    if type(held) is Node:
        return _GRAPH
    if is_model and issubclass(type(held), Optimizer):
        return _OPTIMIZER
    is_gradient = issubclass(type(holder), Tensor) and holder._grad is held
    return _GRADIENTS if is_gradient and (is_model or holder is root) else _ITSELF
