"""Schedulers that scale the rate that they find, so that they combine with each other and with a rate set by hand."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from gpulab.optim.lr_scheduler.base import LRScheduler, cosine, progress
from gpulab.optim.optimizer import Optimizer


class _Relative(LRScheduler):
    """Left alone, a rate's height above `eta_min` is `_factor(step)` times the initial one."""

    eta_min = 0.0
    _steps_on_resuming = True  # whether `last_epoch=` changes the rate at once; PyTorch's classes differ in this

    def _factor(self, step: int) -> float:
        raise NotImplementedError

    def _ratio(self, step: int) -> float | None:
        """Of this step's factor to the one before, unless that was zero."""
        before = self._factor(step - 1) if step else 1.0
        return self._factor(step) / before if before else None

    def get_lr(self) -> list[float]:
        step, floor = self.last_epoch, self.eta_min
        ratio = 1.0 if self._is_initial and step and not self._steps_on_resuming else self._ratio(step)
        if ratio is None:
            pairs = zip(self._rates(), self.base_lrs, strict=False)
            return [rate + (base - floor) * self._factor(step) for rate, base in pairs]
        return [rate if ratio == 1 else floor + (rate - floor) * ratio for rate in self._rates()]

    def _get_closed_form_lr(self) -> list[float]:
        return [self.eta_min + (base - self.eta_min) * self._factor(self.last_epoch) for base in self.base_lrs]


class _Decay(_Relative):
    """The factor is gamma to the power of `_decays(step)`."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _decays(self, step: int) -> int:
        return step

    def _factor(self, step: int) -> float:
        return self.gamma ** self._decays(step)

    def _ratio(self, step: int) -> float:
        return self.gamma ** (self._decays(step) - (self._decays(step - 1) if step else 0))  # factors can underflow


class ExponentialLR(_Decay):
    """Multiplies the rate by gamma at every step."""

    _steps_on_resuming = False


class StepLR(_Decay):
    """Multiplies the rate by gamma every `step_size` steps."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> None:
        self._require(step_size > 0, f"a positive step_size, got {step_size}")
        self.step_size = step_size
        super().__init__(optimizer, gamma, last_epoch)

    def _decays(self, step: int) -> int:
        return step // self.step_size


class MultiStepLR(_Decay):
    """Multiplies the rate by gamma at each of the `milestones`."""

    def __init__(
        self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.milestones = Counter(milestones)
        super().__init__(optimizer, gamma, last_epoch)

    def _decays(self, step: int) -> int:
        return sum(count for milestone, count in self.milestones.items() if milestone <= step)


class ConstantLR(_Relative):
    """Scales the rate by `factor` for the first `total_iters` steps."""

    def __init__(self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5, last_epoch: int = -1) -> None:
        self._require(0 <= factor <= 1, f"a factor from 0 to 1, got {factor}")
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, step: int) -> float:
        return self.factor if step < self.total_iters else 1.0


class LinearLR(_Relative):
    """Moves the factor from start to end in a straight line: a warm-up."""

    _steps_on_resuming = False

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self._require(start_factor >= 0 <= end_factor, f"factors of at least 0, got {start_factor} and {end_factor}")
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, step: int) -> float:
        return self.start_factor + (self.end_factor - self.start_factor) * progress(step, self.total_iters)


class PolynomialLR(_Relative):
    """Falls to zero in `total_iters` steps, as the share of them that is left to this power."""

    _steps_on_resuming = False

    def __init__(self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1) -> None:
        self._require(total_iters > 0, f"a positive total_iters, got {total_iters}")
        self.total_iters, self.power = total_iters, power
        super().__init__(optimizer, last_epoch)

    def _factor(self, step: int) -> float:
        return (1 - progress(step, self.total_iters)) ** self.power


class CosineAnnealingLR(_Relative):
    """Follows half a cosine from the present rate down to `eta_min` in `T_max` steps, and then rises again."""

    _steps_on_resuming = False

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        self._require(T_max > 0, f"a positive T_max, got {T_max}")
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def _factor(self, step: int) -> float:
        return cosine(step / self.T_max % 2)
