"""The optimiser and the learning-rate schedule that `fit`'s arguments stand for."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from gpulab.nn.module import Module
from gpulab.optim.algorithms import SGD, Adam, AdamW
from gpulab.optim.lr_scheduler import ReduceLROnPlateau
from gpulab.optim.optimizer import Optimizer
from gpulab.training.errors import ArgumentTypeError, ArgumentValueError
from gpulab.training.foreign import refuse_pytorch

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


def make_optimizer(model: Module, optimizer: Any, lr: float | None, schedule: Any = None) -> Optimizer:
    refuse_pytorch("fit", "the optimiser", getattr(optimizer, "func", optimizer), "gpulab.optim")
    if lr is not None and not 0 <= lr < math.inf:
        raise ArgumentValueError("fit", f"lr must be a number of at least 0, got {lr}")
    if hasattr(optimizer, "param_groups"):
        own = {id(parameter) for parameter in model.parameters()}
        if not any(id(parameter) in own for group in optimizer.param_groups for parameter in group["params"]):
            raise ArgumentValueError(
                "fit", "the optimiser has none of this model's parameters; make it again for this model"
            )
        if lr is not None:
            _set_rate(optimizer, lr, schedule)
        return optimizer
    make = optimizer if callable(optimizer) else OPTIMIZERS.get(str(optimizer or "adamw").lower())
    if make is None:
        raise ArgumentValueError(
            "fit", f"optimizer must be an optimiser or one of {list(OPTIMIZERS)}, got {optimizer!r}"
        )
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise ArgumentValueError("fit", f"this {type(model).__name__} has no parameters to train")
    made = make(parameters, **({} if lr is None else {"lr": lr}))
    # A group of their own, which needs no state until one of them is unfrozen.
    frozen = [x for x in model.parameters() if not x.requires_grad and x.dtype.is_floating_point]
    if frozen and isinstance(made, Optimizer):
        made.add_param_group({"params": frozen})
    return made


def _set_rate(optimizer: Optimizer, lr: float, schedule: Any) -> None:
    """With a scheduler, `lr` takes the place of the rate that it started from."""
    scheduled = getattr(schedule, "optimizer", None) is optimizer
    for group in optimizer.param_groups:
        base = group.get("initial_lr") if scheduled else None
        if scheduled and "max_lr" in group:
            raise ArgumentValueError(
                "fit", "this scheduler takes its rates from its own max_lr; set that, and leave out lr"
            )
        if base != lr:
            group["lr"] = lr * (group["lr"] / base) if base else lr
        if "initial_lr" in group:
            group["initial_lr"] = lr
    waiting = [schedule] * scheduled
    for scheduler in waiting:
        waiting += getattr(scheduler, "_schedulers", ())
        if hasattr(scheduler, "base_lrs"):
            scheduler.base_lrs = [lr] * len(scheduler.base_lrs)


class FactorSchedule:
    """Scales the optimiser's learning rates by a function of the step, until it is closed.

    A rate that is set by hand meanwhile holds, and the schedule goes on in proportion.
    """

    def __init__(self, optimizer: Optimizer, factor: Callable[[int], float], steps: int) -> None:
        self.optimizer, self.factor = optimizer, factor
        self.steps, self.rates = steps, [group["lr"] for group in optimizer.param_groups]
        self._applied: float | None = None

    def step(self) -> None:
        self.steps += 1
        self.apply()

    def apply(self) -> None:
        self._scale(self.factor(self.steps))

    def close(self) -> None:
        """Puts the rates back, or the next `fit` with this optimiser would start from nothing."""
        self._scale(1.0)

    def _scale(self, factor: float) -> None:
        self._follow_changes()
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=False):
            group["lr"] = rate * factor
        self._applied = factor

    def _follow_changes(self) -> None:
        if (applied := self._applied) is not None:
            for number, (group, rate) in enumerate(zip(self.optimizer.param_groups, self.rates, strict=False)):
                if group["lr"] != rate * applied:
                    self.rates[number] = group["lr"] / (applied or 1.0)

    def state_dict(self) -> dict[str, Any]:
        self._follow_changes()
        return {"steps": self.steps, "rates": self.rates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps, self.rates, self._applied = state["steps"], list(state["rates"]), None


def follows_validation(schedule: Any) -> bool:
    """Whether it is stepped after each validation, with its result, and not after each step."""
    return isinstance(schedule, ReduceLROnPlateau)


def make_schedule(schedule: Any, optimizer: Optimizer, total_steps: int | None, done: int = 0) -> Any:
    """`done` of the `total_steps` lie behind it already."""
    if schedule is None or (isinstance(schedule, str) and schedule == "constant"):
        return None
    if hasattr(schedule, "step"):
        if isinstance(schedule, type):
            raise ArgumentTypeError("fit", f"the schedule is a class; pass {schedule.__name__}(optimizer, ...)")
        if getattr(schedule, "optimizer", optimizer) is not optimizer:
            raise ArgumentValueError("fit", "the schedule belongs to another optimiser; pass that one as optimizer=")
        return schedule
    if callable(schedule):
        return FactorSchedule(optimizer, schedule, done)
    if schedule not in SCHEDULES:
        raise ArgumentValueError(
            "fit", f"schedule must be a scheduler, a function or one of {list(SCHEDULES)}, got {schedule!r}"
        )
    if total_steps is None:
        raise ArgumentValueError("fit", f"the {schedule} schedule must know where training ends; pass steps=")
    shape, warm = SCHEDULES[schedule], int(total_steps * _WARM_UP)

    def factor(step: int) -> float:
        return (step + 1) / (warm + 1) if step < warm else shape(min((step - warm) / max(total_steps - warm, 1), 1))

    return FactorSchedule(optimizer, factor, done)
