"""The built-in optimisers, with PyTorch's options. The maths is in `shaders_glsl/optim`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from gpulab.optim.fused import FusedOptimizer
from gpulab.optim.optimizer import Group


class SGD(FusedOptimizer):
    """Stochastic gradient descent, with optional momentum and weight decay."""

    shader = "optim/sgd"

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        **implementation: Any,
    ) -> None:
        if nesterov and (not momentum or dampening):
            raise ValueError("SGD: nesterov needs momentum and no dampening")
        options = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, options | {"nesterov": nesterov, "maximize": maximize}, **implementation)

    def settings(self, group: Group) -> list[float]:
        return [group["momentum"], group["dampening"]]

    def defines(self, group: Group) -> dict[str, Any]:
        return {"NESTEROV": bool(group["nesterov"])}

    def initial_state(self, group: Group) -> dict[str, float]:
        return {"momentum_buffer": 0} if group["momentum"] else {}


class _WithMoments(FusedOptimizer):
    """Adam and its relatives."""

    def settings(self, group: Group) -> list[float]:
        first, second = group["betas"]
        if not (0 <= first < 1 and 0 <= second < 1):
            raise ValueError(f"{type(self).__name__}: betas must be in [0, 1), got {group['betas']}")
        return [group["eps"], 1 - first, 1 - second]

    def defines(self, group: Group) -> dict[str, Any]:
        return {"DECOUPLED": bool(group.get("decoupled_weight_decay"))}

    def initial_state(self, group: Group) -> dict[str, float]:
        return {"exp_avg": 0, "exp_avg_sq": 0}


class Adam(_WithMoments):
    """Adam. Its weight decay is added to the gradient, unless it is `decoupled_weight_decay`."""

    shader = "optim/adam"

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        **implementation: Any,
    ) -> None:
        options = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        options |= {"maximize": maximize, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, options, **implementation)

    def initial_state(self, group: Group) -> dict[str, float]:
        return super().initial_state(group) | ({"max_exp_avg_sq": 0} if group["amsgrad"] else {})


class AdamW(Adam):
    """Adam with weight decay that shrinks the weights directly."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **options)

    def _loaded_options(self, own: Group, saved: Group) -> Group:
        if saved.get("weight_decay") and not saved.get("decoupled_weight_decay", True):
            raise ValueError("AdamW.load_state_dict: the state has decoupled_weight_decay=False; load it into Adam")
        return super()._loaded_options(own, saved) | {"decoupled_weight_decay": True}


class Adamax(_WithMoments):
    """Adam with a decaying maximum of the gradient's size in place of its root mean square."""

    shader = "optim/adamax"

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        **implementation: Any,
    ) -> None:
        options = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, options, **implementation)

    def initial_state(self, group: Group) -> dict[str, float]:
        return {"exp_avg": 0, "exp_inf": 0}


class NAdam(_WithMoments):
    """Adam with Nesterov's momentum, which rises slowly towards the first beta."""

    shader = "optim/nadam"

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
        **implementation: Any,
    ) -> None:
        options = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "maximize": maximize}
        options |= {"momentum_decay": momentum_decay, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, options, **implementation)

    def settings(self, group: Group) -> list[float]:
        return [*super().settings(group), group["momentum_decay"]]


class RAdam(_WithMoments):
    """Adam that scales its steps down while it has seen too few gradients to know their size."""

    shader = "optim/radam"

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
        **implementation: Any,
    ) -> None:
        options = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "maximize": maximize}
        options |= {"decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, options, **implementation)


class RMSprop(FusedOptimizer):
    """Divides the gradient by its running root mean square, or with `centered` by its running deviation."""

    shader = "optim/rmsprop"

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        *,
        maximize: bool = False,
        **implementation: Any,
    ) -> None:
        options = {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay, "momentum": momentum}
        super().__init__(params, options | {"centered": centered, "maximize": maximize}, **implementation)

    def settings(self, group: Group) -> list[float]:
        return [group["eps"], 1 - group["alpha"], group["momentum"]]

    def initial_state(self, group: Group) -> dict[str, float]:
        wanted = {"square_avg": True, "momentum_buffer": group["momentum"], "grad_avg": group["centered"]}
        return {name: 0 for name, is_wanted in wanted.items() if is_wanted}


class Adagrad(FusedOptimizer):
    """Divides the gradient by the root of the sum of all its squares so far."""

    shader = "optim/adagrad"

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
        **implementation: Any,
    ) -> None:
        options = {"lr": lr, "lr_decay": lr_decay, "eps": eps, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, options | {"initial_accumulator_value": initial_accumulator_value}, **implementation)

    def settings(self, group: Group) -> list[float]:
        return [group["eps"], group["lr_decay"]]

    def initial_state(self, group: Group) -> dict[str, float]:
        return {"sum": group["initial_accumulator_value"]}


class Adadelta(FusedOptimizer):
    """Scales the gradient by the running size of the updates over the running size of the gradients."""

    shader = "optim/adadelta"

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        **implementation: Any,
    ) -> None:
        options = {"lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, options, **implementation)

    def settings(self, group: Group) -> list[float]:
        if not group["rho"] <= 1:
            raise ValueError(f"Adadelta: rho must be in [0, 1], got {group['rho']}")
        return [group["eps"], 1 - group["rho"]]

    def initial_state(self, group: Group) -> dict[str, float]:
        return {"square_avg": 0, "acc_delta": 0}
