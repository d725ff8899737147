"""How far a run is, where it ends, and how a later call goes on from it."""

from __future__ import annotations

import dataclasses
import zlib
from dataclasses import dataclass
from typing import Any

from gpulab.ops.random import get_rng_state


@dataclass
class Position:
    """What a checkpoint holds beside the tensors: how far the run is, and the choices that it made at its start."""

    seed: int | None  # of the shuffling
    resident: bool | None
    captured_shapes: list[Any]
    random_state: tuple[int, int]
    epoch_random_state: tuple[int, int]
    holds_out_end: bool
    host_states: dict[str, Any] | None = None
    epoch_host_states: dict[str, Any] | None = None
    step: int = 0
    epoch: int = 0
    batch: int = 0

    @classmethod
    def first(cls, shuffle: bool) -> Position:
        seed, draws = get_rng_state()
        state = seed, draws + 1  # shuffling takes a draw, so that the next fit has another order
        return cls(zlib.crc32(f"{seed} {draws}".encode()) if shuffle else None, None, [], state, state, not shuffle)


@dataclass
class Course:
    """A run's position and its ends, which count from the first step of its history.

    `request` is what was asked for, and `rates` the learning rates that the schedule scales.
    """

    position: Position
    request: dict[str, Any]
    schedule: Any
    rates: list[float | None]
    last_epoch: int | None
    last_step: int | None
    schedule_start: int = 0

    def is_finished(self) -> bool:
        pairs = (self.position.epoch, self.last_epoch), (self.position.step, self.last_step)
        return any(end is not None and done >= end for done, end in pairs)

    def total_steps(self, steps_per_epoch: int | None) -> int | None:
        position, ends = self.position, [self.last_step]
        if self.last_epoch is not None and steps_per_epoch is not None:
            ends.append(position.step - position.batch + (self.last_epoch - position.epoch) * steps_per_epoch)
        return min((end for end in ends if end is not None), default=None)

    def go_on_from(self, earlier: Course | None, step: int, epoch: int, can_skip: bool) -> None:
        """The same request takes a run that was stopped to its end. Any other adds its steps or epochs."""
        if earlier is None or earlier.request != self.request:
            self.position.step, self.position.epoch = step, epoch
        else:
            self.position = dataclasses.replace(earlier.position, random_state=get_rng_state(), host_states=None)
            self.position.batch *= can_skip
        resumes = earlier is not None and earlier.request == self.request and not earlier.is_finished()
        if earlier is not None and resumes:
            self.last_epoch, self.last_step = earlier.last_epoch, earlier.last_step
        else:
            self.last_epoch = None if self.last_epoch is None else self.last_epoch + epoch
            self.last_step = None if self.last_step is None else self.last_step + step
        if earlier is not None and earlier.schedule == self.schedule and (resumes or earlier.rates == self.rates):
            self.schedule_start = earlier.schedule_start
        else:
            self.schedule_start = step
