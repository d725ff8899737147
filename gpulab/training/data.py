"""Makes a source of batches from the many things that users pass as data."""

from __future__ import annotations

import numbers
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gpulab.errors import type_name
from gpulab.ops.creation import tensor
from gpulab.tensors.tensor import Tensor
from gpulab.training import tables
from gpulab.training.columns import Column, Reader, find_in, in_running_order, takes_floats
from gpulab.training.errors import ArgumentTypeError, ArgumentValueError
from gpulab.training.foreign import is_from_pytorch, refuse_pytorch_model
from gpulab.training.named_inputs import regroup, spread
from gpulab.training.notes import notes_of
from gpulab.training.sources import ArraySource, IterableSource, Source
from gpulab.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler, SequentialSampler, default_collate
from gpulab.utils.data.dataset import table_of


def check_count(op: str, name: str, value: Any, least: int = 1) -> None:
    if not isinstance(value, numbers.Integral) or value < least:
        raise ArgumentValueError(op, f"{name} must be a whole number of at least {least}, got {value!r}")


def _is_array(data: Any) -> bool:
    return hasattr(data, "shape")


def _is_examples(data: Any) -> bool:
    return _is_array(data) or _is_rows(data) or isinstance(data, Mapping)


def _is_rows(data: Any) -> bool:
    """Whether this is a list of examples that are written out as numbers, rather than a list of batches."""
    if not isinstance(data, list) or not data:
        return False
    first = data[0][0] if isinstance(data[0], tuple) and data[0] else data[0]
    while isinstance(first, list) and first and not isinstance(data[0], tuple):
        first = first[0]
    return first is None or isinstance(first, (numbers.Number, np.bool_))


def reader_for(op: str, model: Any) -> Reader:
    """A trained model that has been put at the front of a Sequential still picks its columns."""
    refuse_pytorch_model(op, model)
    names = next((found for layer in in_running_order(model) if (found := notes_of(layer).input_names)), ())
    return Reader(op, takes_floats(model), names, notes_of(model).target_names)


def read_arguments(op: str, model: Any, arguments: Sequence[Any]) -> tuple[Any, ...]:
    """A model's arguments, with arrays and tables read as `fit` reads them. Float tensors keep their autograd graph."""
    arguments, keys, _ = spread(op, arguments, False)
    arrays = {place: each for place, each in enumerate(arguments) if _is_array(each) and not np.isscalar(each)}
    read = dict(zip(arrays, reader_for(op, model).read(list(arrays.values()), False), strict=True))
    columns = [
        each if place not in read or (isinstance(each, Tensor) and each.requires_grad) else read[place].to_device()
        for place, each in enumerate(arguments)
    ]
    return regroup(columns, keys)


def read_batch(op: str, model: Any, x: Any, y: Any) -> tuple[tuple[Any, ...], Tensor | None]:
    """One batch's inputs and its target, if any, on the device and read as `fit` reads them."""
    if isinstance(y, str):
        x, y = tables.split_off_target(op, x, y)
    given = [*(x if type(x) is tuple else (x,)), *([] if y is None else [y])]
    parts, keys, has_target = spread(op, given, y is not None)
    tensors = [column.to_device() for column in reader_for(op, model).read(parts, has_target)]
    if tensors and tensors[0].shape[:1] == (0,):
        raise ValueError(f"{op} has no examples: its shape is {tensors[0].shape}")
    batch = regroup(tensors, keys)
    return (batch[:-1], batch[-1]) if has_target else (batch, None)


def unpack_loader(x: Any) -> tuple[tuple[Tensor, ...], int, bool, bool] | None:
    """The tensors, `batch_size`, `drop_last` and `shuffle` of a loader that does only what `fit` does with arrays."""
    if type(x) is not DataLoader or x.collate_fn is not default_collate or type(x.batch_sampler) is not BatchSampler:
        return None
    batches, order, table = x.batch_sampler, x.batch_sampler.sampler, table_of(x.dataset)
    shuffles = type(order) is RandomSampler and not order.replacement and order.generator is None
    is_whole = (shuffles or type(order) is SequentialSampler) and len(order) == len(x.dataset)
    if not (table and is_whole and len(batches)):
        return None
    tensors, rows = table
    if not np.array_equal(rows, np.arange(len(tensors[0]))):
        tensors = tuple(each.detach().index_select(0, tensor(rows)) for each in tensors)
    return tensors, batches.batch_size, batches.drop_last, shuffles


def make_source(
    reader: Reader, x: Any, y: Any, batch_size: int, drop_last: bool = False, with_targets: bool = True
) -> Source:
    """A tuple of arrays is several inputs, or if there is no `y`, the inputs and then the targets."""
    check_count(op := reader.op, "batch_size", batch_size)
    if isinstance(y, str):
        x, y = tables.split_off_target(op, x, y)
    several = isinstance(x, tuple) and bool(x) and all(map(_is_examples, x))
    if y is None and not several and not _is_examples(x):
        if (isinstance(x, Dataset) or is_from_pytorch(x)) and hasattr(x, "__getitem__") and not isinstance(x, Iterable):
            raise ArgumentTypeError(op, "a Dataset gives single examples; pass DataLoader(dataset, batch_size=...)")
        if isinstance(x, (str, bytes, os.PathLike)) or not (isinstance(x, Iterable) or callable(x)):
            raise ArgumentTypeError(op, f"the data must be arrays or an iterable of batches, got a {type_name(x)}")
        return IterableSource(reader, x, with_targets)
    parts, keys, has_target = spread(op, [*(x if several else [x]), *([] if y is None else [y])], with_targets)
    columns = reader.read(parts, has_target)
    shapes = [tuple(column.values.shape) for column in columns]
    if len({shape[:1] for shape in shapes}) > 1 or not shapes[0]:
        raise ArgumentValueError(op, f"every array needs one row for each example, but the shapes are {shapes}")
    if not shapes[0][0]:
        if not with_targets:
            return IterableSource(reader, [regroup([column.values for column in columns], keys)], with_targets)
        raise ArgumentValueError(op, f"there are no examples: the shapes are {shapes}")
    # Reading a memory map, or any array for a prediction, would take about as long again as the work itself.
    if any(map(tables.is_table, parts)) or (with_targets and not any(isinstance(part, np.memmap) for part in parts)):
        _refuse_missing(op, columns, has_target)
    reader = reader.settled_by(columns, has_target)
    return ArraySource(reader, columns, has_target, int(batch_size), drop_last, keys=keys)


def _refuse_missing(op: str, columns: list[Column], has_target: bool) -> None:
    if found := find_in(columns, has_target, np.isnan):
        raise ArgumentValueError(
            op,
            f"there is {found}. Fill such values in, or drop their rows. If the model or the loss deals with "
            "NaN itself, pass the data as an iterable of batches.",
        )


def validation_source(source: Source, validation: Any, y: Any, batch_size: int) -> Source:
    """Validation data of its own, read as the training data was. `y` is what `fit` got."""
    if isinstance(validation, Iterator):
        raise ArgumentValueError(
            "fit", "validation is read many times, and an iterator only once; pass a list or a function"
        )
    target = y if isinstance(y, str) and tables.is_table(validation) else None
    if isinstance(source, ArraySource) and isinstance(validation, (tuple, list)) and len(validation) == 2:
        is_pair = not isinstance(validation[1], tuple) and (type(validation) is tuple or _is_array(validation[1]))
        validation, target = validation if is_pair else (validation, None)
    held_out = make_source(source.reader._replace(op="fit: validation"), validation, target, batch_size)
    both_arrays = isinstance(source, ArraySource) and isinstance(held_out, ArraySource)
    if both_arrays and source.has_target and not held_out.has_target:
        raise ArgumentValueError("fit", "the validation data needs its targets too")
    source.reader = source.reader if isinstance(source, ArraySource) else held_out.reader._replace(op="fit")
    return held_out


def place(source: Source, resident: bool | None) -> bool:
    """Puts arrays on the device if asked to, or by default if they fit, and says whether they are there."""
    if not isinstance(source, ArraySource):
        return False
    resident = source.fits_device() if resident is None else resident
    source.place(resident)
    return resident
