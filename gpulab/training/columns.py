"""One of a model's inputs, or its targets, for many examples."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpulab import dtypes, nn
from gpulab.dtypes import DType
from gpulab.tensors import transfer
from gpulab.tensors.tensor import Tensor
from gpulab.training import tables
from gpulab.training.errors import ArgumentTypeError
from gpulab.training.tables import Names

_CHUNK = 1 << 22  # elements that are looked at in one go


def _layers_called(pattern: str) -> tuple[Any, ...]:
    return tuple(kind for name, kind in vars(nn).items() if re.fullmatch(pattern, name))


CONVOLUTIONS = _layers_called(r"Conv\w+")
_TAKING_ANY_TYPE = _layers_called(r"Flatten|Unflatten|Identity|Dropout\w*|\w+Pad\dd|Pixel\w+")
_COMPUTING = CONVOLUTIONS + _layers_called(r"Linear|\w+Norm\w*|(LSTM|RNN|GRU)\w*|\w+Attention|Transformer\w*")


class Column(NamedTuple):
    """The values, the type that they have on the device, and if they were a table, its labels."""

    values: Any  # an array or a tensor
    dtype: DType
    names: Names | None = None
    index: Any = None

    @classmethod
    def of(cls, op: str, data: Any, names: Names | None = None, floats: bool = False) -> Column:
        """Of a table it takes the columns with these `names`, if any. With `floats`, whole numbers become float32."""
        if isinstance(data, Tensor):
            values = data.detach().float() if floats and not data.dtype.is_floating_point else data.detach()
            return cls(values, values.dtype)
        index = data.index if hasattr(data, "iloc") else None
        if tables.is_table(data):
            data = data if names is None else tables.select(op, data, names)
            data, names = tables.to_array(op, data), tuple(data.columns)
        elif hasattr(data, "to_frame") and index is not None:
            data, names = tables.to_array(op, data.to_frame())[:, 0], None if data.name is None else (data.name,)
        else:
            names = None
        try:
            array, dtype = transfer.as_array(_none_as_nan(data))
        except TypeError as error:
            raise ArgumentTypeError(
                op, f"the data must be numbers, and classes must be numbered from 0; {error}"
            ) from None
        return cls(array, dtypes.float32 if floats and not dtype.is_floating_point else dtype, names, index)

    def to_device(self) -> Tensor:
        return self.values if isinstance(self.values, Tensor) else transfer.upload(self.values, self.dtype)

    def find(self, bad: Any, rows: np.ndarray | None = None) -> str | None:
        """Names the first value, of these `rows` or of all, for which `bad` holds, and says where it is."""
        if not self.dtype.is_floating_point or (isinstance(self.values, Tensor) and self.values.isfinite().all()):
            return None
        done = 0
        for part in chunks(self.values if rows is None else self.values[rows]):
            with np.errstate(over="ignore"):
                part = part.astype(self.dtype.numpy, copy=False)
            if (found := bad(part)).any():
                row, *place = map(int, np.unravel_index(found.argmax(), found.shape))
                what = "a missing value (NaN)" if np.isnan(part[row, *place]) else "an infinite value"
                return f"{what} in {self._name_place(done + row if rows is None else int(rows[done + row]), place)}"
            done += len(part)
        return None

    def _name_place(self, row: int, place: list[int]) -> str:
        label = row if self.index is None else self.index[row : row + 1].tolist()[0]
        text = f"row {row}" + (f" (index {label!r})" if label != row else "")
        if self.names:
            return f"column {self.names[place[0] if place else 0]!r}, {text}"
        return f"column {place[0]}, {text}" if len(place) == 1 else f"{text} at {place}" if place else text


def _none_as_nan(data: Any) -> Any:
    if isinstance(data, (list, tuple, np.ndarray)) and (data := np.asarray(data)).dtype == object:
        return np.array(np.where(np.equal(data, np.array(None)), np.nan, data).tolist())
    return data


def chunks(values: Any) -> Iterator[np.ndarray]:
    """An array, memory map or tensor on the host, some rows at a time."""
    values = values if values.ndim else values.reshape(1)
    rows = max(_CHUNK // max(math.prod(values.shape[1:]), 1), 1)
    for first in range(0, len(values), rows):
        yield np.asarray(values[first : first + rows])


def find_in(columns: Sequence[Column], has_target: bool, bad: Any, rows: np.ndarray | None = None) -> str | None:
    """`Column.find` in the inputs and the targets."""
    inputs = len(columns) - has_target
    for position, column in enumerate(columns):
        if found := column.find(bad, rows):
            return f"{found} of {'y' if position == inputs else 'x' if inputs == 1 else f'x[{position}]'}"
    return None


def takes_floats(model: Any) -> bool:
    """Whether the model is known to begin with a layer that cannot take whole numbers."""
    layers = (layer for layer in in_running_order(model) if not _is_chain(layer))
    return type(next((layer for layer in layers if type(layer) not in _TAKING_ANY_TYPE), None)) in _COMPUTING


def in_running_order(model: Any) -> Iterator[Any]:
    """The model and, as far as it is made of Sequentials, its layers."""
    yield model
    for layer in model if _is_chain(model) else ():
        yield from in_running_order(layer)


def _is_chain(model: Any) -> bool:
    return isinstance(model, nn.Sequential) and type(model).forward is nn.Sequential.forward


class Reader(NamedTuple):
    """Makes columns of the inputs and the target, as one model needs them."""

    op: str
    floats: bool
    input_names: tuple[Names | None, ...] = ()
    target_names: Names | None = None
    may_differ: bool = False  # whether a table may have other columns altogether, as in a new training

    def read(self, parts: Sequence[Any], has_target: bool) -> list[Column]:
        inputs = len(parts) - has_target
        names = [*(*self.input_names, *[None] * inputs)[:inputs], self.target_names]
        return [
            Column.of(self.op, part, self._wanted(part, names[position]), self.floats and position < inputs)
            for position, part in enumerate(parts)
        ]

    def _wanted(self, part: Any, names: Names | None) -> Names | None:
        differs = self.may_differ and names and tables.is_table(part) and set(part.columns) != set(names)
        return None if differs else names

    def settled_by(self, columns: Sequence[Column], has_target: bool) -> Reader:
        """For the rest of a training that began with these columns. Arrays leave the earlier names in force."""
        earlier = (*self.input_names, *[None] * len(columns))
        names = [column.names or earlier[i] for i, column in enumerate(columns[: len(columns) - has_target])]
        target = columns[-1].names if has_target and len(columns[-1].names or ()) > 1 else self.target_names
        return self._replace(input_names=tuple(names), target_names=target, may_differ=False)
