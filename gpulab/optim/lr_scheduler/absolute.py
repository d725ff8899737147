"""Schedulers that compute the rate from the step alone, whatever it was before."""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpulab.optim.lr_scheduler.base import LRScheduler, cosine, progress
from gpulab.optim.optimizer import Optimizer

Factor = Callable[[int], float]


class LambdaLR(LRScheduler):
    """The initial rate times `lr_lambda(step)`. A list gives each group a function of its own."""

    def __init__(self, optimizer: Optimizer, lr_lambda: Factor | Sequence[Factor], last_epoch: int = -1) -> None:
        self._attach(optimizer)
        self.lr_lambdas = self._per_group("lr_lambda", lr_lambda)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return [base * factor(self.last_epoch) for base, factor in zip(self.base_lrs, self.lr_lambdas, strict=False)]

    def state_dict(self) -> dict[str, Any]:
        """Holds the attributes of callable objects too."""
        objects = [None if inspect.isroutine(factor) else dict(vars(factor)) for factor in self.lr_lambdas]
        return super().state_dict() | {"lr_lambdas": copy.deepcopy(objects)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for factor, attributes in zip(self.lr_lambdas, state_dict.get("lr_lambdas", ()), strict=False):
            if attributes:
                vars(factor).update(copy.deepcopy(attributes))


class WarmupCosineLR(LRScheduler):
    """Rises in a straight line for `warmup_steps`, then follows half a cosine down to `final_factor` and stays."""

    def __init__(
        self, optimizer: Optimizer, warmup_steps: int, total_steps: int, final_factor: float = 0.0, last_epoch: int = -1
    ) -> None:
        self.warmup_steps, self.total_steps, self.final_factor = warmup_steps, total_steps, final_factor
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        step, warm, final = self.last_epoch, self.warmup_steps, self.final_factor
        falling = final + (1 - final) * cosine(progress(step - warm, self.total_steps - warm))
        return [base * ((step + 1) / warm if step < warm else falling) for base in self.base_lrs]


class CosineAnnealingWarmRestarts(LRScheduler):
    """Half a cosine down to `eta_min`, again and again: first in `T_0` steps, then each `T_mult` times as long."""

    def __init__(
        self, optimizer: Optimizer, T_0: int, T_mult: int = 1, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        whole = all(number >= 1 and number % 1 == 0 for number in (T_0, T_mult))
        self._require(whole, f"positive whole numbers as T_0 and T_mult, got {T_0} and {T_mult}")
        self.T_0, self.T_mult, self.eta_min = T_0, T_mult, eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return [self.eta_min + (base - self.eta_min) * cosine(self.T_cur / self.T_i) for base in self.base_lrs]

    def _advance(self, epoch: Any) -> None:
        """`epoch` may be a fraction, which later steps keep."""
        self._require(epoch is None or epoch >= 0, f"an epoch of at least 0, got {epoch}")
        if epoch is None:
            epoch = self.last_epoch + 1 + (0 if self._is_initial else self.T_cur % 1)
        self.T_i: int = self.T_0
        self.T_cur: float = epoch % self.T_0 if self.T_mult == 1 else epoch
        while self.T_cur >= self.T_i:
            self.T_cur, self.T_i = self.T_cur - self.T_i, self.T_i * self.T_mult
        super()._advance(math.floor(epoch))


class _Cycling(LRScheduler):
    """Moves the momentum, or the first beta, against the rate."""

    def _cycle_momentum(self, wanted: bool) -> None:
        has_momentum = self.optimizer.defaults.keys() & {"momentum", "betas"}
        self._require(has_momentum or not wanted, "an optimiser with momentum, or cycle_momentum=False")
        self.cycle_momentum = wanted

    def _set_momentum(self, group: dict[str, Any], momentum: float) -> None:
        if "betas" in self.optimizer.defaults:
            group["betas"] = momentum, *group["betas"][1:]
        else:
            group["momentum"] = momentum


class CyclicLR(_Cycling):
    """Goes up to `max_lr` and down again in straight lines, for ever. The peaks may shrink, by `mode` or `scale_fn`."""

    def __init__(
        self,
        optimizer: Optimizer,
        base_lr: float | Sequence[float],
        max_lr: float | Sequence[float],
        step_size_up: int = 2000,
        step_size_down: int | None = None,
        mode: str = "triangular",
        gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: str = "cycle",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.8,
        max_momentum: float | Sequence[float] = 0.9,
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        modes = "triangular", "triangular2", "exp_range"
        self._require(scale_fn or mode in modes, f"a scale_fn, or a mode of {', '.join(modes)}; got {mode!r}")
        self._require(step_size_up > 0, f"a positive step_size_up, got {step_size_up}")
        self._cycle_momentum(cycle_momentum)
        self.total_size = step_size_up + (step_size_up if step_size_down is None else step_size_down)
        self.step_ratio, self.max_lrs = step_size_up / self.total_size, self._per_group("max_lr", max_lr)
        self.mode, self.gamma, self.scale_fn, self.scale_mode = mode, gamma, scale_fn, scale_mode
        self.base_momentums = self._per_group("base_momentum", base_momentum)
        self.max_momentums = self._per_group("max_momentum", max_momentum)
        base_lrs = self._per_group("base_lr", base_lr)
        if last_epoch == -1:
            self._set_rates(base_lrs)
        super().__init__(optimizer, last_epoch)
        self.base_lrs = base_lrs

    def get_lr(self) -> list[float]:
        cycles, steps = divmod(self.last_epoch, self.total_size)
        done, ratio = steps / self.total_size, self.step_ratio
        height = done / ratio if done <= ratio else (1 - done) / (1 - ratio)
        if self.scale_fn:
            height *= self.scale_fn(int(cycles) + 1 if self.scale_mode == "cycle" else self.last_epoch)
        elif self.mode != "triangular":
            height *= self.gamma**self.last_epoch if self.mode == "exp_range" else 0.5**cycles
        momenta = zip(self.optimizer.param_groups, self.base_momentums, self.max_momentums, strict=False)
        for group, low, high in momenta if self.cycle_momentum else ():
            self._set_momentum(group, high - (high - low) * height)
        return [low + (high - low) * height for low, high in zip(self.base_lrs, self.max_lrs, strict=False)]


class OneCycleLR(_Cycling):
    """Rises to `max_lr` and falls far below where it began, while the momentum or first beta moves the other way."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        self.total_steps = (epochs or 0) * (steps_per_epoch or 0) if total_steps is None else total_steps
        self._require(self.total_steps > 0, "a positive total_steps, or epochs and steps_per_epoch")
        self._require(0 <= pct_start <= 1, f"a pct_start from 0 to 1, got {pct_start}")
        self._require(anneal_strategy in ("cos", "linear"), f"anneal_strategy cos or linear, got {anneal_strategy!r}")
        self._anneal_func_type = anneal_strategy
        self._cycle_momentum(cycle_momentum)

        # The phases join these points: a step, and the keys in a group of the rate and the momentum there.
        peak = pct_start * self.total_steps - 1
        self._points = [(0, "initial_lr", "max_momentum"), (peak, "max_lr", "base_momentum")]
        self._points += [(2 * peak, "initial_lr", "max_momentum")] * three_phase
        self._points += [(self.total_steps - 1, "min_lr", "max_momentum")]

        momenta = {"base_momentum": base_momentum, "max_momentum": max_momentum} if cycle_momentum else {}
        given = {"max_lr": max_lr} | momenta
        values = {name: self._per_group(name, value) for name, value in given.items()}
        for i, group in enumerate(optimizer.param_groups if last_epoch == -1 else ()):
            group.update({name: each[i] for name, each in values.items()})
            group["initial_lr"] = group["max_lr"] / div_factor
            group["min_lr"] = group["initial_lr"] / final_div_factor
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        step, points = self.last_epoch, self._points
        self._require(step <= self.total_steps, f"more than total_steps={self.total_steps} to take step {step}")
        phase = next((i for i in range(1, len(points)) if step <= points[i][0]), len(points) - 1)
        (start, *from_keys), (end, *to_keys) = points[phase - 1], points[phase]
        done = (step - start) / (end - start) if end != start else 1.0
        left = cosine(done) if self._anneal_func_type == "cos" else 1 - done

        def blend(group: dict[str, Any], which: int) -> float:
            return group[to_keys[which]] + (group[from_keys[which]] - group[to_keys[which]]) * left

        for group in self.optimizer.param_groups if self.cycle_momentum else ():
            self._set_momentum(group, blend(group, 1))
        return [blend(group, 0) for group in self.optimizer.param_groups]
