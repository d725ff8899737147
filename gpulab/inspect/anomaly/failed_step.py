"""Keeps the batch at which `detect_anomaly` stopped, whoever wrote the loop, so that the inspectors can show it."""

from __future__ import annotations

import collections
import dataclasses
import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from gpulab import graph
from gpulab.capturing.arguments import tensors_of
from gpulab.dtypes import DType
from gpulab.inspect.anomaly.stack import arguments_of, outermost_call
from gpulab.inspect.model.calls import map_tensors
from gpulab.inspect.values.fingerprint import Fingerprint
from gpulab.inspect.values.statistics import describe_all
from gpulab.nn.module import Module
from gpulab.tensors.mapping import copy
from gpulab.tensors.tensor import Tensor

_MOST_CALLS = 16  # of one network, that are kept while their step may yet fail


@dataclass
class NetworkCall:
    """The arguments of a network's call, and the gradients that came back to its outputs, by their position.

    It `is_fresh` while the network is as that step left it.
    """

    inputs: tuple[Any, ...]
    keywords: dict[str, Any]
    autocast: DType | None
    records: bool = True
    outputs: list[Tensor] = field(default_factory=list)
    output_gradients: dict[int, Tensor] = field(default_factory=dict)
    target: Tensor | None = None
    loss: Callable[..., Tensor] | None = None
    is_fresh: bool = True


_failed: weakref.WeakKeyDictionary[Module, tuple[NetworkCall, Fingerprint]] = weakref.WeakKeyDictionary()


def failed_call(model: Module) -> NetworkCall | None:
    if model not in _failed:
        return None
    call, fingerprint = _failed[model]
    return dataclasses.replace(call, is_fresh=Fingerprint.of(model) == fingerprint)


def keep_failed_call(model: Module, call: NetworkCall) -> None:
    _failed[model] = call, Fingerprint.of(model)


class CallLog:
    """The recent calls of networks, which are modules with parameters that no other module called."""

    def __init__(self) -> None:
        self.calls: dict[Module, collections.deque[NetworkCall]] = {}
        self._frame: FrameType | None = None
        self._hook: Any = None

    @property
    def is_in_module(self) -> bool:
        """Whether the dispatch that it noticed last was."""
        return self._frame is not None

    def notice(self) -> None:
        """For each forward dispatch, before it is added. The first that a network makes begins a call."""
        frame = outermost_call(Module.__call__)
        if frame is self._frame:
            return
        self._leave()
        self._frame = frame
        if frame is None:
            return
        model, *given = arguments_of(frame)
        if next(model.parameters(), None) is not None:
            inputs, keywords = map_tensors(Tensor.detach, given)
            call = NetworkCall(inputs, keywords, graph.mode.autocast, graph.mode.recording)
            self.calls.setdefault(model, collections.deque(maxlen=_MOST_CALLS)).append(call)
            self._hook = model.register_forward_hook(functools.partial(self._returned, call))

    def _returned(self, call: NetworkCall, model: Module, inputs: Any, output: Any) -> None:
        self._leave()
        for position, x in enumerate(tensors_of(output)):
            call.outputs.append(x.detach())
            if x.requires_grad and x.node is not None:
                x.register_hook(functools.partial(call.output_gradients.__setitem__, position))

    def _leave(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        self._frame = self._hook = None

    def clear(self) -> None:
        self._leave()
        self.calls = {}

    def culprits(self) -> dict[Module, NetworkCall]:
        """A copy of a call of each network: the first that met a NaN or an infinity, or else the last in training."""
        found = {}
        for model, calls in self.calls.items():
            call = next(filter(_is_broken, calls), max(reversed(calls), key=lambda call: call.records))
            inputs, keywords = map_tensors(copy, [call.inputs, call.keywords])
            found[model] = dataclasses.replace(call, inputs=inputs, keywords=keywords, outputs=[])
        return found


def _is_broken(call: NetworkCall) -> bool:
    tensors = tensors_of([call.inputs, call.keywords, call.outputs, call.output_gradients])
    return any(found.is_broken for found in describe_all([x for x in tensors if not x.storage.buffer.error]))
