"""The optimiser and the learning-rate schedule that `fit`'s arguments stand for."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from gpulab.nn.module import Module
from gpulab.optim.algorithms import SGD, Adam, AdamW
from gpulab.optim.optimizer import Optimizer

OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    "adamw": AdamW,
    "adam": Adam,
    "sgd": functools.partial(SGD, momentum=0.9),
}
# The factor on the learning rate after the warm-up, by the share of the remaining steps that is done.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
}
_WARM_UP = 0.05


def make_optimizer(model: Module, optimizer: Any, lr: float | None) -> Optimizer:
    if lr is not None and not 0 <= lr < math.inf:
        raise ValueError(f"fit: lr must be a number of at least 0, got {lr}")
    if hasattr(optimizer, "param_groups"):
        own = {id(parameter) for parameter in model.parameters()}
        if not any(id(parameter) in own for group in optimizer.param_groups for parameter in group["params"]):
            raise ValueError("fit: the optimiser has none of this model's parameters; make it again for this model")
        for group in optimizer.param_groups if lr is not None else ():
            group["lr"] = lr
        return optimizer
    make = optimizer if callable(optimizer) else OPTIMIZERS.get(str(optimizer or "adamw").lower())
    if make is None:
        raise ValueError(f"fit: optimizer must be an optimiser or one of {list(OPTIMIZERS)}, got {optimizer!r}")
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise ValueError(f"fit: this {type(model).__name__} has no parameters to train")
    return make(parameters, **({} if lr is None else {"lr": lr}))


class FactorSchedule:
    """Scales the optimiser's learning rates by a function of the step, until it is closed."""

    def __init__(self, optimizer: Optimizer, factor: Callable[[int], float]) -> None:
        self.optimizer, self.factor = optimizer, factor
        self.steps, self.rates = 0, [group["lr"] for group in optimizer.param_groups]

    def step(self) -> None:
        self.steps += 1
        self.apply()

    def apply(self) -> None:
        factor = self.factor(self.steps)
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=False):
            group["lr"] = rate * factor

    def close(self) -> None:
        """Puts the rates back, or the next `fit` with this optimiser would start from nothing."""
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=False):
            group["lr"] = rate

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "rates": self.rates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps, self.rates = state["steps"], state["rates"]


def make_schedule(schedule: Any, optimizer: Optimizer, total_steps: int | None) -> Any:
    if schedule is None or (isinstance(schedule, str) and schedule == "constant"):
        return None
    if hasattr(schedule, "step"):
        if getattr(schedule, "optimizer", optimizer) is not optimizer:
            raise ValueError("fit: the schedule belongs to another optimiser; pass that one as optimizer=")
        return schedule
    if callable(schedule):
        return FactorSchedule(optimizer, schedule)
    if schedule not in SCHEDULES:
        raise ValueError(f"fit: schedule must be a scheduler, a function or one of {list(SCHEDULES)}, got {schedule!r}")
    if total_steps is None:
        raise ValueError(f"fit: the {schedule} schedule must know where training ends; pass steps=")
    shape, warm = SCHEDULES[schedule], int(total_steps * _WARM_UP)

    def factor(step: int) -> float:
        return (step + 1) / (warm + 1) if step < warm else shape(min((step - warm) / max(total_steps - warm, 1), 1))

    return FactorSchedule(optimizer, factor)
