"""Parameters that one dispatch updates, with their state laid out end to end as they are."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from gpulab import dtypes
from gpulab.capturing import guard
from gpulab.ops.creation import as_tensor, full, zeros
from gpulab.optim.optimizer import State
from gpulab.runtime import device as runtime
from gpulab.tensors import packing
from gpulab.tensors.mapping import copy
from gpulab.tensors.packing import CHUNK
from gpulab.tensors.storage import Storage
from gpulab.tensors.tensor import Tensor, contiguous_strides, narrowed, strided


class Bank:
    """The optimiser's `state` holds views of a bank. When the user changes its entries, a new bank takes them in."""

    def __init__(self, parameters: list[Tensor], initial: dict[str, float], movable: bool) -> None:
        self.parameters, self.movable, self.starts = parameters, movable, packing.starts(parameters)
        self.shapes, self.initial = [x.shape for x in parameters], initial
        self.names = ("step", *initial) if initial else ()
        with _outside_recording():  # or every replay would start afresh
            self.steps = zeros(self.starts[-1] // CHUNK, dtype=dtypes.int32)
            self.filled = packing.filled(parameters)
            self.state = {name: full((self.starts[-1],), float(value)) for name, value in initial.items()}
        # Users see only the count of a parameter's first chunk, through a storage that counts their writes alone.
        held = self.steps.storage
        self.shown_steps = Storage(held.device, held.buffer, held.start, held.nbytes)
        self.views: dict[Tensor, dict[str, Tensor]] = {}
        self._has_just_moved = False

    def serves(self, parameters: list[Tensor], initial: dict[str, float], movable: bool, state: State) -> bool:
        return (
            [*map(id, parameters)] == [*map(id, self.parameters)]
            and ([x.shape for x in parameters], initial, movable) == (self.shapes, self.initial, self.movable)
            and self.is_shown_in(state)
        )

    def is_shown_in(self, state: State) -> bool:
        """Whether the user has left its part of `state` alone."""
        for x in self.parameters:
            entry, views = state.get(x, {}), self.views.get(x, {})
            if any(entry.get(name) is not views.get(name) for name in self.names):
                return False
        return not self.shown_steps.changes

    def take_in(self, state: State, live: set[int]) -> None:
        """Copies its parameters' entries. Tensors that are `live` go on showing the state, now in this bank."""
        copies = []
        for position, x in enumerate(self.parameters):
            entry = state.get(x, {})
            if not (found := {name: entry[name] for name in self.initial if entry.get(name) is not None}):
                continue
            found["step"] = entry.get("step", 1)  # PyTorch's SGD counts no steps: momentum means that it has made one
            views, (start, end) = self._views_of(position), self.starts[position : position + 2]
            targets = views | {"step": narrowed(self.steps, 0, start // CHUNK, (end - start) // CHUNK)}
            for name, value in found.items():
                copies.append((as_tensor(value).detach(), targets[name]))
                if id(value) in live:
                    live.remove(id(value))
                    value.data, views[name] = views[name], value
            self.views[x] = views
            entry.update(views)
        _carry(copies)

    def show(self, first: int, end: int, state: State) -> None:
        """Gives entries to those that take their first step."""
        for position in range(first, end) if self.names and len(self.views) < len(self.parameters) else ():
            if (x := self.parameters[position]) not in self.views:
                self.views[x] = self._views_of(position)
                state.setdefault(x, {}).update(self.views[x])

    def runs(self) -> Iterator[tuple[int, int]]:
        """The ranges of neighbours that have gradients."""
        gaps = [position for position, parameter in enumerate(self.parameters) if parameter.grad is None]
        first = 0
        for end in (*gaps, len(self.parameters)):
            if first < end:
                yield first, end
            first = end + 1

    def packed_weights(self, parameters: list[Tensor]) -> Tensor | None:
        """A run as one flat tensor, or None if it must be updated through a copy.

        Parameters that have moved are brought back, but not twice in a row: then another optimiser wants them too.
        """
        if (weights := packing.packed_view(parameters)) is not None:
            self._has_just_moved = False
        elif self.movable and not self._has_just_moved:
            pack_weights(self.parameters)
            weights, self._has_just_moved = packing.packed_view(parameters), True
        return weights

    def _views_of(self, position: int) -> dict[str, Any]:
        shape, start = self.shapes[position], self.starts[position]
        views = {name: strided(x, shape, contiguous_strides(shape), start) for name, x in self.state.items()}
        return {"step": Tensor(self.shown_steps, self.steps.dtype, (), (), start // CHUNK)} | views


def pack_weights(parameters: Sequence[Tensor]) -> None:
    """Moves parameters end to end. Inside a recording they keep what it has done to them so far."""
    stream = runtime.current().stream
    if stream.trace is None or packing.packed_view(parameters) is not None:
        packing.pack(parameters)
        return
    held = [Storage(x.storage.device, x.storage.buffer, x.storage.start, x.storage.nbytes) for x in parameters]
    with _outside_recording():
        packing.pack(parameters)
    _carry([(Tensor(old, x.dtype, x.shape, x.strides), x) for old, x in zip(held, parameters, strict=True)])


def _carry(copies: list[tuple[Tensor, Tensor]]) -> None:
    """Copies to be made once. A recording that holds them is not replayed, and if it fails the values still arrive."""
    if copies and runtime.current().stream.trace is not None:
        guard(_carry, object)
        with _outside_recording():
            _carry(copies)
    for source, target in copies:
        copy(source, out=target)


@contextmanager
def _outside_recording() -> Iterator[None]:
    stream = runtime.current().stream
    is_recording = stream.trace is not None
    with stream.tracing(None):
        yield
        if is_recording:
            stream.flush()
