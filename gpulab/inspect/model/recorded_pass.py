"""Runs a model of either library forward and backward, and keeps each layer's outputs and gradients as arrays."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gpulab import autograd
from gpulab.capturing import trees
from gpulab.capturing.arguments import is_host_data
from gpulab.errors import type_name
from gpulab.graph import enable_grad
from gpulab.inspect.model.restore_state import without_side_effects
from gpulab.nn.module import Module
from gpulab.ops.creation import as_tensor
from gpulab.ops.matmul.precision import get_float32_convolution_precision, set_float32_convolution_precision
from gpulab.tensors.tensor import Tensor
from gpulab.tensors.transfer import as_array
from gpulab.training import named_inputs
from gpulab.training.foreign import is_from_pytorch

INPUT = "the input"
_NUDGE = 1e-3  # relative


@dataclass
class LayerCall:
    name: str
    layer: Any
    outputs: list[np.ndarray]
    gradients: dict[int, np.ndarray] = field(default_factory=dict)  # of the outputs that require one


class RecordedPass(NamedTuple):
    calls: list[LayerCall]  # the inputs come first, as a call without a layer
    learned: dict[int, np.ndarray]  # the gradient of each parameter that requires one, by its id


def record_pass(
    model: Any, inputs: tuple[Any, ...], with_gradients: bool, of_inputs: bool, nudged: Mapping[str, int] | None = None
) -> RecordedPass:
    """`nudged` has a seed for each layer whose outputs are to be moved a little."""
    calls: list[LayerCall] = []
    counts = Counter[str]()

    def keep(name: str, layer: Any, args: Any, result: Any) -> Any:
        if nudged and name in nudged:
            result = _map_tensors(functools.partial(nudge, nudged[name]), result)
        if "" in counts:  # the model has finished, and a checkpointed block runs again for backward
            return result
        counts[name] += 1
        name += f"#{counts[name]}" * (counts[name] > 1)
        outputs = _tensors(result)
        calls.append(call := LayerCall(name, layer, list(map(host_array, outputs))))
        for number, x in enumerate(outputs):
            if x.requires_grad and not x.is_leaf and with_gradients:
                call.gradients[number] = _zeros(x)
                x.register_hook(functools.partial(lambda key, g: call.gradients.update({key: host_array(g)}), number))
        return result

    def noise(seed: int, x: Any) -> Any:
        return convert(np.random.default_rng(seed).standard_normal(tuple(x.shape), np.float32))

    def nudge(seed: int, x: Any) -> Any:
        return (x * (1 + _NUDGE * noise(seed, x))).to(x.dtype) if x.dtype.is_floating_point else x

    is_ours = isinstance(model, Module)
    with _ours_aside(model) if is_ours else _theirs_aside(model) as (convert, grad), ExitStack() as hooks:
        for name, layer in model.named_modules():
            hooks.enter_context(layer.register_forward_hook(functools.partial(keep, name)))
        inputs = _map_tensors(lambda x: convert(host_array(x)), inputs)
        sources = [x.requires_grad_() for x in _tensors(inputs) if of_inputs and x.dtype.is_floating_point]
        inputs = keep(INPUT, None, (), _map_tensors(lambda x: x.clone(), inputs))  # a leaf cannot change in place
        run = functools.wraps(model.forward, updated=())(functools.partial(model))  # with the names of its parameters
        outputs = _tensors(named_inputs.call(run, inputs))
        learned = [x for x in model.parameters() if x.requires_grad and with_gradients]
        terms = [(x.float() * noise(number, x)).sum() for number, x in enumerate(outputs) if x.requires_grad]
        wanted = learned + sources
        found = grad(sum(terms), wanted, allow_unused=True) if terms and wanted else [None] * len(wanted)
        pairs = zip(learned, found, strict=False)
        return RecordedPass(calls, {id(x): _zeros(x) if g is None else host_array(g) for x, g in pairs})


def host_array(x: Any) -> np.ndarray:
    return np.array(as_array(x)[0])


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) or hasattr(type(value), "__torch_function__")


def _tensors(value: Any) -> list[Any]:
    leaves: list[Any] = []
    trees.flatten(value, leaves)
    return list(filter(_is_tensor, leaves))


def _zeros(x: Any) -> np.ndarray:
    """The gradient of a tensor that backward does not reach. It takes no memory."""
    return np.broadcast_to(np.float32(0), tuple(x.shape))


def _map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    leaves: list[Any] = []
    structure = trees.flatten(value, leaves)
    return trees.rebuild(structure, (function(x) if _is_tensor(x) or is_host_data(x) else x for x in leaves))


@contextmanager
def _ours_aside(model: Module) -> Iterator[tuple[Any, Any]]:
    """Convolutions run in true float32, so that a layer departs for a reason of its own."""
    before = get_float32_convolution_precision()
    set_float32_convolution_precision("highest")
    try:
        with without_side_effects(model), enable_grad():
            yield as_tensor, autograd.grad
    finally:
        set_float32_convolution_precision(before)


@contextmanager
def _theirs_aside(model: Any) -> Iterator[tuple[Any, Any]]:
    """What makes its inputs and its gradients. Its buffers and PyTorch's random state are put back afterwards."""
    if not is_from_pytorch(model):
        raise TypeError(f"compare: expected a PyTorch or gpulab module to compare with, got {type_name(model)}")
    import torch

    like = next((x for x in model.parameters() if x.is_floating_point()), torch.zeros(()))

    def convert(array: np.ndarray) -> Any:
        x = torch.as_tensor(array, device=like.device)
        return x.to(like.dtype) if x.is_floating_point() else x

    buffers = [(layer, dict(layer._buffers)) for layer in model.modules()]
    try:
        for layer, own in buffers:
            layer._buffers.update({name: x.clone() for name, x in own.items() if x is not None})
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            yield convert, torch.autograd.grad
    finally:
        for layer, own in buffers:
            layer._buffers.update(own)
