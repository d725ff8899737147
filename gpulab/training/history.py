"""What a training run measured."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpulab.optim.optimizer import Optimizer
from gpulab.training.position import Course

SERIES = ("loss", "accuracy", "validation_loss", "validation_accuracy", "validation_steps", "epoch_ends")
WEIGHTS = ("loss_weights", "accuracy_weights")
_FEWEST_STEPS, _MOST_STEPS = 8, 1000  # behind a recent figure


@dataclass(repr=False)
class History:
    """What `fit` returns. The accuracies stay empty unless the loss is made of `cross_entropy` with class labels.

    `loss` and `accuracy` have one float a step, and `loss_weights` and `accuracy_weights` say how much each is a mean
    of: rows, or the labels that count. The `validation_` lists have one entry for each validation, and
    `validation_steps` says after how many steps it was; `epoch_ends` says the same of each finished epoch.
    To train on, pass it to the next `fit` as `history`.
    """

    loss: list[float] = field(default_factory=list)
    accuracy: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    validation_accuracy: list[float] = field(default_factory=list)
    validation_steps: list[int] = field(default_factory=list)
    epoch_ends: list[int] = field(default_factory=list)
    seconds: float = field(default=0.0, compare=False)
    optimizer: Optimizer | None = field(default=None, compare=False)
    loss_weights: list[float] = field(default_factory=list, compare=False)
    accuracy_weights: list[float] = field(default_factory=list, compare=False)
    course: Course | None = field(default=None, compare=False)

    def continued(self, optimizer: Optimizer) -> History:
        """A copy for further training to add to."""
        series: dict[str, Any] = {name: list(getattr(self, name)) for name in (*SERIES, *WEIGHTS)}
        return replace(self, optimizer=optimizer, **series)

    def add_steps(self, loss: np.ndarray, weights: np.ndarray, right: np.ndarray, counted: np.ndarray) -> None:
        if self.accuracy or counted.any():  # steps without labels that count have none: NaN
            missing = len(self.loss) - len(self.accuracy)
            with np.errstate(invalid="ignore"):
                self.accuracy += [math.nan] * missing + (right / counted).astype(np.float32).tolist()
            self.accuracy_weights += [0] * missing + counted.tolist()
        self.loss += loss.tolist()
        self.loss_weights += weights.tolist()

    def add_validation(self, step: int, loss: float, accuracy: float | None) -> None:
        if self.validation_accuracy or accuracy is not None:
            missing = len(self.validation_loss) - len(self.validation_accuracy)
            self.validation_accuracy += [math.nan] * missing + [math.nan if accuracy is None else accuracy]
        self.validation_loss.append(loss)
        self.validation_steps.append(step)

    def recent_loss(self) -> float | None:
        """The training loss over the last twentieth of the steps, or None before the first step."""
        return self._recent(self.loss, self.loss_weights)

    def recent_accuracy(self) -> float | None:
        """The share of the labels that were predicted rightly in the same steps, or None if there were no labels."""
        return self._recent(self.accuracy, self.accuracy_weights)

    def _recent(self, values: list[float], weights: list[float]) -> float | None:
        # A short run looks back further, lest a last batch of one row decide; but not at the same rows twice.
        epoch = self.epoch_ends[0] if self.epoch_ends else _FEWEST_STEPS
        steps = min(max(len(values) // 20, min(epoch, _FEWEST_STEPS)), _MOST_STEPS)
        last = values[-steps:]
        weights = weights[-steps:] if len(weights) == len(values) else [1.0] * len(last)
        counted = [(value, weight) for value, weight in zip(last, weights, strict=True) if weight]
        return sum(value * weight for value, weight in counted) / sum(weights) if counted else None

    def latest(self) -> dict[str, float]:
        """The recent training figures and the last validation's, as far as there are any."""
        figures = {"loss": self.recent_loss(), "accuracy": self.recent_accuracy()}
        figures |= {name: values[-1] for name in SERIES[2:4] if (values := getattr(self, name))}
        return {name: value for name, value in figures.items() if value is not None}

    def __repr__(self) -> str:
        figures = "".join(f", {name} {value:.4g}" for name, value in self.latest().items())
        return f"History({len(self.loss)} steps in {self.seconds:.1f} s{figures})"
