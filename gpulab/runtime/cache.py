"""A cache that is bounded by what its entries hold, since one plan may have a dispatch and another ten thousand."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class WeighedCache(Generic[K, V]):
    """Drops the entries that were used longest ago, while the weights add up to more than `capacity`."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.weight = capacity, 0
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()

    def get(self, key: K) -> V | None:
        if (entry := self._entries.get(key)) is None:
            return None
        self._entries.move_to_end(key)
        return entry[0]

    def add(self, key: K, value: V, weight: int) -> V:
        """A key that is here keeps its value and gains the weight. The newest entry stays, whatever it weighs."""
        value, before = self._entries.pop(key, (value, 0))
        self._entries[key] = value, before + weight
        self.weight += weight
        while self.weight > self.capacity and len(self._entries) > 1:
            self.weight -= self._entries.popitem(last=False)[1][1]
        return value

    def newest_first(self) -> list[K]:
        return list(reversed(self._entries))

    def clear(self) -> None:
        self._entries.clear()
        self.weight = 0
