"""Makes a batch of a list of examples."""

from __future__ import annotations

import copy
import numbers
import operator
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from gpulab.capturing.arguments import is_host_data
from gpulab.errors import type_name
from gpulab.ops.creation import arange, as_tensor, tensor
from gpulab.ops.joining import stack
from gpulab.tensors import transfer
from gpulab.tensors.tensor import Tensor, strided


def default_collate(batch: Sequence[Any]) -> Any:
    """Stacks the examples' tensors, arrays and numbers into tensors. Their tuples become lists; dicts stay dicts."""
    first = batch[0]
    if isinstance(first, (str, bytes)):
        return batch
    if isinstance(first, (numbers.Number, np.bool_)):
        return tensor(np.array(batch))
    if isinstance(first, Tensor) or is_host_data(first):
        if len(shapes := {x.shape if isinstance(x, (Tensor, np.ndarray)) else tuple(np.shape(x)) for x in batch}) > 1:
            raise ValueError(
                f"default_collate: cannot stack examples of shapes {sorted(shapes)}; pad them in a collate_fn, "
                "as with nn.utils.rnn.pad_sequence"
            )
        return _stacked(batch) if isinstance(first, Tensor) else _uploaded(batch)
    if not isinstance(first, (Mapping, Sequence)):
        raise TypeError(f"default_collate: an example holds a {type_name(first)}; convert it, or pass a collate_fn")
    if len(lengths := set(map(len, batch))) > 1:
        raise ValueError(f"default_collate: the examples have {sorted(lengths)} items; pad them in a collate_fn")
    return _like(first, lambda key: default_collate(tuple(map(operator.itemgetter(key), batch))))


def default_convert(data: Any) -> Any:
    """One example with its arrays as tensors, for a loader with `batch_size=None`."""
    if is_host_data(data) or isinstance(data, (np.number, np.bool_)):
        return tensor(data)
    is_nested = isinstance(data, (Mapping, Sequence)) and not isinstance(data, (str, bytes))
    return _like(data, lambda key: default_convert(data[key])) if is_nested else data


def _like(container: Any, part: Callable[[Any], Any]) -> Any:
    if isinstance(container, Mapping):
        made = copy.copy(container) if isinstance(container, MutableMapping) else {}
        made.update({key: part(key) for key in container})
        return made
    parts = list(map(part, range(len(container))))
    return type(container)(*parts) if hasattr(container, "_fields") else parts


def _uploaded(batch: Sequence[Any]) -> Tensor:
    if isinstance(batch[0], np.ndarray):
        return tensor(np.array(batch))
    arrays, dtypes = zip(*map(transfer.as_array, batch), strict=True)
    return tensor(np.array(arrays), dtypes[0])


def _stacked(batch: Sequence[Any]) -> Tensor:
    """Examples are often rows or windows of one tensor. Then one gather takes them all."""
    rows = [x if isinstance(x, Tensor) else as_tensor(x) for x in batch]
    first, width = rows[0], rows[0].numel()
    alike = all(x.storage is first.storage and x.strides == first.strides and not x.requires_grad for x in rows)
    if not (alike and width and first.is_contiguous()):
        return stack(rows)
    starts, total = np.array([x.offset for x in rows]), first.storage.nbytes // first.dtype.itemsize
    if (starts % width).any():
        picked = strided(first, (total,), (1,), -first.offset)[tensor(starts)[:, None] + arange(width)]
    else:
        table = strided(first, (total // width, width), (width, 1), -first.offset)
        picked = table.index_select(0, tensor(starts // width))
    return picked.reshape(len(rows), *first.shape)
