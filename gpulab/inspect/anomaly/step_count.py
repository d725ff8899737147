"""Counts the steps of a training loop by its updates, however many optimisers take turns in one step."""

from __future__ import annotations

from collections.abc import Hashable


class StepCount:
    """A step is a round in which no block of weights is updated twice. It is over when the last round's have been."""

    def __init__(self) -> None:
        self.begun = 0  # the rounds that have had an update
        self.round: set[Hashable] = set()
        self._last_round: set[Hashable] = set()
        self._reached: dict[Hashable, int] = {}
        self._is_regular = True

    def update(self, block: Hashable, offset: int) -> None:
        """A large block, or one with gaps, takes several dispatches in a row, at rising offsets."""
        goes_on = offset > self._reached.get(block, offset)
        self._reached[block] = offset
        if goes_on:
            return
        if not self.round or block in self.round or (self._last_round and self.round >= self._last_round):
            self._is_regular &= not self._last_round or self.round == self._last_round
            self.begun, self._last_round, self.round = self.begun + 1, self.round, set()
        self.round.add(block)

    def other_work(self) -> None:
        self._reached.clear()

    @property
    def finished(self) -> int:
        return self.begun - (not self.round >= self._last_round)

    def may_have_finished(self, steps: int) -> bool:
        """Where the optimisers keep no fixed turns, a step may end with any update."""
        return (self.finished if self._is_regular and self.round <= self._last_round else self.begun) >= steps
