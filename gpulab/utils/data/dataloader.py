"""The loader, which joins a dataset, a sampler and a collate function."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic

from gpulab.errors import type_name
from gpulab.ops.creation import tensor
from gpulab.runtime import device as runtime
from gpulab.tensors.generator import Generator
from gpulab.utils.data.collating import default_collate, default_convert
from gpulab.utils.data.dataset import Example, IterableDataset, table_of
from gpulab.utils.data.sampler import (
    BatchSampler,
    RandomSampler,
    SequentialSampler,
    as_list,
    check_positive,
    count_batches,
    in_batches,
)


def get_worker_info() -> None:
    """None, as in PyTorch's main process: there are no workers."""


class DataLoader(Generic[Example]):
    """A dataset's examples in batches, as tensors. The arguments are PyTorch's.

    It runs in this process, while the GPU works on the last batch, so those about workers and pinning change nothing.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        # By name, so that one which derives from PyTorch's class counts too.
        self._is_stream = any(kind.__name__ == IterableDataset.__name__ for kind in type(dataset).__mro__)
        if not hasattr(dataset, "__getitem__"):
            raise TypeError(
                f"DataLoader: a dataset needs __getitem__ or to be an IterableDataset, got {type_name(dataset)}"
            )
        orders = bool(shuffle) + (sampler is not None) + (batch_sampler is not None)
        if self._is_stream and orders:
            raise ValueError("DataLoader: an IterableDataset has its own order, and takes no shuffle or sampler")
        if orders > 1:
            raise ValueError("DataLoader: pass only one of shuffle, sampler and batch_sampler")
        if batch_sampler is not None and (batch_size != 1 or drop_last):
            raise ValueError("DataLoader: a batch_sampler makes the batches, so leave out batch_size and drop_last")
        if batch_size is not None:
            check_positive("DataLoader", "batch_size", batch_size)
        elif drop_last:
            raise ValueError("DataLoader: drop_last needs a batch_size")
        if sampler is None and not self._is_stream:
            sampler = RandomSampler(dataset, generator=generator) if shuffle else SequentialSampler(dataset)
        if batch_sampler is not None:
            batch_size = None
        elif batch_size is not None and sampler is not None:
            batch_sampler = BatchSampler(sampler, batch_size, drop_last)
        self.dataset, self.batch_size, self.drop_last, self.generator = dataset, batch_size, drop_last, generator
        self.sampler: Any = sampler
        self.batch_sampler: Any = batch_sampler
        self.collate_fn = collate_fn or (
            default_collate if batch_size or batch_sampler is not None else default_convert
        )
        self.num_workers, self.pin_memory = num_workers, pin_memory

    def __iter__(self) -> Iterator[Any]:
        for batch in self._batches():
            yield batch
            # The GPU starts on this batch while the next is made, and a loop that reads nothing finds its plan again.
            if (device := runtime.current_if_open()) is not None:
                device.stream.flush()

    def _batches(self) -> Iterator[Any]:
        dataset, collate = self.dataset, self.collate_fn
        if self._is_stream:
            return map(collate, in_batches(dataset, self.batch_size, self.drop_last) if self.batch_size else dataset)
        if self.batch_sampler is None:
            return (collate(dataset[index]) for index in as_list(self.sampler))
        batches = map(as_list, self.batch_sampler)
        if collate is default_collate and (table := table_of(dataset)):
            tensors, rows = table
            return ([x.index_select(0, picked) for x in tensors] for picked in (tensor(rows[each]) for each in batches))
        if fetch := getattr(dataset, "__getitems__", None):
            return map(collate, map(fetch, batches))
        return (collate([dataset[index] for index in batch]) for batch in batches)

    def __len__(self) -> int:
        if self._is_stream:
            return count_batches(self.dataset, self.batch_size or 1, self.drop_last)
        return len(self.sampler if self.batch_sampler is None else self.batch_sampler)
