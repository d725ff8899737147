"""Runs a network to look at it, and leaves no trace of having done so."""

from __future__ import annotations

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy

import numpy as np

from gpulab.nn.module import Module, Parameter
from gpulab.ops.random import fork_rng
from gpulab.runtime import device as runtime
from gpulab.tensors.mapping import copy
from gpulab.tensors.tensor import Tensor
from gpulab.training.random_states import fork_host_states

_GENERATORS = np.random.Generator, np.random.RandomState, random.Random


class _State(threading.local):
    active = False  # whether this thread's dispatches only probe a network, and are no part of training


state = _State()


@contextmanager
def without_side_effects(model: Module) -> Iterator[None]:
    """Inside it the model may run forward and backward; afterwards all is as it was.

    The layers work on copies of their buffers, such as BatchNorm's statistics, and start with no gradients. The random
    states, also the host's, each `.grad`, training mode, hooks and every other attribute are put back. It holds the
    device throughout, so training on another thread never sees the copies. It does not undo an optimiser's step.
    """
    device = runtime.current()
    with device.lock, fork_rng(), fork_host_states():
        device.stream.refuse_in_capture("looking inside a network")
        attributes = [(module, dict(vars(module))) for module in model.modules()]
        gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
        copies: dict[int, object] = {}  # by id, so that what two layers share stays shared

        def stand_in(value: object) -> object:
            if id(value) not in copies:
                if type(value) in (list, dict, set):
                    copies[id(value)] = value.copy()  # type: ignore[attr-defined]
                elif type(value) in _GENERATORS:
                    copies[id(value)] = deepcopy(value)
                elif isinstance(value, Tensor) and not (isinstance(value, Parameter) or value.requires_grad):
                    copies[id(value)] = value if value.storage.buffer.error else copy(value)
            return copies.get(id(value), value)

        was_active, state.active = state.active, True
        try:
            for module, own in attributes:
                vars(module).update({name: stand_in(value) for name, value in own.items()})
            for parameter, _ in gradients:
                parameter.grad = None
            yield
        finally:
            state.active = was_active
            for module, own in attributes:
                vars(module).clear()
                vars(module).update(own)
            for parameter, gradient in gradients:
                parameter.grad = gradient
