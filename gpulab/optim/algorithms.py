"""SGD, Adam and AdamW. The maths is in `shaders_glsl/optim`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from gpulab.optim.optimizer import Group, Optimizer


class SGD(Optimizer):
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
    ) -> None:
        if nesterov and (not momentum or dampening):
            raise ValueError("SGD: nesterov needs momentum and no dampening")
        settings = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, settings | {"nesterov": nesterov})

    def settings(self, group: Group) -> list[float]:
        return [group["lr"], group["weight_decay"], group["momentum"], group["dampening"]]

    def defines(self, group: Group) -> dict[str, Any]:
        return {"NESTEROV": bool(group["nesterov"])}

    def state_names(self, group: Group) -> tuple[str, ...]:
        return ("momentum_buffer",) if group["momentum"] else ()


class Adam(Optimizer):
    """Adam. Its weight decay is added to the gradient."""

    shader = "optim/adam"
    decoupled = False

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    def settings(self, group: Group) -> list[float]:
        first, second = group["betas"]
        if not (0 <= first < 1 and 0 <= second < 1):
            raise ValueError(f"{type(self).__name__}: betas must be in [0, 1), got {group['betas']}")
        return [group["lr"], group["eps"], group["weight_decay"], 1 - first, 1 - second]

    def defines(self, group: Group) -> dict[str, Any]:
        return {"DECOUPLED": self.decoupled}

    def state_names(self, group: Group) -> tuple[str, ...]:
        return "exp_avg", "exp_avg_sq"


class AdamW(Adam):
    """Adam with weight decay that shrinks the weights directly."""

    decoupled = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)
