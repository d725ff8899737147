"""Row-major copies that stand in for views.

gpulab lays some results out otherwise than PyTorch, as convolutions do with their channels, and code for PyTorch takes
a `view` of them. That becomes a copy, and a change in place of either tensor is written through to the other.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator

from gpulab.graph import mode, set_grad_enabled
from gpulab.ops.elementwise.operators import clone
from gpulab.ops.regions import may_overlap
from gpulab.tensors.storage import Storage
from gpulab.tensors.tensor import Tensor, contiguous_strides


class Mirror:
    """The copy's storage holds this, and so the source. The source's storage holds it weakly."""

    def __init__(self, source: Tensor, copy: Tensor) -> None:
        self.source, self.tensor, self.storage = source, weakref.ref(copy), weakref.ref(copy.storage)

    def copy(self) -> Tensor:
        held, x = self.tensor(), self.source
        return Tensor(self.storage(), x.dtype, x.shape, contiguous_strides(x.shape)) if held is None else held


def _root(x: Tensor) -> Tensor:
    return x if x.base is None else x.base


def can_mirror(x: Tensor) -> bool:
    """Not if its elements share memory; nor a parameter, which an optimiser's shader would change unseen."""
    return type(_root(x)) is Tensor and not may_overlap(x.shape, x.strides)


def mirrored(x: Tensor, values: Tensor | None = None) -> Tensor:
    """A row-major copy that follows x, and that x follows. It may start with other `values`."""
    copy = clone(x if values is None else values)
    copy.storage.mirror = mirror = Mirror(x, copy)
    if x.storage.mirrors is None:
        x.storage.mirrors = weakref.WeakSet()
    x.storage.mirrors.add(mirror)
    return copy


def _links(storage: Storage) -> Iterator[tuple[Mirror, Tensor, Tensor]]:
    """Each mirror that touches a storage, with its tensor there and its tensor elsewhere."""
    if storage.mirror is not None:
        yield storage.mirror, storage.mirror.copy(), storage.mirror.source
    for mirror in sorted(storage.mirrors or (), key=lambda mirror: mirror.copy().storage.serial):
        yield mirror, mirror.source, mirror.copy()


def write_through(changed: Tensor, assign: Callable[[Tensor, Tensor], Tensor], by: Mirror | None = None) -> None:
    """Carries a change in place on. One that was made through `detach()` or `.data` stays out of the graph."""
    for mirror, here, there in _links(changed.storage):
        if mirror is not by:
            with set_grad_enabled(mode.recording and _root(here) is _root(changed)):
                write_through(assign(there, here), assign, mirror)
