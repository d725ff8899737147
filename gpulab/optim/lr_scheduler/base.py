"""What the schedulers share: counting steps, setting the rates, and the state dict."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping
from typing import Any

from gpulab.capturing import depend_on, on_every_call
from gpulab.errors import type_name
from gpulab.optim.optimizer import Optimizer

_UNSAVED = "optimizer", "lr_lambdas", "_schedulers"


class LRScheduler:
    """The base of the schedulers. A subclass writes `get_lr`, which gives each group's rate at step `last_epoch`.

    Attributes have PyTorch's names, private ones too, because they are the keys of the state dict.
    """

    _is_initial = False  # during the step that the constructor takes

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self._attach(optimizer)
        groups = optimizer.param_groups
        if last_epoch != -1 and not all("initial_lr" in group for group in groups):
            raise KeyError(
                f"{type(self).__name__}: last_epoch needs initial_lr in each group; load the optimiser first"
            )
        self.base_lrs: list[Any] = [group.setdefault("initial_lr", group["lr"]) for group in groups]
        self._start(last_epoch)

    def get_lr(self) -> list[float]:
        raise NotImplementedError(f"{type(self).__name__} has no get_lr method")

    def step(self, epoch: Any = None) -> None:
        """Moves on by one step, or jumps to step `epoch` of the plain schedule."""
        on_every_call(lambda: self._advance(epoch), self._changes())

    def get_last_lr(self) -> list[float]:
        """The rates as this scheduler last left them."""
        depend_on(self, "_last_lr")
        return self._last_lr

    def state_dict(self) -> dict[str, Any]:
        """Every attribute but the optimiser and functions. The rates themselves are in the optimiser's state dict."""
        return copy.deepcopy({k: v for k, v in vars(self).items() if k not in _UNSAVED and not callable(v)})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        vars(self).update(copy.deepcopy({k: v for k, v in state_dict.items() if k not in _UNSAVED}))
        if state_dict.keys() == {"last_epoch", "base_lrs"}:  # format 1, in which these two fix the rates
            self._advance(self.last_epoch)

    def _attach(self, optimizer: Optimizer) -> None:
        self._require(hasattr(optimizer, "param_groups"), f"an optimiser, not a {type_name(optimizer)}", TypeError)
        self.optimizer = optimizer
        self._last_lr = self._rates()

    def _start(self, last_epoch: int = -1) -> None:
        self.last_epoch: int = last_epoch
        self._step_count, self._is_initial = 0, True
        self.step()
        self._is_initial = False

    def _advance(self, epoch: Any) -> None:
        self._step_count += 1
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self._set_rates(self.get_lr() if epoch is None else self._get_closed_form_lr())

    def _changes(self) -> Iterator[tuple[dict[str, Any], str]]:
        """What a step may assign: any option of a group, and any of the scheduler's attributes."""
        for owner in (vars(self), *self.optimizer.param_groups):
            yield from ((owner, key) for key in owner if key not in ("params", *_UNSAVED))

    def _get_closed_form_lr(self) -> list[float]:
        """The rates at `last_epoch`, had nothing else changed them."""
        return self.get_lr()

    def _rates(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def _set_rates(self, rates: list[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=False):
            group["lr"] = rate
        self._last_lr = self._rates()

    def _per_group(self, name: str, value: Any) -> list[Any]:
        """An argument that is one value for all the groups, or a list with one for each."""
        count = len(self.optimizer.param_groups)
        values = list(value) if isinstance(value, (list, tuple)) else [value] * count
        self._require(len(values) == count, f"one {name} for each of the {count} groups, got {len(values)}")
        return values

    def _require(self, holds: object, what: str, error: type[Exception] = ValueError) -> None:
        if not holds:
            raise error(f"{type(self).__name__}: needs {what}")


def progress(step: float, steps: float) -> float:
    return min(step / steps, 1.0) if steps > 0 else 1.0


def cosine(done: float) -> float:
    """Falls from 1 to 0 as `done` goes from 0 to 1."""
    return (1 + math.cos(math.pi * done)) / 2
