"""What the optimisers share: parameter groups, packed state, and the one dispatch that updates them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from gpulab import dtypes
from gpulab.autograd.scaling import loss_scale
from gpulab.capturing import guard
from gpulab.graph import UnrecordedPhase
from gpulab.nn.module import clear_gradients
from gpulab.ops.creation import as_tensor, zeros
from gpulab.runtime import device as runtime
from gpulab.tensors import fault, packing, transfer
from gpulab.tensors.launch import launch
from gpulab.tensors.packing import CHUNK
from gpulab.tensors.repeating import repeatable
from gpulab.tensors.tensor import Tensor, contiguous_strides, narrowed, strided

Group = dict[str, Any]


class _Bank:
    """Parameters of one group and type that lie end to end, and their state laid out likewise."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters, self.starts = parameters, packing.starts(parameters)
        self.state: dict[str, Tensor] = {}
        packing.pack(parameters)

    def ensure(self, names: Iterable[str]) -> None:
        for name in ("step", *names):
            if name not in self.state:
                with runtime.current().stream.tracing(None):
                    count = self.starts[-1]
                    self.state[name] = zeros(count // CHUNK, dtype=dtypes.int32) if name == "step" else zeros(count)

    def state_of(self, position: int) -> dict[str, Tensor]:
        shape, start = self.parameters[position].shape, self.starts[position]
        return {
            name: strided(x, (), (), start // CHUNK)
            if name == "step"
            else strided(x, shape, contiguous_strides(shape), start)
            for name, x in self.state.items()
        }

    def runs(self) -> Iterable[tuple[int, list[Tensor], Tensor]]:
        """The neighbours that have gradients: where they start in the bank, which they are, and their weights."""
        gaps = [position for position, parameter in enumerate(self.parameters) if parameter.grad is None]
        first = 0
        for end in (*gaps, len(self.parameters)):
            if parameters := self.parameters[first:end]:
                yield self.starts[first], parameters, _packed_weights(parameters)
            first = end + 1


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
    steps: Tensor,
    /,
    **state: Tensor,
) -> None:
    """Updates a run of weights, whose state begins at `start`, in pieces that a binding holds."""
    info = runtime.current().info
    longest, threads = (info.binding_bytes // 4 // CHUNK - 2) * CHUNK, min(256, info.threads)
    for first in range(0, weights.shape[0], longest):
        count = min(longest, weights.shape[0] - first)
        launch(
            shader, name, (-(-count // (4 * threads)),), 12 * count,
            count=count, chunks=count // CHUNK, settings=settings, faults=fault.word(), overflowed=overflowed,
            weights=narrowed(weights, 0, first, count), gradients=narrowed(gradients, 0, first, count),
            steps=narrowed(steps, 0, (start + first) // CHUNK, count // CHUNK),
            **{key: narrowed(x, 0, start + first, count) for key, x in state.items()},
            THREADS=threads, CHUNK=CHUNK, **dict(defines),
        )  # fmt: skip


def _packed_weights(parameters: list[Tensor]) -> Tensor:
    if (weights := packing.packed_view(parameters)) is not None:
        return weights
    # Another optimiser has moved them, or their data was replaced.
    runtime.current().stream.refuse_in_capture("gathering parameters that have moved, which one plain step does,")
    _check_parameters(parameters)
    return packing.pack(parameters)


def _check_parameters(parameters: list[Tensor]) -> None:
    for parameter in parameters:
        if not isinstance(parameter, Tensor) or not parameter.is_leaf or not parameter.dtype.is_floating_point:
            raise TypeError(f"an optimiser needs floating-point leaf tensors, got {type(parameter).__name__}")
        if not packing.owns_storage(parameter):
            raise ValueError(f"a parameter of shape {parameter.shape} is a view of a larger tensor; clone() it")
    if len({parameter.storage for parameter in parameters}) < len(parameters):
        raise ValueError("a parameter appears twice, or two share their memory; to tie weights, use one Parameter")


class Optimizer:
    """The base of the optimisers. One dispatch updates as many parameters as a binding holds.

    A subclass names its `shader`, and says what goes into it by `settings`, `defines` and `state_names`.
    """

    shader: str

    def __init__(self, params: Iterable[Any], defaults: Group) -> None:
        if isinstance(params, Tensor):
            raise TypeError("an optimiser takes an iterable of tensors, such as model.parameters()")
        self.defaults = defaults
        self.param_groups: list[Group] = []
        self._banks: list[list[_Bank]] = []
        entries = list(params)
        if not entries:
            raise ValueError(f"{type(self).__name__}: got no parameters")
        for group in entries if isinstance(entries[0], dict) else [{"params": entries}]:
            self.add_param_group(group)

    def settings(self, group: Group) -> list[float]:
        """Up to eight numbers for the shader. They are read again at every step, captured or not."""
        raise NotImplementedError

    def defines(self, group: Group) -> dict[str, Any]:
        return {}

    def state_names(self, group: Group) -> tuple[str, ...]:
        return ()

    def add_param_group(self, group: Group) -> None:
        """Adds parameters with settings of their own."""
        params = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        group = self.defaults | group | {"params": params}
        _check_parameters([*self._parameters(), *params])
        self._checked_settings(group)
        self.param_groups.append(group)
        self._banks.append([_Bank(batch) for batch in packing.batches(params)])
        runtime.current().stream.flush()

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _checked_settings(self, group: Group) -> list[float]:
        values = self.settings(group)
        if not (min(values) >= 0 and sum(values) >= 0):  # the sum finds NaN
            shown = {name: value for name, value in group.items() if name != "params"}
            raise ValueError(f"{type(self).__name__}: a setting is out of range in {shown}")
        return values + [0.0] * (8 - len(values))

    def _feed_settings(self, index: int) -> Tensor:
        def write(array: np.ndarray) -> None:
            array[...] = self._checked_settings(self.param_groups[index])

        return transfer.feed_into(write, (8,), dtypes.float32)

    def _structure(self) -> list[Any]:
        return [(self.defines(group), self.state_names(group)) for group in self.param_groups]

    def zero_grad(self, set_to_none: bool = True) -> None:
        clear_gradients(self._parameters(), set_to_none)

    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor | None:
        """Updates every parameter that has a gradient, unless the device has a fault or float16 has overflowed."""
        loss = None if closure is None else closure()
        guard(self, self._structure)
        device = runtime.current()
        with device.lock, UnrecordedPhase("optimizer"):
            self._update_all()
            if device.stream.trace is None:
                device.stream.flush()  # the GPU starts on this step while Python goes on to the next
        return loss

    def _update_all(self) -> None:
        work = [
            (index, bank, start, parameters, weights, packing.pack_gradients(parameters))
            for index, banks in enumerate(self._banks)
            for bank in banks
            for start, parameters, weights in bank.runs()
        ]
        scaled = any(parameter.grad.loss_scaled for run in work for parameter in run[3])  # type: ignore[union-attr]
        overflowed = loss_scale().check([gradients for *_, gradients in work]) if scaled else False
        settings: dict[int, Tensor] = {}
        for index, bank, start, parameters, weights, gradients in work:
            group = self.param_groups[index]
            bank.ensure(names := self.state_names(group))
            if index not in settings:
                settings[index] = self._feed_settings(index)
            _update(
                self.shader, type(self).__name__.lower(), tuple(self.defines(group).items()), settings[index],
                overflowed, weights, gradients, start, bank.state["step"], **{key: bank.state[key] for key in names},
            )  # fmt: skip
            for parameter in parameters:
                parameter.storage.changes += 1

    @property
    def state(self) -> dict[Tensor, dict[str, Tensor]]:
        """For each parameter, its step count and its running averages, as live views."""
        banks = [bank for banks in self._banks for bank in banks if bank.state]
        return {parameter: bank.state_of(i) for bank in banks for i, parameter in enumerate(bank.parameters)}

    def state_dict(self) -> dict[str, Any]:
        """The state and the groups in PyTorch's layout, with parameters numbered in order."""
        number = {id(parameter): i for i, parameter in enumerate(self._parameters())}
        return {
            "state": {number[id(parameter)]: state for parameter, state in self.state.items()},
            "param_groups": [
                group | {"params": [number[id(p)] for p in group["params"]]} for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes what `state_dict` gave, here or in PyTorch. If anything does not fit, nothing changes."""
        saved_groups, name = state_dict["param_groups"], type(self).__name__
        if [len(group["params"]) for group in saved_groups] != [len(group["params"]) for group in self.param_groups]:
            raise ValueError(f"{name}.load_state_dict: the saved parameter groups have other sizes")
        saved = {int(key): value for key, value in state_dict["state"].items()}
        groups, loaded = [], {}
        for own, other in zip(self.param_groups, saved_groups, strict=True):
            groups.append(own | other | {"params": own["params"]})
            self._checked_settings(groups[-1])
            for parameter, key in zip(own["params"], other["params"], strict=True):
                # PyTorch's SGD counts no steps: having momentum means that it has made one.
                state = {"step": 1} | saved[key] if saved.get(key) else {}
                loaded[id(parameter)] = state = {k: as_tensor(v) for k, v in state.items() if v is not None}
                for wanted in self.state_names(groups[-1]) if state else ():
                    if wanted not in state or state[wanted].shape != parameter.shape:
                        raise ValueError(f"{name}.load_state_dict: parameter {key} needs {wanted} of {parameter.shape}")
        for own, group, banks in zip(self.param_groups, groups, self._banks, strict=True):
            own.update(group)
            for bank in banks:
                bank.ensure(self.state_names(group))
                for position, parameter in enumerate(bank.parameters):
                    targets = bank.state_of(position)
                    first, end = (start // CHUNK for start in bank.starts[position : position + 2])
                    targets["step"] = narrowed(bank.state["step"], 0, first, end - first)
                    for key, target in targets.items():
                        target.copy_(loaded[id(parameter)].get(key, 0))
