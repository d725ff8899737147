"""Samplers: the order in which a loader takes a dataset's indices. It is drawn on the host, from gpulab's seed."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Iterable, Iterator, Sized
from typing import Any, Generic, TypeVar

import numpy as np

from gpulab.arithmetic import ceil_div
from gpulab.runtime import device as runtime
from gpulab.tensors.generator import Generator, generator_for

Index = TypeVar("Index", covariant=True)


def _draw(generator: Generator | None) -> np.random.Generator:
    if (device := runtime.current_if_open()) is not None:
        device.stream.cannot_replay("it shuffles data on the host")
    return generator_for("sampler", generator).on_host()


def shuffled(count: int, generator: Generator | None) -> list[int]:
    return _draw(generator).permutation(count).tolist()


def as_list(indices: Any) -> Any:
    """A tensor's indices are read once, not one at a time."""
    return indices.tolist() if hasattr(indices, "tolist") else indices


def check_positive(op: str, name: str, value: Any) -> None:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or value < 1:
        raise ValueError(f"{op}: {name} must be a whole number of at least 1, got {value!r}")


def in_batches(items: Iterable[Any], size: int, drop_last: bool) -> Iterator[list[Any]]:
    remaining = iter(items)
    while len(batch := list(itertools.islice(remaining, size))) >= (size if drop_last else 1):
        yield batch


def count_batches(items: Any, size: int, drop_last: bool) -> int:
    return len(items) // size if drop_last else ceil_div(len(items), size)


class Sampler(Generic[Index]):
    """A subclass yields indices in `__iter__`, and may give their number in `__len__`."""

    def __init__(self, data_source: Sized | None = None) -> None:
        pass

    def __iter__(self) -> Iterator[Index]:
        raise NotImplementedError(f"{type(self).__name__} has no __iter__ method")


class SequentialSampler(Sampler[int]):
    """Every index in order."""

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(Sampler[int]):
    """Every index once, in a new order each time; or `num_samples` of them, with or without `replacement`."""

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Generator | None = None,
    ) -> None:
        self.data_source, self.replacement, self._num_samples = data_source, replacement, num_samples
        self.generator = generator
        generator_for("RandomSampler", generator)
        if not len(data_source):
            raise ValueError("RandomSampler: the dataset is empty")
        check_positive("RandomSampler", "num_samples", self.num_samples)

    @property
    def num_samples(self) -> int:
        return len(self.data_source) if self._num_samples is None else self._num_samples

    def __iter__(self) -> Iterator[int]:
        count, left = len(self.data_source), self.num_samples
        while left > 0:  # a piece at a time, as a huge num_samples is the usual way to ask for endless batches
            if self.replacement:
                piece = _draw(self.generator).integers(count, size=min(left, 4096)).tolist()
            else:
                piece = shuffled(count, self.generator)[:left]
            left -= len(piece)
            yield from piece

    def __len__(self) -> int:
        return self.num_samples


class SubsetRandomSampler(Sampler[int]):
    """These indices, in a new order each time."""

    def __init__(self, indices: Any, generator: Generator | None = None) -> None:
        self.indices, self.generator = as_list(indices), generator

    def __iter__(self) -> Iterator[int]:
        return (self.indices[i] for i in shuffled(len(self), self.generator))

    def __len__(self) -> int:
        return len(self.indices)


class WeightedRandomSampler(Sampler[int]):
    """`num_samples` indices, each drawn in proportion to its weight."""

    def __init__(
        self, weights: Any, num_samples: int, replacement: bool = True, generator: Generator | None = None
    ) -> None:
        check_positive("WeightedRandomSampler", "num_samples", num_samples)
        self.weights = np.asarray(weights, np.float64)
        self.num_samples, self.replacement, self.generator = num_samples, replacement, generator
        if self.weights.ndim != 1 or not (self.weights >= 0).all() or not 0 < self.weights.sum() < np.inf:
            raise ValueError("WeightedRandomSampler: the weights must be a finite vector, at least 0 and not all 0")

    def __iter__(self) -> Iterator[int]:
        chances = self.weights / self.weights.sum()
        return iter(_draw(self.generator).choice(len(chances), len(self), self.replacement, chances).tolist())

    def __len__(self) -> int:
        return self.num_samples


class BatchSampler(Sampler[list[int]]):
    """Another sampler's indices, in lists of `batch_size`."""

    def __init__(self, sampler: Any, batch_size: int, drop_last: bool) -> None:
        check_positive("BatchSampler", "batch_size", batch_size)
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last

    def __iter__(self) -> Iterator[list[int]]:
        return in_batches(as_list(self.sampler), self.batch_size, self.drop_last)

    def __len__(self) -> int:
        return count_batches(self.sampler, self.batch_size, self.drop_last)
