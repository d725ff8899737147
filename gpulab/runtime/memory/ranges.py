"""Best-fit bookkeeping of free byte ranges."""

from bisect import bisect_left, insort


class FreeRanges:
    """The free parts of numbered regions. Neighbours join again when they are given back."""

    def __init__(self) -> None:
        self._by_size: list[tuple[int, int, int]] = []  # size, region, start
        self._end_of: dict[tuple[int, int], int] = {}
        self._start_of: dict[tuple[int, int], int] = {}

    def take(self, size: int) -> tuple[int, int] | None:
        """The region and start of `size` bytes, cut from the smallest range that holds them."""
        position = bisect_left(self._by_size, (size,))
        if position == len(self._by_size):
            return None
        found, region, start = self._by_size.pop(position)
        del self._end_of[region, start], self._start_of[region, start + found]
        if found > size:
            self._add(region, start + size, start + found)
        return region, start

    def give(self, region: int, start: int, size: int) -> None:
        end = start + size
        if (before := self._start_of.get((region, start))) is not None:
            self._remove(region, before, start)
            start = before
        if (after := self._end_of.get((region, end))) is not None:
            self._remove(region, end, after)
            end = after
        self._add(region, start, end)

    def take_region(self, region: int, size: int) -> bool:
        """Forgets a region if all its `size` bytes are free."""
        unused = self._end_of.get((region, 0)) == size
        if unused:
            self._remove(region, 0, size)
        return unused

    def _add(self, region: int, start: int, end: int) -> None:
        insort(self._by_size, (end - start, region, start))
        self._end_of[region, start], self._start_of[region, end] = end, start

    def _remove(self, region: int, start: int, end: int) -> None:
        del self._by_size[bisect_left(self._by_size, (end - start, region, start))]
        del self._end_of[region, start], self._start_of[region, end]
