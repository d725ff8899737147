"""Learning-rate schedules. Call `step()` after the optimiser's, inside a captured function or outside it."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpulab.capturing import on_every_call
from gpulab.optim.optimizer import Optimizer


class LRScheduler:
    """Sets each group's rate to `rate(initial rate, step)`."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.base_lrs: list[Any] = [group.setdefault("initial_lr", group["lr"]) for group in optimizer.param_groups]
        self._go_to(0)

    def rate(self, base: float, step: int) -> float:
        raise NotImplementedError

    def step(self) -> None:
        on_every_call(lambda: self._go_to(self.last_epoch + 1))

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch, "base_lrs": list(self.base_lrs)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.base_lrs = list(state_dict["base_lrs"])
        self._go_to(int(state_dict["last_epoch"]))

    def _go_to(self, step: int) -> None:
        self.last_epoch: int = step
        for group, base in zip(self.optimizer.param_groups, self.base_lrs, strict=False):
            group["lr"] = self.rate(base, step)


class LambdaLR(LRScheduler):
    """The initial rate times `lr_lambda(step)`."""

    def __init__(self, optimizer: Optimizer, lr_lambda: Callable[[int], float]) -> None:
        self.lr_lambda = lr_lambda
        super().__init__(optimizer)

    def rate(self, base: float, step: int) -> float:
        return base * self.lr_lambda(step)


class StepLR(LambdaLR):
    """Multiplies the rate by gamma every `step_size` steps."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        super().__init__(optimizer, lambda step: gamma ** (step // step_size))


class MultiStepLR(LambdaLR):
    """Multiplies the rate by gamma at each of the `milestones`."""

    def __init__(self, optimizer: Optimizer, milestones: Sequence[int], gamma: float = 0.1) -> None:
        super().__init__(optimizer, lambda step: gamma ** sum(step >= milestone for milestone in milestones))


class ExponentialLR(StepLR):
    """Multiplies the rate by gamma at every step."""

    def __init__(self, optimizer: Optimizer, gamma: float) -> None:
        super().__init__(optimizer, 1, gamma)


class LinearLR(LambdaLR):
    """Moves the factor from start to end in a straight line: a warm-up."""

    def __init__(
        self, optimizer: Optimizer, start_factor: float = 1 / 3, end_factor: float = 1.0, total_iters: int = 5
    ) -> None:
        super().__init__(
            optimizer, lambda step: start_factor + (end_factor - start_factor) * _progress(step, total_iters)
        )


class CosineAnnealingLR(LRScheduler):
    """Follows half a cosine from the initial rate down to `eta_min` in `T_max` steps."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0) -> None:
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer)

    def rate(self, base: float, step: int) -> float:
        return self.eta_min + (base - self.eta_min) * _cosine(step / self.T_max)


class WarmupCosineLR(LambdaLR):
    """Rises in a straight line for `warmup_steps`, then follows half a cosine down to `final_factor` and stays."""

    def __init__(self, optimizer: Optimizer, warmup_steps: int, total_steps: int, final_factor: float = 0.0) -> None:
        def factor(step: int) -> float:
            if step < warmup_steps:
                return (step + 1) / warmup_steps
            return final_factor + (1 - final_factor) * _cosine(
                _progress(step - warmup_steps, total_steps - warmup_steps)
            )

        super().__init__(optimizer, factor)


class SequentialLR(LRScheduler):
    """Hands over from one schedule to the next at each milestone."""

    def __init__(self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int]) -> None:
        if len(schedulers) != len(milestones) + 1:
            raise ValueError(f"SequentialLR: {len(schedulers)} schedules need {len(schedulers) - 1} milestones")
        self.schedulers, self.starts = list(schedulers), [0, *milestones]
        super().__init__(optimizer)

    def rate(self, base: float, step: int) -> float:
        current = bisect_right(self.starts, step) - 1
        return self.schedulers[current].rate(base, step - self.starts[current])


def _progress(step: int, steps: int) -> float:
    return min(step / steps, 1.0) if steps > 0 else 1.0


def _cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2
