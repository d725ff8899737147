"""How other code follows a training run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gpulab.nn.module import Module
from gpulab.optim.optimizer import Optimizer
from gpulab.tensors.tensor import Tensor
from gpulab.training.history import History


@dataclass(eq=False)
class Progress:
    """Where `fit` stands. `step` and `epoch` count those that are finished, in earlier calls too if it resumed.

    `total_steps` and `epochs` are None where they cannot be known. In `on_end`, `error` is what stopped it, if any.
    """

    model: Module
    optimizer: Optimizer
    loss_function: Callable[..., Tensor]
    history: History
    total_steps: int | None
    epochs: int | None
    max_grad_norm: float | None = None
    has_target: bool = True
    step: int = 0
    epoch: int = 0
    error: BaseException | None = None
    stopped: bool = False
    fetch_last_batch: Callable[[], tuple[Any, ...] | None] = field(default=lambda: None, repr=False)

    @property
    def last_batch(self) -> tuple[Any, ...] | None:
        """The inputs and then, if `has_target`, the target of the latest step, or None before the first."""
        return self.fetch_last_batch()

    def stop(self) -> None:
        """Makes `fit` return before the next step."""
        self.stopped = True


class Callback:
    """Follows `fit`. The methods run on the training thread between two steps, and may use the device."""

    def on_start(self, progress: Progress) -> None:
        """Before the first step, after a checkpoint has been loaded."""

    def on_progress(self, progress: Progress) -> None:
        """A few times a second, and after the last step. The history is up to date."""

    def on_validation(self, progress: Progress) -> None:
        """After each validation: the place to stop early, or to keep the best weights."""

    def on_end(self, progress: Progress) -> None:
        """Last of all, also after an interrupt or an error."""


# Each makes a callback for every `fit` in this process. This is how a recorded run hears of them.
factories: list[Callable[[], Callback]] = []
