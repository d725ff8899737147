"""Datasets: things that give one example for an index, or examples one after another."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from gpulab.ops.creation import as_tensor
from gpulab.tensors.generator import Generator
from gpulab.tensors.tensor import Tensor
from gpulab.utils.data.sampler import as_list, shuffled

Example = TypeVar("Example", covariant=True)


class Dataset(Generic[Example]):
    """A subclass gives one example in `__getitem__`, and their number in `__len__`."""

    def __getitem__(self, index: Any) -> Example:
        raise NotImplementedError(f"{type(self).__name__} has no __getitem__ method")

    def __add__(self, other: Any) -> Dataset[Any]:
        return ConcatDataset([self, other])


class IterableDataset(Dataset[Example], Iterable[Example]):
    """A subclass yields its examples in `__iter__`."""

    def __add__(self, other: Any) -> Dataset[Any]:
        return ChainDataset([self, other])


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """Tensors or arrays with one example a row. They are kept on the device, where a batch is one gather of each."""

    def __init__(self, *tensors: Any) -> None:
        self.tensors = tuple(map(as_tensor, tensors))
        if len({x.shape[:1] for x in self.tensors}) != 1 or not self.tensors[0].ndim:
            shapes = [x.shape for x in self.tensors]
            raise ValueError(f"TensorDataset: every tensor needs one row for each example, but the shapes are {shapes}")

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(x[index] for x in self.tensors)

    def __len__(self) -> int:
        return len(self.tensors[0])


class Subset(Dataset[Example]):
    """The examples of a dataset that have these indices."""

    def __init__(self, dataset: Any, indices: Any) -> None:
        self.dataset, self.indices = dataset, as_list(indices)

    def __getitem__(self, index: Any) -> Example:
        return self.dataset[[self.indices[i] for i in index] if isinstance(index, list) else self.indices[index]]

    def __len__(self) -> int:
        return len(self.indices)


class ConcatDataset(Dataset[Example]):
    """Several datasets, one after another."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        if not self.datasets or any(isinstance(each, IterableDataset) for each in self.datasets):
            raise ValueError("ConcatDataset: needs datasets with indices; ChainDataset joins IterableDatasets")
        self.cumulative_sizes = list(itertools.accumulate(map(len, self.datasets)))

    def __getitem__(self, index: int) -> Example:
        if not -len(self) <= index < len(self):
            raise IndexError(f"ConcatDataset: there is no example {index} among {len(self)}")
        index %= len(self)
        part = bisect.bisect_right(self.cumulative_sizes, index)
        return self.datasets[part][index - (self.cumulative_sizes[part - 1] if part else 0)]

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]


class ChainDataset(IterableDataset[Any]):
    """Several IterableDatasets, one after another."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self.datasets)

    def __len__(self) -> int:
        return sum(map(len, self.datasets))


def random_split(dataset: Any, lengths: Sequence[Any], generator: Generator | None = None) -> list[Subset[Any]]:
    """Parts that do not overlap, of these lengths or these fractions. The first parts get what rounding leaves."""
    count, sizes = len(dataset), list(lengths)
    if math.isclose(sum(sizes), 1):
        sizes = [math.floor(count * fraction) for fraction in sizes]
        left = count - sum(sizes)
        sizes = [size + len(range(i, left, len(sizes))) for i, size in enumerate(sizes)]
    if sum(sizes) != count or min(sizes, default=0) < 0:
        raise ValueError(f"random_split: the lengths must add up to the {count} examples or to 1, got {list(lengths)}")
    order = shuffled(count, generator)
    return [
        Subset(dataset, order[end - size : end]) for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)
    ]


def table_of(dataset: Any) -> tuple[tuple[Tensor, ...], np.ndarray] | None:
    """If a dataset is only rows of tensors: the tensors, and each example's row."""
    getter = getattr(type(dataset), "__getitem__", None)
    if getter is TensorDataset.__getitem__:
        return dataset.tensors, np.arange(len(dataset))
    if getter is Subset.__getitem__ and (whole := table_of(dataset.dataset)):
        return whole[0], whole[1][np.asarray(dataset.indices, np.int64)]
    return None
