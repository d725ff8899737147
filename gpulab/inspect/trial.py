"""One training step on trial: every activation, gradient and update, with the network left as it was."""

from __future__ import annotations

import collections
import copy as python_copy
import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpulab import autograd, graph
from gpulab.capturing import trees
from gpulab.dtypes import DType
from gpulab.inspect.rehearsal import without_side_effects
from gpulab.nn.module import Module, Parameter
from gpulab.nn.utils import clip_grad_norm_
from gpulab.ops.creation import as_tensor
from gpulab.ops.random import manual_seed, randn_like
from gpulab.optim.optimizer import Optimizer
from gpulab.runtime import device as runtime
from gpulab.tensors.mapping import copy
from gpulab.tensors.tensor import Tensor
from gpulab.training.objective import default_loss

NO_TARGETS = "There are no targets yet, so the gradients start from a random direction at the output."


@dataclass(frozen=True)
class Recipe:
    """What a training step is made of, beside the model."""

    inputs: tuple[Tensor, ...] = ()
    target: Tensor | None = None
    loss: Callable[..., Tensor] | None = None
    optimizer: Any = None
    autocast: DType | None = None
    max_grad_norm: float | None = None

    @classmethod
    def of(cls, model: Module, x: Any = None, y: Any = None, loss: Any = None, optimizer: Any = None) -> Recipe:
        """Takes what is not given from a `Net`'s last training, or failing that from its example input."""
        if not isinstance(model, Module):
            raise TypeError(f"expected an nn.Module, got a {type(model).__name__}")
        if not (optimizer is None or hasattr(optimizer, "step")):
            raise TypeError(f"expected an optimiser, such as optim.AdamW(model.parameters()), not {optimizer!r}")
        if x is None and y is not None:
            raise ValueError("a target needs the input that it belongs to")
        known = getattr(getattr(model, "gradient_history", None), "recipe", None) or cls()
        if x is None and (batch := getattr(model, "last_batch", None)):
            x, y = (tuple(batch[:-1]), batch[-1]) if len(batch) > 1 else (batch[0], None)
            loss = loss or getattr(model, "loss_function", None)
        elif x is None and hasattr(model, "example_input"):
            x = model.example_input(64)
        elif y is not None:
            loss = loss or getattr(model, "loss_function", None)
        inputs = () if x is None else tuple(as_tensor(each).detach() for each in (x if type(x) is tuple else (x,)))
        return dataclasses.replace(
            known, inputs=inputs, target=None if y is None else as_tensor(y).detach(), loss=loss,
            optimizer=optimizer or getattr(model, "optimizer", None), autocast=graph.mode.autocast or known.autocast,
        )  # fmt: skip


@dataclass
class Activation:
    """What a module returned, and the loss's gradient with respect to that."""

    module: Module
    value: Tensor
    gradient: Tensor | None = None


@dataclass
class Trial:
    """Activations are by layer, in the order of their making; weights, gradients and updates by parameter.

    A layer's second call is `name#2`, and its second output `name[1]`. `loss` is None if there was nothing to
    compute it from; the gradients then start from a fixed random direction at the output.
    """

    loss: Tensor | None = None
    activations: dict[str, Activation] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)
    gradients: dict[str, Tensor | None] = field(default_factory=dict)
    updates: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Snapshot:
    """Copies of a model's tensors and its optimiser's state, for a trial at some later time."""

    tensors: dict[str, Tensor]
    optimizer_state: dict[str, Any] | None

    @classmethod
    def of(cls, model: Module, optimizer: Any) -> Snapshot:
        state = None
        if _can_be_twinned(optimizer):
            state = optimizer.state_dict()
            state["state"] = {i: {name: copy(x) for name, x in own.items()} for i, own in state["state"].items()}
        return cls({name: copy(x) for name, x in [*model.named_parameters(), *model.named_buffers()]}, state)


def run_trial(model: Module, recipe: Recipe, update: bool = False, snapshot: Snapshot | None = None) -> Trial:
    """Runs the model forward and backward, unfused, as it is now or as it was at `snapshot`.

    With `update`, a twin of the optimiser also takes its step, on copies of the weights.
    """
    if not recipe.inputs:
        raise ValueError(f"there is no batch to run this {type(model).__name__} on; give it an input")
    trial, own = Trial(), dict(model.named_parameters())
    with without_side_effects(model), runtime.fusion(False), graph.enable_grad():
        manual_seed(0)  # the same dropout at every look
        if snapshot is not None:
            _put_in(model, snapshot)
        trial.weights = dict(model.named_parameters())
        _tap_layers(model, trial.activations)
        with graph.autocast(recipe.autocast is not None, recipe.autocast):
            trial.loss, objective = _objective(model(*recipe.inputs), recipe)
        learned = {name: weight for name, weight in trial.weights.items() if weight.requires_grad}
        trial.gradients = dict.fromkeys(learned)
        if learned and objective.requires_grad:
            gradients = autograd.grad(objective, list(learned.values()), allow_unused=True)
            trial.gradients = dict(zip(learned, gradients, strict=True))
        if update and trial.loss is not None and _can_be_twinned(recipe.optimizer):
            state = recipe.optimizer.state_dict() if snapshot is None else snapshot.optimizer_state
            trial.updates = _updates(trial, {id(weight): name for name, weight in own.items()}, recipe, state)
    return trial


def _put_in(model: Module, snapshot: Snapshot) -> None:
    stand_ins = {id(x): Parameter(snapshot.tensors[name], x.requires_grad) for name, x in model.named_parameters()}
    stand_ins |= {id(x): copy(snapshot.tensors.get(name, x)) for name, x in model.named_buffers()}  # type: ignore[misc]
    for module in model.modules():
        vars(module).update({name: stand_ins[id(x)] for name, x in vars(module).items() if id(x) in stand_ins})


def _tap_layers(model: Module, found: dict[str, Activation]) -> None:
    calls: collections.Counter[str] = collections.Counter()
    names = {module: name or "output" for name, module in model.named_modules()}

    def tap(module: Module, inputs: Any, output: Any) -> None:
        calls[name := names[module]] += 1
        name += f"#{calls[name]}" * (calls[name] > 1)
        for i, x in enumerate(_tensors_in(output)):
            # A copy, because the next layer may change it in place.
            found[name + f"[{i}]" * (i > 0)] = activation = Activation(module, copy(x))
            if x.requires_grad and x.node is not None:
                x.register_hook(lambda gradient, own=activation: setattr(own, "gradient", gradient))

    for module in names:
        module.register_forward_hook(tap)


def _tensors_in(output: Any) -> list[Tensor]:
    leaves: list[Any] = []
    trees.flatten(output, leaves)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _objective(output: Any, recipe: Recipe) -> tuple[Tensor | None, Tensor]:
    """The loss, if there is one, and what to take the gradients of."""
    tensors = _tensors_in(output)
    if recipe.target is not None:
        loss = (recipe.loss or default_loss)(output, recipe.target)
    elif recipe.loss is not None:
        loss = recipe.loss(output)
    elif not tensors:
        raise TypeError(f"the model returned a {type(output).__name__}, not a tensor; give a loss function")
    elif tensors[0].shape:
        main = tensors[0].float()
        return None, (main * randn_like(main)).mean()
    else:
        loss = tensors[0]
    return loss.detach(), loss


def _can_be_twinned(optimizer: Any) -> bool:
    """One with a `step` of its own may keep state that a twin would share and change."""
    return getattr(getattr(optimizer, "step", None), "__func__", None) is Optimizer.step


def _updates(trial: Trial, names: dict[int, str], recipe: Recipe, state: Any) -> dict[str, Tensor]:
    twins: dict[str, Tensor] = {}

    def twin_of(parameter: Tensor) -> Tensor:
        name = names.get(id(parameter), "")
        twin = copy(trial.weights.get(name, parameter))
        if (gradient := trial.gradients.get(name)) is not None:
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
    return {name: twin - trial.weights[name].detach() for name, twin in twins.items()}
