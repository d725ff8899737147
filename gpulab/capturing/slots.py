"""Tensors that a step takes from Python state and leaves there, such as `weight.grad` or `self.hidden`.

A replay treats those that it finds like arguments, and those that it leaves like results.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gpulab.capturing import trees
from gpulab.capturing.guards import MISSING
from gpulab.dtypes import DType
from gpulab.runtime.device import Device
from gpulab.runtime.memory import Buffer
from gpulab.tensors.storage import Storage
from gpulab.tensors.tensor import Shape, Tensor

_gradient_of, _storage_of, _buffer_of = map(operator.attrgetter, ("_grad", "storage", "buffer"))


class Slot(NamedTuple):
    """An entry of a dict, or an attribute."""

    owner: Any
    key: Any
    label: str

    def get(self) -> Any:
        return self.owner.get(self.key, MISSING) if type(self.owner) is dict else getattr(self.owner, self.key, MISSING)

    def setter(self) -> Callable[[Any], None]:
        return functools.partial(operator.setitem if type(self.owner) is dict else setattr, self.owner, self.key)


class Layout(NamedTuple):
    """A tensor within its buffer."""

    start: int
    nbytes: int
    dtype: DType
    shape: Shape
    strides: Shape
    offset: int
    loss_scaled: bool


class Held(NamedTuple):
    """What a slot holds: the nesting of its tuples, and a buffer and a layout for each tensor in them."""

    slot: Slot
    structure: Any
    leaves: list[tuple[Buffer, Layout] | None]


def can_hold(value: Any) -> bool:
    """Whether it is None, a tensor whose history is over, or a tuple of such."""
    if type(value) is tuple:
        return all(map(can_hold, value))
    return value is None or (type(value) is Tensor and not leads_to_gradients(value))


def leads_to_gradients(x: Tensor) -> bool:
    return x.requires_grad and (x.node is None or x.node.backward is not None)


def held(slot: Slot, value: Any, moved: Mapping[Storage, tuple[Buffer, int]]) -> Held:
    """`moved` gives the places of storages that have moved since."""
    leaves: list[Any] = []
    structure = trees.flatten(value, leaves)
    for i, x in enumerate(leaves):
        if x is not None:
            buffer, start = moved.get(x.storage) or (x.storage.buffer, x.storage.start)
            leaves[i] = buffer, Layout(start, x.storage.nbytes, x.dtype, x.shape, x.strides, x.offset, x.loss_scaled)
    return Held(slot, structure, leaves)


def _numbered(found: list[Held]) -> tuple[list[Buffer], list[Held]]:
    """The buffers, and the same slots with numbers in their places."""
    buffers = list(dict.fromkeys(leaf[0] for each in found for leaf in each.leaves if leaf))
    number: dict[Buffer, Any] = {buffer: i for i, buffer in enumerate(buffers)}
    return buffers, [
        each._replace(leaves=[leaf and (number[leaf[0]], leaf[1]) for leaf in each.leaves]) for each in found
    ]


class Taken:
    """The slots that a step reads. Any tensors that are laid out like the recorded ones will do."""

    def __init__(self, found: list[Held]) -> None:
        self.buffers, self.slots = _numbered(found)

    def present_buffers(self, device: Device) -> list[Buffer] | str:
        """The buffers that the slots hold now, or the name of a slot that does not fit."""
        buffers: dict[int, Buffer] = {}
        for slot, structure, recorded in self.slots:
            leaves: list[Any] = []
            if trees.flatten(slot.get(), leaves) != structure:
                return slot.label
            for x, wanted in zip(leaves, recorded, strict=True):
                if wanted is None and x is None:
                    continue
                if wanted is None or type(x) is not Tensor or leads_to_gradients(x):
                    return slot.label
                storage = x.storage
                layout = storage.start, storage.nbytes, x.dtype, x.shape, x.strides, x.offset, x.loss_scaled
                buffer = storage.usable_buffer(device)
                if layout != wanted[1] or buffers.setdefault(wanted[0], buffer) is not buffer:  # type: ignore[arg-type]
                    return slot.label
        found = list(buffers.values())
        return found if len(set(found)) == len(found) else self.slots[0].slot.label


class Left:
    """The slots that a step fills. Each replay leaves new tensors there, so one that the caller kept stays as it is."""

    def __init__(self, device: Device, found: list[Held]) -> None:
        self.device = device
        self.buffers, self.slots = _numbered(found)
        self.sizes = [buffer.nbytes for buffer in self.buffers]
        self.setters = [each.slot.setter() for each in found]
        self.values: list[Any] = []
        self._owners = [each.slot.owner for each in found if each.leaves != [None]]
        self._only_gradients = all(each.slot.key == "_grad" and isinstance(each.slot.owner, Tensor) for each in found)
        self._gradients: list[Tensor] = []
        self._unshared: object = None

    def prepare(self, in_use: list[Buffer]) -> list[Buffer]:
        """The buffers for this replay to fill. The last ones serve again if nobody else could tell."""
        if self._only_gradients and self._unshared == self._sharing() and set(in_use).isdisjoint(self.buffers):
            return self.buffers
        self.buffers = [Buffer(self.device.pool, nbytes) for nbytes in self.sizes]
        storage = functools.cache(lambda number, *place: Storage(self.device, self.buffers[number], *place))

        def tensor(number: int, layout: Layout) -> Tensor:
            x = Tensor(storage(number, *layout[:2]), *layout[2:6])
            x.loss_scaled = layout.loss_scaled
            return x

        self.values = [
            trees.rebuild(structure, (leaf and tensor(*leaf) for leaf in leaves))  # type: ignore[arg-type]
            for _, structure, leaves in self.slots
        ]
        storage.cache_clear()
        if self._only_gradients:
            self._gradients = [x for x in self.values if x is not None]
            self._unshared = self._sharing()
        return self.buffers

    def fill(self) -> None:
        for put, value in zip(self.setters, self.values, strict=True):
            put(value)

    def _sharing(self) -> object:
        """Who holds the gradients, their parameters apart, and where they lie. A model has hundreds, so no loop."""
        gradients = self._gradients
        in_place = map(operator.is_, map(_gradient_of, self._owners), gradients)
        return (
            list(map(operator.sub, map(sys.getrefcount, gradients), in_place)),
            list(map(sys.getrefcount, map(_storage_of, gradients))),
            list(map(_buffer_of, map(_storage_of, gradients))),
            [buffer.holders for buffer in self.buffers],
        )
