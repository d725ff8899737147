"""A probe step: a training step that shows every activation, gradient and update, with the network left as it was."""

from __future__ import annotations

import copy as python_copy
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpulab import autograd, graph
from gpulab.capturing.arguments import tensors_of
from gpulab.errors import type_name
from gpulab.inspect.health.units import Census, Site, Tap
from gpulab.inspect.model.calls import map_tensors, named_calls
from gpulab.inspect.model.op_graph import OpGraph, Stage, inputs_of
from gpulab.inspect.model.recipe import Recipe
from gpulab.inspect.model.restore_state import without_side_effects
from gpulab.nn.module import Module, Parameter
from gpulab.nn.utils import clip_grad_norm_
from gpulab.ops.elementwise.operators import where
from gpulab.ops.random import manual_seed, randn_like
from gpulab.optim.optimizer import Optimizer
from gpulab.runtime import device as runtime
from gpulab.runtime.origin import scope
from gpulab.tensors.mapping import copy
from gpulab.tensors.tensor import Tensor
from gpulab.training.errors import ArgumentError
from gpulab.training.objective import default_loss_for, forward

_VIEWS = ("view", "reshape", "permute", "cast", "clone")


@dataclass
class Activation:
    """What a module returned, and the loss's gradient with respect to that."""

    module: Module
    value: Tensor
    order: int  # of the last op with history up to then
    gradient: Tensor | None = None


@dataclass
class ProbeStep:
    """Activations are by layer, in the order of their making; weights, gradients and updates by parameter.

    A layer's second call is `name#2`, and its second output `name[1]`. `loss` is None if there was nothing to
    compute it from; the gradients then start from a fixed random direction at the output.

    A `thorough` one fills in the rest. `baseline` is the loss if every example got the batch's mean output,
    `stages` has the gradients at the results of each op with weights, and `sites` are the activation functions.
    `step_needs` names what was missing for the optimiser's step, if there are no `updates` for that reason.
    """

    loss: Tensor | None = None
    activations: dict[str, Activation] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)
    gradients: dict[str, Tensor | None] = field(default_factory=dict)
    updates: dict[str, Tensor] = field(default_factory=dict)
    baseline: Tensor | None = None
    stages: dict[Stage, list[Tensor]] = field(default_factory=dict)
    sites: list[Site] = field(default_factory=list)
    has_softmax_twice: bool = False
    batch: list[Tensor] = field(default_factory=list)
    examples: int = 0
    step_needs: tuple[str, ...] = ()


@dataclass(frozen=True)
class Snapshot:
    """Copies of a model's tensors and its optimiser's state, for a probe step at some later time."""

    tensors: dict[str, Tensor]
    optimizer_state: dict[str, Any] | None

    @classmethod
    def of(cls, model: Module, optimizer: Any) -> Snapshot:
        state = None
        if _can_be_twinned(optimizer):
            state = optimizer.state_dict()
            state["state"] = {i: {name: copy(x) for name, x in own.items()} for i, own in state["state"].items()}
        return cls({name: copy(x) for name, x in [*model.named_parameters(), *model.named_buffers()]}, state)


def run_probe_step(
    model: Module, recipe: Recipe, thorough: bool = False, snapshot: Snapshot | None = None
) -> ProbeStep:
    """Runs the model forward and backward, unfused, as it is now or as it was at `snapshot`.

    If it is `thorough`, it also reads the ops that ran, and a twin of the optimiser takes its step on copies.
    """
    if not recipe.inputs:
        raise ValueError(f"there is no batch to run this {type(model).__name__} on; give it an input")
    if recipe.target is not None and recipe.loss is None:
        recipe = dataclasses.replace(recipe, loss=default_loss_for(model))
    probe, own = ProbeStep(), dict(model.named_parameters())
    with without_side_effects(model), runtime.fusion(False), graph.enable_grad():
        manual_seed(0)  # the same dropout at every look
        if snapshot is not None:
            _put_in(model, snapshot)
        probe.weights = dict(model.named_parameters())
        tap, results = Tap(), _tap_layers(model, probe.activations)
        with graph.autocast(recipe.autocast is not None, recipe.autocast):
            with named_calls(model), tap.listening():
                output = model(*recipe.inputs, **recipe.keywords) if recipe.keywords else forward(model, recipe.inputs)
            probe.loss, objective = _objective(output, recipe)
            if thorough and recipe.target is not None:
                probe.baseline = _baseline(output, recipe)
                probe.examples = math.prod(recipe.target.shape[: 1 if recipe.target.dtype.is_floating_point else None])
        if thorough:
            _read_ops(probe, OpGraph(results, probe.weights), tap, recipe)
            probe.batch = tensors_of([recipe.inputs, recipe.keywords, recipe.target])
            probe.has_softmax_twice = _has_softmax_twice(objective)
        del tap, results, output  # backward frees the activations as it goes
        learned = {name: weight for name, weight in probe.weights.items() if weight.requires_grad}
        probe.gradients = dict.fromkeys(learned)
        if learned and objective.requires_grad:
            gradients = autograd.grad(objective, list(learned.values()), allow_unused=True)
            probe.gradients = dict(zip(learned, gradients, strict=True))
        probe.step_needs = tuple(_missing_for_step(probe, recipe))
        if thorough and not probe.step_needs:
            state = recipe.optimizer.state_dict() if snapshot is None else snapshot.optimizer_state
            probe.updates = _updates(probe, {id(weight): name for name, weight in own.items()}, recipe, state)
    return probe


def _put_in(model: Module, snapshot: Snapshot) -> None:
    stand_ins = {id(x): Parameter(snapshot.tensors[name], x.requires_grad) for name, x in model.named_parameters()}
    stand_ins |= {id(x): copy(snapshot.tensors.get(name, x)) for name, x in model.named_buffers()}  # type: ignore[misc]
    for module in model.modules():
        vars(module).update({name: stand_ins[id(x)] for name, x in vars(module).items() if id(x) in stand_ins})


def _tap_layers(model: Module, found: dict[str, Activation]) -> list[Tensor]:
    """Fills `found` as the layers are called. The returned list gathers their outputs, with the autograd graph."""
    results: list[Tensor] = []
    order = 0

    def tap(module: Module, inputs: Any, output: Any) -> None:
        nonlocal order
        if scope.phase == "backward":  # a checkpointed block runs again
            return
        order = max([order, *(x.node.order for x in tensors_of(output) if x.node is not None)])
        for i, x in enumerate(tensors_of(output)):
            # A copy, because the next layer may change it in place.
            found[layer_name(scope.layer) + f"[{i}]" * (i > 0)] = activation = Activation(module, copy(x), order)
            if x.requires_grad and x.node is not None:
                x.register_hook(functools.partial(setattr, activation, "gradient"))
                results.append(x)

    for module in model.modules():
        module.register_forward_hook(tap)
    return results


def layer_name(path: str) -> str:
    """The model itself has no path."""
    return "output" + path if path[:1] in ("", "#") else path


def _read_ops(probe: ProbeStep, ops: OpGraph, tap: Tap, recipe: Recipe) -> None:
    probe.sites = Census(ops, tap, probe.loss is not None or bool(recipe.output_gradients)).sites
    for stage in ops.stages:
        gradients = probe.stages[stage] = []
        for node in stage.nodes:
            node.hooks = (node.hooks or {}) | {(stage, i): (i, gradients.append) for i in range(node.outputs)}


def _has_softmax_twice(loss: Tensor) -> bool:
    for node in OpGraph([loss], {}).nodes:
        source = next(inputs_of(node), None) if node.name == "cross_entropy" else None
        while source is not None and source.name in _VIEWS:
            source = next(inputs_of(source), None)
        if source is not None and source.name == "softmax":
            return True
    return False


def _objective(output: Any, recipe: Recipe) -> tuple[Tensor | None, Tensor]:
    """The loss, if there is one, and what to take the gradients of."""
    tensors = tensors_of(output)
    if recipe.target is not None:
        loss = _loss_on_target(output, recipe)
    elif recipe.loss is not None:
        loss = recipe.loss(output)
    elif not tensors:
        raise TypeError(f"the model returned a {type_name(output)}, not a tensor; give a loss function")
    elif not tensors[0].shape:
        loss = tensors[0]
    elif recipe.output_gradients:
        terms = [(tensors[i].float() * gradient).sum() for i, gradient in recipe.output_gradients.items()]
        return None, sum(terms[1:], terms[0])
    else:
        main = tensors[0].float()
        return None, (main * randn_like(main)).mean()
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {loss.shape}" if isinstance(loss, Tensor) else f"a {type_name(loss)}"
        raise ValueError(f"the loss must be a tensor of one number, but it gave {found}")
    return loss.detach(), loss


def _loss_on_target(output: Any, recipe: Recipe) -> Tensor:
    assert recipe.target is not None and recipe.loss is not None
    try:
        return recipe.loss(output, recipe.target)
    except ValueError as error:
        # Unequal counts are fine if the loss takes them, as with a label for each token or each graph.
        counts = [x.shape[0] for x in (*tensors_of(recipe.inputs)[:1], recipe.target) if x.shape]
        lengths = {size for x in tensors_of(output)[:1] for size in x.shape[:-1] or x.shape}
        if len(set(counts)) == 2 and counts[0] in lengths and counts[1] not in lengths:
            raise ValueError(
                f"the input has {counts[0]:,} examples, but the target has {counts[1]:,}; slice both alike"
            ) from None
        if isinstance(error, ArgumentError):  # the default loss speaks for `fit`, which nobody called
            raise ValueError(error.reason) from None
        raise


def _baseline(output: Any, recipe: Recipe) -> Tensor | None:
    def averaged(x: Tensor) -> Tensor:
        if not (x.ndim and x.dtype.is_floating_point):
            return x
        mean = x.mean((0, 1) if x.ndim == 3 else 0, keepdim=True)  # time may come first
        # Laid out like x, and with its origin: by those the default loss finds the classes. x may hold a mask's -inf.
        same = where(x == x, mean, x)
        same.storage.buffer.origin = x.storage.buffer.origin
        return same

    if not any(x.ndim for x in tensors_of(output)):
        return None
    return _loss_on_target(map_tensors(averaged, output), recipe).detach()


def _missing_for_step(probe: ProbeStep, recipe: Recipe) -> Iterator[str]:
    if probe.loss is None and not recipe.output_gradients:
        yield "targets"
    if recipe.optimizer is None:
        yield "an optimiser"
    elif not _can_be_twinned(recipe.optimizer):
        yield f"an optimiser that can step on copies, which {type_name(recipe.optimizer)} cannot"


def _can_be_twinned(optimizer: Any) -> bool:
    """One with a `step` of its own may keep state that a twin would share and change."""
    return getattr(getattr(optimizer, "step", None), "__func__", None) is Optimizer.step


def _updates(probe: ProbeStep, names: dict[int, str], recipe: Recipe, state: Any) -> dict[str, Tensor]:
    twins: dict[str, Tensor] = {}

    def twin_of(parameter: Tensor) -> Tensor:
        name = names.get(id(parameter), "")
        twin = copy(probe.weights.get(name, parameter))
        if (gradient := probe.gradients.get(name)) is not None:
            twin.grad, twins[name] = copy(gradient), twin
        return twin

    groups: Sequence[dict[str, Any]] = recipe.optimizer.param_groups
    optimizer = python_copy.copy(recipe.optimizer)
    twinned = [group | {"params": [twin_of(parameter) for parameter in group["params"]]} for group in groups]
    Optimizer.__init__(optimizer, twinned, optimizer.defaults)
    optimizer.load_state_dict(state)
    if recipe.max_grad_norm is not None and twins:
        clip_grad_norm_(list(twins.values()), recipe.max_grad_norm)
    optimizer.step()
    return {name: twin - probe.weights[name].detach() for name, twin in twins.items()}
