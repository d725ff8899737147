"""Tensors that a step takes from Python state and leaves there, such as `weight.grad` or `self.hidden`.

A replay treats those that it finds like arguments, and those that it leaves like results.
"""

from __future__ import annotations

import functools
import operator
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gpulab.capturing import trees
from gpulab.capturing.guards import MISSING
from gpulab.dtypes import DType
from gpulab.runtime.device import Device
from gpulab.runtime.memory.pool import Buffer
from gpulab.tensors.storage import Storage
from gpulab.tensors.tensor import Shape, Tensor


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
    """Whether it is None, a tensor whose backward is over, or a tuple of such."""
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


def numbered(found: list[Held]) -> tuple[list[Buffer], list[Held]]:
    """The buffers, and the same slots with numbers in their places."""
    buffers = list(dict.fromkeys(leaf[0] for each in found for leaf in each.leaves if leaf))
    number: dict[Buffer, Any] = {buffer: i for i, buffer in enumerate(buffers)}
    return buffers, [
        each._replace(leaves=[leaf and (number[leaf[0]], leaf[1]) for leaf in each.leaves]) for each in found
    ]


class Taken:
    """The slots that a step reads. Any tensors that are laid out like the recorded ones will do."""

    def __init__(self, found: list[Held]) -> None:
        self.slots = found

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

    def __init__(self, device: Device, found: list[Held], sizes: list[int]) -> None:
        self.device, self.slots, self.sizes = device, found, sizes
        self.setters = [each.slot.setter() for each in found]
        self._cleared = [each.slot.setter() for each in found if each.leaves == [None] and each.structure is None]
        self._owners = [each.slot.owner for each in found if each.leaves != [None]]
        self._only_gradients = all(isinstance(owner, Tensor) for owner in self._owners)
        self._last_buffers: list[weakref.ref[Buffer]] = []
        self._unshared: object = None

    def prepare(self, in_use: list[Buffer]) -> list[Buffer]:
        """The buffers for this replay to fill. The last gradients serve again if only their parameters have them."""
        if self._unshared is not None and not in_use and self._sharing() == self._unshared:
            buffers: list[Any] = list(map(operator.call, self._last_buffers))
            if None not in buffers:  # so their ids are still theirs
                return buffers
        self._unshared = None
        return [Buffer(self.device.pool, nbytes) for nbytes in self.sizes]

    def fill(self, buffers: list[Buffer]) -> None:
        if self._unshared is not None:
            for put in self._cleared:
                put(None)
            return
        self._put_new_tensors(buffers)
        if self._only_gradients:
            self._last_buffers, self._unshared = list(map(weakref.ref, buffers)), self._sharing()

    def _put_new_tensors(self, buffers: list[Buffer]) -> None:
        storages: dict[tuple[int, ...], Storage] = {}

        def tensor(number: Any, layout: Layout) -> Tensor:
            if (place := (number, *layout[:2])) not in storages:
                storages[place] = Storage(self.device, buffers[number], *layout[:2])
            x = Tensor(storages[place], *layout[2:6])
            x.loss_scaled = layout.loss_scaled
            return x

        for put, (_, structure, leaves) in zip(self.setters, self.slots, strict=True):
            put(trees.rebuild(structure, (leaf and tensor(*leaf) for leaf in leaves)))

    def _sharing(self) -> object:
        """Which gradients are in place, and who holds them, their views or their buffers."""
        count = sys.getrefcount
        try:
            return [
                (count(x._grad), count(own := x._grad.storage), own.serial, id(own.buffer), own.buffer.holders)
                for x in self._owners
            ]
        except AttributeError:  # one is None
            return None
