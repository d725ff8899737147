"""Schedulers made of others."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gpulab.optim.lr_scheduler.base import LRScheduler
from gpulab.optim.lr_scheduler.plateau import ReduceLROnPlateau
from gpulab.optim.optimizer import Optimizer
from gpulab.runtime import device as runtime


class _Combined(LRScheduler):
    def __init__(self, optimizer: Optimizer, schedulers: Sequence[LRScheduler]) -> None:
        self._attach(optimizer)
        self._schedulers = list(schedulers)
        self._require(self._schedulers, "at least one scheduler")
        for part in self._schedulers:
            self._require(getattr(part, "optimizer", None) is optimizer, "schedulers of one and the same optimiser")
            self._require(not isinstance(part, ReduceLROnPlateau), "schedulers that take no metric")

    def _advance(self, epoch: Any) -> None:
        with runtime.current().stream.tracing(None):  # a replay repeats this, and must not repeat the parts' steps too
            self._step_parts(epoch)
        self._last_lr = self._rates()

    def _step_parts(self, epoch: Any) -> None:
        raise NotImplementedError

    def _changes(self) -> Iterator[tuple[dict[str, Any], str]]:
        yield from super()._changes()
        for part in self._schedulers:
            yield from part._changes()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"_schedulers": [part.state_dict() for part in self._schedulers]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        count = len(self._schedulers)
        states = state_dict.get("_schedulers", [state_dict] * count)  # in format 1 the parts share the whole's state
        self._require(len(states) == count, f"the state of {count} schedulers, got {len(states)}")
        for part, state in zip(self._schedulers, states, strict=True):
            part.load_state_dict(state)
        super().load_state_dict(state_dict)


class ChainedScheduler(_Combined):
    """Steps all the schedulers, in order, at every step."""

    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None) -> None:
        self._require(schedulers, "at least one scheduler")
        super().__init__(optimizer or schedulers[0].optimizer, schedulers)

    def _start(self, last_epoch: int = -1) -> None:
        for part in self._schedulers:
            part._start(last_epoch)

    def _step_parts(self, epoch: Any) -> None:
        for part in self._schedulers:
            part.step() if epoch is None else part.step(epoch)


class SequentialLR(_Combined):
    """Hands over from one scheduler to the next at each milestone. Each starts from the initial rate."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int], last_epoch: int = -1
    ) -> None:
        super().__init__(optimizer, schedulers)
        self._milestones = list(milestones)
        self._require(len(milestones) == len(schedulers) - 1, "one milestone fewer than schedulers")
        self._require(self._milestones == sorted(milestones), f"milestones in rising order, got {milestones}")
        self._start(last_epoch)

    def _start(self, last_epoch: int = -1) -> None:
        self._advance(last_epoch + 1)

    def _step_parts(self, epoch: Any) -> None:
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        current = bisect_right(self._milestones, self.last_epoch)
        part, within = self._schedulers[current], self.last_epoch - [0, *self._milestones][current]
        if within:
            part.step() if epoch is None else part.step(within)
        else:
            for group in self.optimizer.param_groups:
                group["lr"] = group.get("initial_lr", group["lr"])
            part._start()
