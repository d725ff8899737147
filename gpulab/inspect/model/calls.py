"""Follows one forward pass: each call of a layer, the work that it asks for, and which calls feed which."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from gpulab.capturing import trees
from gpulab.capturing.arguments import tensors_of
from gpulab.nn.module import Module
from gpulab.runtime import device as runtime
from gpulab.runtime.compiler.dispatch import Dispatch
from gpulab.runtime.memory.pool import Buffer
from gpulab.runtime.origin import scope
from gpulab.tensors.tensor import Shape, Tensor
from gpulab.training.objective import forward


@dataclass(eq=False)
class Call:
    """One call of a layer. The second call of the same layer is named `path#2`."""

    name: str
    module: Module
    parent: Call | None
    depth: int
    shapes: list[Shape] = field(default_factory=list)
    flops: int = 0  # with those of the calls inside it
    bytes: int = 0  # of its outputs, unless they are views of its inputs
    is_leaf: bool = True

    def lineage(self) -> Iterator[Call]:
        call: Call | None = self
        while call is not None:
            yield call
            call = call.parent


@dataclass(eq=False)
class Work:
    """A dispatch inside a call; or, with no `op`, a tensor that is given to the model or that a call returns."""

    call: Call | None
    op: str | None
    after: list[Work]


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """The same nesting of tuples, lists and dicts, with each tensor put through the function."""
    leaves: list[Any] = []
    structure = trees.flatten(value, leaves)
    return trees.rebuild(structure, (function(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves))


@contextmanager
def named_calls(model: Module) -> Iterator[None]:
    """Inside it, dispatches carry the name of their call, counted from this model."""
    paths, counts = {module: path for path, module in model.named_modules()}, Counter[Module]()

    def name(module: Module, args: Any) -> None:
        counts[module] += scope.phase != "backward"  # there a checkpointed block only runs again
        scope.layer = paths[module] + (f"#{counts[module]}" if counts[module] > 1 else "")

    with ExitStack() as hooks:
        for module in paths:
            hooks.enter_context(module.register_forward_pre_hook(name))
        yield


class Follower:
    """Calls the model once. `calls` begins with the model's own, and `work` with an entry for each input."""

    def __init__(self, model: Module, inputs: tuple[Any, ...]) -> None:
        self.calls: list[Call] = []
        self.work = [Work(None, None, []) for _ in tensors_of(inputs)]
        self._open: list[Call] = []
        self._makers = dict(zip(tensors_of(inputs), self.work, strict=True))
        self._writers: dict[Buffer, Work] = {x.storage.buffer: work for x, work in self._makers.items()}
        self._given: list[dict[Buffer, Work]] = []  # for each open call, where its arguments came from
        stream = runtime.current().stream
        listeners, stream.listeners = stream.listeners, (*stream.listeners, self._add)
        try:
            with named_calls(model), ExitStack() as hooks:
                for module in model.modules():
                    hooks.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(self._leave))
                forward(model, inputs)
        finally:
            stream.listeners = listeners
            self._makers.clear()
            self._writers.clear()

    def _source(self, x: Tensor) -> Work | None:
        return self._makers.get(x) or self._writers.get(x.storage.buffer)

    def _enter(self, module: Module, *arguments: Any) -> None:
        parent = self._open[-1] if self._open else None
        if parent is not None:
            parent.is_leaf = False
        self.calls.append(Call(scope.layer, module, parent, len(self._open)))
        self._open.append(self.calls[-1])
        self._given.append({x.storage.buffer: work for x in tensors_of(arguments) if (work := self._source(x))})

    def _add(self, dispatch: Dispatch) -> None:
        if not self._open:
            return
        for call in self._open:
            call.flops += dispatch.call.flops
        read = (dispatch.buffers[view.buffer] for view in dispatch.call.read())
        # Arguments come first: a view, such as Flatten's, shares its buffer with what came before it.
        sources = [self._given[-1].get(buffer) or self._writers.get(buffer) for buffer in read]
        self.work.append(Work(self._open[-1], dispatch.call.name, [work for work in sources if work]))
        for view in dispatch.call.written():
            buffer = dispatch.buffers[view.buffer]
            if (earlier := self._given[-1].pop(buffer, None) or self._writers.get(buffer)) is not None:
                self.work[-1].after.append(earlier)
                self._makers = {x: work for x, work in self._makers.items() if x.storage.buffer is not buffer}
            self._writers[buffer] = self.work[-1]

    def _leave(self, module: Module, args: tuple[Any, ...], result: Any) -> None:
        call, given, outputs = self._open.pop(), self._given.pop(), tensors_of(result)
        call.shapes = [x.shape for x in outputs]
        call.bytes = sum(x.nbytes for x in outputs if x.storage.buffer not in given)
        if call.is_leaf:
            sources = [*given.values(), *(work for x in outputs if (work := self._source(x)))]
            self.work.append(Work(call, None, sources))
            self._makers |= dict.fromkeys(outputs, self.work[-1])
            self._writers |= {x.storage.buffer: self.work[-1] for x in outputs}
