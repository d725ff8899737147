"""What a training run measured."""

from __future__ import annotations

from dataclasses import dataclass, field

from gpulab.optim.optimizer import Optimizer

SERIES = ("loss", "accuracy", "validation_loss", "validation_accuracy", "validation_steps", "epoch_ends")


@dataclass(repr=False)
class History:
    """What `fit` returns. The accuracies stay empty unless the targets are class labels.

    `loss` and `accuracy` have one float a step. The `validation_` lists have one entry for each validation, and
    `validation_steps` says after how many steps it was; `epoch_ends` says the same of each finished epoch.
    To train on, pass `optimizer` to the next `fit`.
    """

    loss: list[float] = field(default_factory=list)
    accuracy: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    validation_accuracy: list[float] = field(default_factory=list)
    validation_steps: list[int] = field(default_factory=list)
    epoch_ends: list[int] = field(default_factory=list)
    seconds: float = field(default=0.0, compare=False)
    optimizer: Optimizer | None = field(default=None, compare=False)

    def latest(self) -> dict[str, float]:
        """The last validation's figures, and the training figures averaged over the last twentieth of the steps."""
        figures = {}
        for name in SERIES[:4]:
            if values := getattr(self, name):
                last = values[-1 if name.startswith("validation") else -min(max(len(values) // 20, 1), 1000) :]
                figures[name] = sum(last) / len(last)
        return figures

    def __repr__(self) -> str:
        figures = "".join(f", {name} {value:.4g}" for name, value in self.latest().items())
        return f"History({len(self.loss)} steps in {self.seconds:.1f} s{figures})"
