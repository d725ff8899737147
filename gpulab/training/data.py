"""Makes a source of batches from the many things that users pass as data."""

from __future__ import annotations

import numbers
import os
from collections.abc import Iterable, Mapping
from typing import Any

from gpulab.training.sources import ArraySource, Column, IterableSource, Source


def check_count(op: str, name: str, value: Any, least: int = 1) -> None:
    if not isinstance(value, numbers.Integral) or value < least:
        raise ValueError(f"{op}: {name} must be a whole number of at least {least}, got {value!r}")


def _is_array(data: Any) -> bool:
    return hasattr(data, "shape")


def make_source(op: str, x: Any, y: Any, batch_size: int, drop_last: bool = False, with_targets: bool = True) -> Source:
    """A tuple of arrays is several inputs, or if there is no `y`, the inputs and then the targets."""
    check_count(op, "batch_size", batch_size)
    if isinstance(y, str):
        if y not in getattr(x, "columns", ()):
            raise ValueError(f"{op}: y={y!r} must name a column of x, which has {list(getattr(x, 'columns', ()))}")
        x, y = x.drop(columns=y), x[y]
    several = isinstance(x, tuple) and bool(x) and all(map(_is_array, x))
    if y is None and not several and not _is_array(x):
        if isinstance(x, (str, bytes, os.PathLike, Mapping)) or not (isinstance(x, Iterable) or callable(x)):
            raise TypeError(f"{op}: the data must be arrays or an iterable of batches, got a {type(x).__name__}")
        return IterableSource(op, x, with_targets)
    columns = [Column.of(op, part) for part in [*(x if several else [x]), *([] if y is None else [y])]]
    shapes = [tuple(column.values.shape) for column in columns]
    if len({shape[:1] for shape in shapes}) > 1 or not shapes[0]:
        raise ValueError(f"{op}: every array needs one row for each example, but the shapes are {shapes}")
    if not shapes[0][0]:
        if not with_targets:
            return IterableSource(op, [tuple(column.values for column in columns)], with_targets)
        raise ValueError(f"{op}: there are no examples: the shapes are {shapes}")
    return ArraySource(columns, with_targets and len(columns) > 1, int(batch_size), drop_last)


def hold_out(source: Source, share: float, drop_last: bool) -> tuple[Source, Source]:
    """The first examples for training, and the last `share` of them for validation."""
    if not isinstance(source, ArraySource):
        raise ValueError("fit: only arrays can be split by validation=<share>; pass the validation batches instead")
    kept = source.count - round(source.count * share) if 0 < share < 1 else 0
    if not 0 < kept < source.count:
        raise ValueError(f"fit: validation={share} of {source.count} examples leaves one side with none")

    def part(rows: slice, drop_last: bool) -> Source:
        columns = [Column(values[rows], dtype) for values, dtype in source.columns]
        return ArraySource(columns, source.has_target, source.batch_size, drop_last)

    return part(slice(kept), drop_last), part(slice(kept, None), False)


def place(source: Source, resident: bool | None) -> bool:
    """Puts arrays on the device if asked to, or by default if they fit, and says whether they are there."""
    if not isinstance(source, ArraySource):
        return False
    resident = source.fits_device() if resident is None else resident
    source.place(resident)
    return resident
