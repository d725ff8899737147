"""The base of the built-in optimisers, which update many parameters in one dispatch."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from gpulab import dtypes
from gpulab.arithmetic import ceil_div
from gpulab.autograd.scaling import loss_scale
from gpulab.capturing import guard
from gpulab.optim.bank import Bank, pack_weights
from gpulab.optim.optimizer import Group, Optimizer, State
from gpulab.runtime import device as runtime
from gpulab.tensors import fault, packing, transfer
from gpulab.tensors.launch import launch
from gpulab.tensors.packing import CHUNK
from gpulab.tensors.repeating import repeatable
from gpulab.tensors.tensor import Tensor, narrowed

_SETTINGS = 8
_IMPLEMENTATIONS = {"foreach", "fused", "capturable", "differentiable"}  # PyTorch's choices of how to run
# Every option that changes the maths of one of PyTorch's optimisers.
_OPTIONS = {
    *("alpha", "amsgrad", "beta2_decay", "betas", "centered", "dampening", "decoupled_weight_decay", "eps", "etas"),
    *(
        "history_size",
        "initial_accumulator_value",
        "lambd",
        "lr_decay",
        "momentum",
        "momentum_decay",
        "nesterov",
        "rho",
    ),
}
_layout = operator.attrgetter("storage.serial", "shape", "strides")


class FusedOptimizer(Optimizer):
    """A subclass names its `shader`, and says what goes into it by `settings`, `defines` and `initial_state`."""

    shader: str
    _banks: list[list[Bank]] = []  # of each group
    _arranged_for: list[Any] | None = None
    _revision = 0  # rises when the banks change
    _state_is_out = False  # until someone has asked for `state`, no step needs to look for changes in it

    def __init__(self, params: Iterable[Any], defaults: Group, **implementation: Any) -> None:
        if unknown := sorted(implementation.keys() - _IMPLEMENTATIONS):
            raise TypeError(f"{type(self).__name__}: has no option {unknown[0]}")
        self._check_options(defaults | implementation)
        super().__init__(params, defaults)
        self._state_is_out = False

    def settings(self, group: Group) -> list[float]:
        """The shader's numbers after the rate and the weight decay. They are read at every step, captured or not."""
        raise NotImplementedError

    def defines(self, group: Group) -> dict[str, Any]:
        return {}

    def initial_state(self, group: Group) -> dict[str, float]:
        """The tensors that each parameter needs, and the value that each starts from."""
        raise NotImplementedError

    @property
    def state(self) -> State:
        """For each parameter that has taken a step, its count and its running averages, as live views."""
        self._state_is_out = True
        guard((self, "state"), self._state_identity)
        return self._state

    @state.setter
    def state(self, state: State) -> None:
        guard((self, "state"), object)
        self._state, self._state_is_out = state, True

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_banks": [], "_arranged_for": None}

    def _check_options(self, group: Group) -> None:
        if group.get("differentiable"):
            raise ValueError(f"{type(self).__name__}: differentiable=True is not supported")
        self._numbers(group)
        for name in (_OPTIONS | {"lr", "weight_decay"}).intersection(group):
            if np.any(np.array(group[name], float) < 0):
                raise ValueError(f"{type(self).__name__}: {name} must be at least 0, got {group[name]}")

    def _numbers(self, group: Group) -> list[float]:
        values = [group["lr"], group["weight_decay"], *self.settings(group)]
        if not math.isfinite(sum(values)):
            shown = {name: value for name, value in group.items() if name != "params"}
            raise ValueError(f"{type(self).__name__}: a setting is out of range in {shown}")
        return values + [0.0] * (_SETTINGS - len(values))

    def _prepare(self, group: Group) -> None:
        self._check_options(group)
        for parameters, movable in _batches(group["params"], set()):
            if movable:
                pack_weights(parameters)
        runtime.current().stream.flush()

    def _structure(self) -> list[Any]:
        return [
            (group["maximize"], self.defines(group), self.initial_state(group), *map(id, group["params"]))
            for group in self.param_groups
        ]

    def _state_identity(self) -> Any:
        """The banks hold the tensors, so an id is not used again while the revision stays."""
        if not self._state_is_out:
            return self._revision
        values = itertools.chain(self._state, *map(dict.values, self._state.values()))
        return self._revision, [bank.shown_steps.changes for banks in self._banks for bank in banks], [*map(id, values)]

    def _skips_overflow(self) -> bool:
        return False  # the shader does

    def _loaded_options(self, own: Group, saved: Group) -> Group:
        if foreign := sorted(_OPTIONS.intersection(saved) - own.keys()):
            raise ValueError(f"{type(self).__name__}.load_state_dict: has no option {', '.join(foreign)}")
        if saved.get("differentiable"):
            self._check_options(saved)
        options = super()._loaded_options(own, saved)
        self._numbers(own | options)
        return options

    def _load_state(self, groups: list[Group], state: State) -> None:
        for group in groups:
            for x in group["params"]:
                if entry := {name: value for name, value in state.pop(x, {}).items() if value is not None}:
                    if missing := sorted(self.initial_state(group).keys() - entry.keys() if "step" in entry else ()):
                        raise ValueError(f"{type(self).__name__}.load_state_dict: the state lacks {missing[0]}")
                    state[x] = entry
        self._arrange(groups, state, [])
        self._state = state

    def _arrange(self, groups: list[Group], state: State, old: list[Bank]) -> None:
        """Gives every parameter a bank that holds its entry of `state`. Those of `old` stay where they can."""
        taken: set[int] = set()
        for group in groups:
            self._check_parameters(group["params"], taken)
            for x, name in itertools.product(group["params"], self.initial_state(group)):
                if (value := state.get(x, {}).get(name)) is not None and np.shape(value) != x.shape:
                    shapes = f"has shape {tuple(np.shape(value))}, and its parameter {x.shape}"
                    raise ValueError(f"{type(self).__name__}: the state {name} {shapes}")
        by_first = {bank.parameters[0]: bank for bank in old}
        live = {id(view) for bank in old for views in bank.views.values() for view in views.values()}
        arranged: list[list[Bank]] = []
        storages: set[int] = set()
        for group in groups:
            arranged.append([])
            initial = self.initial_state(group)
            for parameters, movable in _batches(group["params"], storages):
                bank = by_first.get(parameters[0])
                if bank is None or not bank.serves(parameters, initial, movable, state):
                    bank = Bank(parameters, initial, movable)
                    bank.take_in(state, live)
                arranged[-1].append(bank)
        self._revision += arranged != self._banks
        self._banks, self._arranged_for = arranged, self._arrangement(groups)

    def _arrangement(self, groups: list[Group]) -> list[Any]:
        return [(self.initial_state(g), *map(id, g["params"]), *map(_layout, g["params"])) for g in groups]

    def _update_all(self) -> None:
        groups, state, old = self.param_groups, self._state, [bank for banks in self._banks for bank in banks]
        if self._arrangement(groups) != self._arranged_for or (
            self._state_is_out and not all(bank.is_shown_in(state) for bank in old)
        ):
            self._arrange(groups, state, old)
        work = [
            (index, bank, first, end, packing.pack_gradients(bank.parameters[first:end]))
            for index, banks in enumerate(self._banks)
            for bank in banks
            for first, end in bank.runs()
        ]
        scaled = any(x.grad.loss_scaled for _, bank, first, end, _ in work for x in bank.parameters[first:end])  # type: ignore[union-attr]
        settings = {index: self._feed_settings(index) for index in dict.fromkeys(run[0] for run in work)}
        overflowed: Tensor | bool = False
        if scaled:
            runs = [packing.unpadded(gradients, bank.parameters[first:end]) for _, bank, first, end, gradients in work]
            overflowed = loss_scale().check(runs)
            del runs  # or they would have to be stored
        for index, bank, first, end, gradients in work:
            group, parameters = groups[index], bank.parameters[first:end]
            defines = {"MAXIMIZE": bool(group["maximize"]), "DECOUPLED": False} | self.defines(group)
            packed = bank.packed_weights(parameters)
            weights = packing.gather(parameters) if packed is None else packed
            _update(
                self.shader,
                type(self).__name__.lower(),
                tuple(defines.items()),
                settings[index],
                overflowed,
                weights,
                gradients,
                bank.starts[first],
                bank.filled,
                bank.steps,
                **bank.state,
            )
            if packed is None:
                packing.scatter(weights, parameters)
            for parameter in parameters:
                parameter.storage.changes += 1
            bank.show(first, end, state)
        guard((self, "state"), self._state_identity)

    def _feed_settings(self, index: int) -> Tensor:
        def write(array: np.ndarray) -> None:
            array[...] = self._numbers(self.param_groups[index])

        return transfer.feed_into(write, (_SETTINGS,), dtypes.float32)


def _batches(parameters: list[Tensor], storages: set[int]) -> Iterator[tuple[list[Tensor], bool]]:
    """Those that can be moved, in batches; then one by one the views, and those that share one of `storages`."""
    movable, fixed = [], []
    for x in parameters:
        if packing.owns_storage(x) and x.storage.serial not in storages:
            storages.add(x.storage.serial)
            movable.append(x)
        elif x.numel():
            fixed.append(x)
    yield from ((batch, True) for batch in packing.batches(movable))
    yield from (([x], False) for x in fixed)


@repeatable
def _update(
    shader: str,
    name: str,
    defines: tuple[tuple[str, Any], ...],
    settings: Tensor,
    overflowed: Tensor | bool,
    weights: Tensor,
    gradients: Tensor,
    start: int,
    filled: Tensor | None,
    steps: Tensor,
    /,
    **state: Tensor,
) -> None:
    """Updates a run of weights, whose state begins at `start`, in pieces that a binding holds."""
    info = runtime.current().info
    longest, threads = (info.binding_bytes // 4 // CHUNK - 2) * CHUNK, min(256, info.threads)
    for first in range(0, weights.shape[0], longest):
        count = min(longest, weights.shape[0] - first)
        chunks = (start + first) // CHUNK, count // CHUNK
        groups = ceil_div(count, 4 * threads)
        launch(
            shader,
            name,
            (groups,),
            12 * count,
            count=count,
            chunks=count // CHUNK,
            groups=groups,
            half_count=0,  # see capturing/half_weights.py
            settings=settings,
            faults=fault.word(),
            overflowed=overflowed,
            weights=narrowed(weights, 0, first, count),
            gradients=narrowed(gradients, 0, first, count),
            filled=None if filled is None else narrowed(filled, 0, *chunks),
            steps=narrowed(steps, 0, *chunks),
            **{key: narrowed(x, 0, start + first, count) for key, x in state.items()},
            THREADS=threads,
            CHUNK=CHUNK,
            **dict(defines),
        )
