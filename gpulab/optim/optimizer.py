"""What all optimisers share, users' own included: parameter groups, state, and the state dict."""

from __future__ import annotations

import copy as python_copy
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from gpulab.autograd.scaling import loss_scale
from gpulab.capturing import guard
from gpulab.dtypes import DType
from gpulab.errors import type_name
from gpulab.graph import UnrecordedPhase, enable_grad
from gpulab.nn.module import clear_gradients
from gpulab.ops.creation import as_tensor, is_pytorch_tensor
from gpulab.runtime import device as runtime
from gpulab.runtime import origin
from gpulab.tensors.mapping import copy
from gpulab.tensors.tensor import Tensor

Group = dict[str, Any]
State = dict[Tensor, dict[str, Any]]

required: Any = type("Required", (), {"__repr__": lambda self: "required"})()  # a default that each group must replace


class Optimizer:
    """The base of the optimisers. As in PyTorch, a subclass writes `step` with `self.param_groups` and `self.state`."""

    state: State
    _taken: set[int] | None = None  # the parameters so far, while the constructor adds groups

    def __init__(self, params: Iterable[Any], defaults: Group) -> None:
        entries = self._listed(params, "an iterable of tensors, such as model.parameters()")
        if not entries:
            raise ValueError(f"{type(self).__name__}: got no parameters")
        self.defaults, self.state, self._taken = defaults, defaultdict(dict), set()
        self.param_groups: list[Group] = []
        for group in entries if isinstance(entries[0], dict) else [{"params": entries}]:
            self.add_param_group(group)
        self._taken = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "step" in vars(cls):
            cls.step = _as_optimizer_step(cls.step)  # type: ignore[method-assign]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __repr__(self) -> str:
        groups = [{name: x for name, x in group.items() if name != "params"} for group in self.param_groups]
        return f"{type(self).__name__}({', '.join(map(str, groups))})"

    def add_param_group(self, param_group: Group) -> None:
        """Adds parameters with options of their own. The dict itself joins `param_groups`."""
        given = param_group["params"]
        params = [given] if isinstance(given, Tensor) else self._listed(given, "tensors in a list")
        added: Group = {"params": params}
        if params and all(isinstance(entry, tuple) for entry in params):  # from named_parameters()
            added = {"param_names": [name for name, _ in params], "params": [x for _, x in params]}
        taken = set(map(id, self._parameters())) if self._taken is None else self._taken
        self._check_parameters(added["params"], taken)
        if lacking := [name for name, value in (self.defaults | param_group).items() if value is required]:
            raise ValueError(f"{type(self).__name__}: a parameter group needs a value for {lacking[0]}")
        self._prepare(self.defaults | param_group | added)
        param_group.update(self.defaults | param_group | added)
        self.param_groups.append(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        guard(self, self._structure)
        clear_gradients(self._parameters(), set_to_none)

    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor | None:
        """Updates every parameter that has a gradient, unless the device has a fault or float16 has overflowed."""
        loss = None if closure is None else enable_grad()(closure)()
        guard(self, self._structure)
        device = runtime.current()
        with device.lock, UnrecordedPhase("optimizer"):
            self._update_all()
            if device.stream.trace is None:
                device.stream.flush()  # the GPU starts on this step while Python goes on to the next
        return loss

    def state_dict(self) -> dict[str, Any]:
        """The state and the groups in PyTorch's layout, with parameters numbered in order. Its tensors are live."""
        number, state = {x: i for i, x in enumerate(self._parameters())}, self.state
        return {
            "state": {i: dict(state[x]) for x, i in number.items() if x in state},
            "param_groups": [group | {"params": [number[x] for x in group["params"]]} for group in self.param_groups],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Copies what `state_dict` gave, here or in PyTorch. If anything does not fit, nothing changes."""
        saved_groups = state_dict["param_groups"]
        if [len(group["params"]) for group in saved_groups] != [len(group["params"]) for group in self.param_groups]:
            raise ValueError(f"{type(self).__name__}.load_state_dict: the saved parameter groups have other sizes")
        saved = {int(key): value for key, value in state_dict["state"].items()}
        groups: list[Group] = []
        state: State = defaultdict(dict)
        for own, other in zip(self.param_groups, saved_groups, strict=True):
            groups.append(own | self._loaded_options(own, other) | {"params": own["params"]})
            state.update({x: saved[key] for x, key in zip(own["params"], other["params"], strict=True) if key in saved})
        self._load_state(groups, state)
        for own, group in zip(self.param_groups, groups, strict=True):
            own.update(group)

    def _update_all(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} has no step method")

    def _prepare(self, group: Group) -> None:
        """Sees each group before it is added."""

    def _structure(self) -> list[Any]:
        """What a captured step depends on."""
        return [[*map(id, group["params"])] for group in self.param_groups]

    def _loaded_options(self, own: Group, saved: Group) -> Group:
        return _copied(saved, None)

    def _load_state(self, groups: list[Group], state: State) -> None:
        for x, entry in state.items():
            state[x] = {name: _copied(value, None if name == "step" else x.dtype) for name, value in entry.items()}
        self.state = state

    def _skips_overflow(self) -> bool:
        """Moves float16's loss scale on, for a step that is written in Python. True if it must not be taken."""
        gradients = [x.grad for x in self._parameters() if x.grad is not None]
        return any(gradient.loss_scaled for gradient in gradients) and bool(loss_scale().check(gradients).item())

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _listed(self, params: Iterable[Any], wanted: str) -> list[Any]:
        if isinstance(params, (Tensor, set, frozenset)):  # a set's order changes from run to run
            raise TypeError(f"{type(self).__name__}: takes {wanted}, not a {type(params).__name__}")
        return list(params)

    def _check_parameters(self, parameters: list[Tensor], taken: set[int]) -> None:
        name = type(self).__name__
        for x in parameters:
            if is_pytorch_tensor(x):
                raise TypeError(f"{name}: got PyTorch's {type_name(x)}; import the model first, with gl.from_torch")
            if not isinstance(x, Tensor) or not x.is_leaf or not x.dtype.is_floating_point:
                found = f"{x!r} from {x.node}" if isinstance(x, Tensor) else type_name(x)
                raise TypeError(f"{name}: needs floating-point leaf tensors, got {found.removesuffix(' from None')}")
            if any(size > 1 and not stride for size, stride in zip(x.shape, x.strides, strict=True)):
                raise ValueError(f"{name}: a parameter of shape {x.shape} repeats its elements; clone() it")
            if id(x) in taken:
                raise ValueError(f"{name}: a parameter of shape {x.shape} appears twice")
            taken.add(id(x))


def _as_optimizer_step(step: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a subclass's own `step` the optimiser's phase in profiles, and float16's protection from overflow."""

    @functools.wraps(step)
    def run(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if any(map(callable, (*args, *kwargs.values()))):  # a closure, which has a forward and a backward phase
            return step(self, *args, **kwargs)
        place = origin.scope.place
        with origin.phase("optimizer"):
            origin.scope.place = place  # so that each dispatch names its own line inside the step
            return None if self._skips_overflow() else step(self, *args, **kwargs)

    return run


def _copied(value: Any, dtype: DType | None) -> Any:
    """A deep copy whose arrays are tensors, the floating-point ones of `dtype`."""
    if hasattr(value, "detach") or isinstance(value, np.ndarray):
        x = as_tensor(value)
        return copy(x, dtype if x.dtype.is_floating_point else None)
    if type(value) is dict:
        return {key: _copied(item, dtype) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_copied(item, dtype) for item in value)
    return python_copy.deepcopy(value)
