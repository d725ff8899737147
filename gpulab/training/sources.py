"""Where batches come from: arrays on the device, arrays on the host, or an iterable."""

from __future__ import annotations

import functools
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from gpulab import dtypes
from gpulab.arithmetic import ceil_div
from gpulab.capturing import capture_if_possible
from gpulab.runtime import device as runtime
from gpulab.runtime import origin
from gpulab.tensors import transfer
from gpulab.tensors.launch import launch
from gpulab.tensors.mapping import copy
from gpulab.tensors.tensor import Tensor, allocate, narrowed
from gpulab.training.columns import Column, Reader, find_in
from gpulab.training.errors import ArgumentValueError
from gpulab.training.fingerprints import checksum, type_and_shape
from gpulab.training.gathering import copy_rows
from gpulab.training.named_inputs import Keys, regroup, spread

_CAPTURED_SHAPES = 8  # recording costs far more than a plain step, so data with ever new shapes runs plainly
_SHUFFLED_ASIDE = 1 << 14  # examples; the GPU would run dry while the training thread shuffled more
_RECALLED_BYTES = 128 << 20  # of an iterable's latest batches are kept, because a fault comes to light late


class Source:
    """`epoch` yields the arguments of each step, from which `take` makes the batch inside the step.

    The first argument stands for the batch's shapes.
    """

    steps_per_epoch: int | None = None
    has_target = True
    keys: Keys = ()
    runs_users_code = False

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.captured_shapes: list[Any] = []  # checkpoints keep it, as plain and captured steps may round differently

    def epoch(self, number: int, first: int = 0) -> Iterator[tuple[Any, ...]]:
        raise NotImplementedError

    def take(self, *arguments: Any) -> Sequence[Tensor]:
        raise NotImplementedError

    def prefetch(self) -> None:
        """The last thing in a step."""

    def last_batch(self) -> tuple[Any, ...] | None:
        return regroup(columns, self.keys) if (columns := self._last_columns()) else None

    def _last_columns(self) -> Sequence[Tensor]:
        raise NotImplementedError

    def go_back(self, epoch: int, batch: int) -> str | None:
        """Makes a recent batch the last one. If a value in it is not finite, says which."""
        raise NotImplementedError

    def forget_recent(self) -> None:
        """No batch so far will be gone back to."""

    def outline(self) -> dict[str, Any]:
        """What must be the same for a place in the data to mean the same."""
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        """The outline, and a checksum of all values that can be read without running the user's code."""
        return self.outline()

    def stepper(self, work: Callable[[Sequence[Any]], Any], captured: bool) -> Callable[..., Any]:
        """A function that takes what `epoch` yields, and does `work` on that batch."""

        def step(*arguments: Any) -> Any:
            with origin.phase("transfer"):
                batch = regroup(self.take(*arguments), self.keys)
            result = work(batch)
            with origin.phase("transfer"):
                self.prefetch()
            return result

        if not captured:
            return step
        replay, shapes = capture_if_possible(step), self.captured_shapes

        def choose(*arguments: Any) -> Any:
            if arguments[0] not in shapes:
                if len(shapes) == _CAPTURED_SHAPES:
                    return step(*arguments)
                shapes.append(arguments[0])
            return replay(*arguments)

        return choose


class ArraySource(Source):
    """Arrays with one example a row. The order of an epoch depends only on `seed` and the epoch's number.

    `examples` are the numbers of the rows to use, if not all.
    """

    def __init__(
        self,
        reader: Reader,
        columns: list[Column],
        has_target: bool,
        batch_size: int,
        drop_last: bool,
        examples: np.ndarray | None = None,
        keys: Keys = (),
    ) -> None:
        super().__init__(reader)
        self.columns, self.has_target, self.examples, self.keys = columns, has_target, examples, keys
        self.count = len(columns[0].values if examples is None else examples)
        self.batch_size = min(batch_size, self.count)
        self.steps_per_epoch: int = (self.count + (0 if drop_last else self.batch_size - 1)) // self.batch_size
        self.seed: int | None = None  # None: in order
        self.current: np.ndarray | None = None  # the examples of this step
        self.upcoming = np.empty(0, np.int32)  # and of the next, padded to a whole batch
        self.on_device: list[Tensor] = []
        self._batch: list[Tensor] = []
        self._table: tuple[Any, np.ndarray] = None, self.upcoming
        self._following: tuple[int, Future[np.ndarray]] | None = None
        self._prefetched: Any = None

    def fits_device(self) -> bool:
        """Whether the data would leave most of the free memory to the model."""
        device = runtime.current()
        sizes = [math.prod(column.values.shape) * column.dtype.itemsize for column in self.columns]
        largest = min(device.info.binding_bytes, device.info.allocation_bytes) - 1024
        return max(sizes) <= largest and sum(sizes) <= (device.info.memory_bytes - device.pool.live) // 4

    def place(self, resident: bool) -> None:
        """Moves the data to the device, or else to the host, from where it streams one batch ahead."""
        if resident:
            self.on_device = self.on_device or [column.to_device() for column in self.columns]
        else:
            self.columns = [column._replace(values=np.asarray(column.values)) for column in self.columns]
        self._batch = [allocate((self.batch_size, *each.values.shape[1:]), each.dtype) for each in self.columns]

    def _batches(self, epoch: int) -> np.ndarray:
        """A row of example numbers for each step."""
        key = "in order" if self.seed is None else (self.seed, epoch)
        if self._table[0] != key:
            number, started = self._following or (None, None)
            self._table = key, started.result() if started and number == epoch else self._order(epoch)
            if self.seed is not None and self.count >= _SHUFFLED_ASIDE:
                shuffler = ThreadPoolExecutor(1)
                self._following = epoch + 1, shuffler.submit(self._order, epoch + 1)
                shuffler.shutdown(wait=False)
        return self._table[1]

    def _order(self, epoch: int) -> np.ndarray:
        dtype = np.int32 if len(self.columns[0].values) < 2**31 else np.int64
        order = np.arange(self.count, dtype=dtype) if self.examples is None else self.examples.astype(dtype)
        if self.seed is not None:
            np.random.default_rng([self.seed, epoch]).shuffle(order)
        order.resize((self.steps_per_epoch, self.batch_size), refcheck=False)
        return order

    def epoch(self, number: int, first: int = 0) -> Iterator[tuple[Any, ...]]:
        table, last = self._batches(number), self.steps_per_epoch - 1
        if first > last:
            return
        if first or self._prefetched is not table:
            self.upcoming = table[first]
            self.prefetch()
        self._prefetched, whole = None, (self.batch_size,)
        for batch in range(first, last):
            self.current, self.upcoming = self.upcoming, table[batch + 1]
            yield whole
        following = self._batches(number + 1)
        self.current, self.upcoming = table[last, : self.count - last * self.batch_size], following[0]
        yield (len(self.current),)
        self._prefetched = following

    def take(self, *arguments: Any) -> Sequence[Tensor]:
        (rows,) = arguments
        return [narrowed(x, 0, 0, rows) for x in self._batch]

    def _write_upcoming(self, values: np.ndarray, out: np.ndarray) -> None:
        in_order = self.seed is None and self.examples is None
        consecutive = in_order and self.upcoming[0] + self.batch_size <= self.count
        copy_rows(values, int(self.upcoming[0]) if consecutive else self.upcoming, out)

    def prefetch(self) -> None:
        """Fetches the next batch now. That runs beside this step's later work, and the next step need not wait."""
        if self.on_device:
            _pick(self.on_device, transfer.feed(lambda: self.upcoming, (self.batch_size,), dtypes.int32), self._batch)
            return
        for column, batch in zip(self.columns, self._batch, strict=True):
            if batch.numel():
                write = functools.partial(self._write_upcoming, column.values)
                copy(transfer.feed_into(write, batch.shape, batch.dtype), out=batch, name="upload")

    def _last_columns(self) -> Sequence[Tensor]:
        if self.current is None:
            return ()
        if not self.on_device:
            return tuple(transfer.upload(column.values[self.current], column.dtype) for column in self.columns)
        batch = [allocate((len(self.current), *x.shape[1:]), x.dtype) for x in self.on_device]
        _pick(self.on_device, transfer.upload(self.current, dtypes.int32), batch)
        return tuple(batch)

    def go_back(self, epoch: int, batch: int) -> str | None:
        self.current = self._order(epoch)[batch, : self.count - batch * self.batch_size]
        return find_in(self.columns, self.has_target, _is_not_finite, self.current)

    def outline(self) -> dict[str, Any]:
        shapes = [type_and_shape(column.dtype, (self.count, *column.values.shape[1:])) for column in self.columns]
        return {"data": shapes, "batches an epoch": self.steps_per_epoch, "batch_size": self.batch_size}

    def describe(self) -> dict[str, Any]:
        return self.outline() | {"the data's checksum": [checksum(each.values, each.dtype) for each in self.columns]}


def _is_not_finite(values: np.ndarray) -> np.ndarray:
    return ~np.isfinite(values)


def _pick(tables: list[Tensor], indices: Tensor, batches: list[Tensor]) -> None:
    threads = min(256, runtime.current().info.threads)
    for examples, batch in zip(tables, batches, strict=True):
        rows, width = batch.shape[0], math.prod(batch.shape[1:])
        launch(
            "training/pick_rows",
            "pick_rows",
            (ceil_div(rows * ceil_div(width, 4), threads),),
            count=examples.shape[0],
            rows=rows,
            width=width,
            indices=indices,
            examples=examples,
            batch=batch,
            THREADS=threads,
            KIND=batch.dtype.kind,
        )


@functools.lru_cache(maxsize=64)
def _signature(*columns: tuple[Any, ...]) -> str:
    """As text, which a capture compares more quickly than nested tuples."""
    return str(list(columns))


class IterableSource(Source):
    """Batches that the user makes: an iterable that is gone through in each epoch, or a function of the epoch."""

    def __init__(
        self, reader: Reader, batches: Iterable[Any] | Callable[[int], Iterable[Any]], with_targets: bool
    ) -> None:
        super().__init__(reader)
        self.op, self.batches, self.with_targets = reader.op, batches, with_targets
        self.current: list[Column] = []
        self.runs_users_code, self.recalls = not isinstance(batches, (list, tuple)), False
        self._recent: deque[tuple[tuple[int, int], list[Column], int]] = deque()  # place, batch and bytes
        self._recent_bytes = 0
        if isinstance(batches, Sized):
            try:
                self.steps_per_epoch = len(batches)
            except TypeError:  # a PyTorch DataLoader over a stream has the method, but no length
                self.steps_per_epoch = None

    def epoch(self, number: int, first: int = 0) -> Iterator[tuple[Any, ...]]:
        batches = iter(self.batches if isinstance(self.batches, Iterable) else self.batches(number))
        if (skipped := sum(1 for _ in itertools.islice(batches, first))) < first:
            raise ArgumentValueError(
                self.op, f"cannot resume after batch {first}, because the data ends after {skipped}"
            )
        return map(self._arguments, batches, zip(itertools.repeat(number), itertools.count(first)))

    def _arguments(self, batch: Any, place: tuple[int, int]) -> tuple[Any, ...]:
        given = batch if isinstance(batch, (tuple, list)) else (batch,)
        parts, self.keys, self.has_target = spread(self.op, given, self.with_targets)
        self.current = columns = self.reader.read(parts, self.has_target)
        if self.reader.may_differ:
            self.reader = self.reader.settled_by(columns, self.has_target)
        if self.with_targets and columns[0].values.shape[:1] == (0,):
            raise ArgumentValueError(self.op, f"a batch is empty: its shape is {columns[0].values.shape}")
        if self.recalls:
            self._remember(place)
        shapes = _signature(*[(x.values.shape, x.dtype.name, isinstance(x.values, Tensor)) for x in columns])
        shapes += str(self.keys) if self.keys else ""
        return shapes, *[x.values for x in columns if isinstance(x.values, Tensor)]

    def _remember(self, place: tuple[int, int]) -> None:
        while self._recent_bytes > _RECALLED_BYTES:
            self._recent_bytes -= self._recent.popleft()[2]
        nbytes = sum([column.values.nbytes for column in self.current])
        self._recent.append((place, self.current, nbytes))
        self._recent_bytes += nbytes

    def forget_recent(self) -> None:
        self._recent.clear()
        self._recent_bytes = 0

    def go_back(self, epoch: int, batch: int) -> str | None:
        self.current = next((columns for place, columns, _ in self._recent if place == (epoch, batch)), [])
        return find_in(self.current, self.has_target, _is_not_finite)

    def outline(self) -> dict[str, Any]:
        return {"data": "an iterable", "batches an epoch": self.steps_per_epoch}

    def take(self, *arguments: Any) -> Sequence[Tensor]:
        tensors = iter(arguments[1:])
        return [
            next(tensors) if isinstance(column.values, Tensor) else self._feed(position)
            for position, column in enumerate(self.current)
        ]

    def _feed(self, position: int) -> Tensor:
        values, dtype, *_ = self.current[position]
        if not values.size:
            return allocate(values.shape, dtype)
        return transfer.feed_into(lambda out: copy_rows(self.current[position].values, 0, out), values.shape, dtype)

    def _last_columns(self) -> Sequence[Tensor]:
        return [column.to_device() for column in self.current]
