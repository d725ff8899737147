"""`gl.capture`: keeps a function's recordings, and picks the one that is right for a call."""

from __future__ import annotations

import contextlib
import functools
import inspect
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from gpulab.capturing import trees
from gpulab.capturing.recording import Recording
from gpulab.errors import CaptureError
from gpulab.graph import mode
from gpulab.ops.creation import tensor
from gpulab.runtime import device as runtime
from gpulab.runtime.device import Device
from gpulab.runtime.stream import Trace
from gpulab.tensors.tensor import Tensor

_SIGNATURES = 16
_RECORDINGS_EACH = 4
_PATIENCE = 32  # recordings in a row, with no replay, before a warning


class CapturedFunction:
    """A function that is recorded once for each kind of call and then replayed. See `capture`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.traces = 0  # how often the function itself has run
        self._device: Device | None = None
        self._recordings: OrderedDict[Hashable, list[Recording]] = OrderedDict()
        self._misses = 0

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        device = runtime.current()
        with device.lock:
            if device is not self._device:
                self._device, self._recordings = device, OrderedDict()
            leaves: list[Any] = []
            structure = trees.flatten((args, kwargs) if kwargs else args, leaves)
            stream = device.stream
            plain = stream.trace is not None or stream.listeners
            inputs: list[Tensor] = []
            described = [structure, not kwargs, mode.recording, mode.autocast, stream.fuse]
            for i, leaf in enumerate(leaves):
                if isinstance(leaf, np.ndarray):
                    leaf = leaves[i] = tensor(leaf)
                if _is_input(leaf):
                    inputs.append(leaf)
                    described.append((leaf.shape, leaf.dtype))
                elif not plain:
                    described.append(_constant(leaf))
            if plain:
                return self._call(structure, leaves, bool(kwargs), inputs)
            key = tuple(described)
            for recording in self._recordings.get(key, ()):
                if recording.applies() and not recording.is_obsolete():
                    self._misses = 0
                    if len(self._recordings) > 1:
                        self._recordings.move_to_end(key)
                    if recording.can_take(inputs):
                        return recording.replay(inputs)
                    return self._call(structure, leaves, bool(kwargs), inputs)
            return self._record(device, key, functools.partial(self._call, structure, leaves, bool(kwargs)), inputs)

    def _call(self, structure: Any, leaves: list[Any], named: bool, inputs: list[Tensor]) -> Any:
        """Runs the function itself, with `inputs` in the places of its tensor arguments."""
        given = iter(inputs)
        rebuilt = trees.rebuild(structure, (next(given) if _is_input(leaf) else leaf for leaf in leaves))
        return self.function(*rebuilt[0], **rebuilt[1]) if named else self.function(*rebuilt)

    def _record(self, device: Device, key: Hashable, call: Callable[..., Any], inputs: list[Tensor]) -> Any:
        for recordings in self._recordings.values():
            recordings[:] = [recording for recording in recordings if not recording.is_obsolete()]
        seen_before = key in self._recordings
        self.traces += 1
        self._misses += 1
        if self._misses == _PATIENCE:
            warnings.warn(
                f"capture: {getattr(self, '__name__', 'the function')} is recorded anew on every call, which is slow. "
                "A shape or a plain argument keeps changing, or it replaces a tensor that it should change in place.",
                stacklevel=3,
            )
        recording = Recording(device, call, inputs, Trace(guards=_named_object_guards(self.function)))
        recordings = self._recordings.setdefault(key, [])
        if seen_before or not recording.made_state:
            recordings[:] = [recording, *recordings][:_RECORDINGS_EACH]
        if len(self._recordings) > _SIGNATURES:
            self._recordings.popitem(last=False)
        return recording.replay(inputs)


def capture(function: Callable[..., Any]) -> CapturedFunction:
    """Records a function's GPU work and replays it on later calls, with no Python for each op.

    Tensor and array arguments may change freely. It is recorded again for a new shape, type or plain argument, after
    `train()` or `eval()`, and when a layer, or a model, optimiser or tensor that it names, is replaced. Learning rates,
    schedules and random numbers move on at every call. All other Python values, and Python side effects such as
    `print`, are fixed when it is recorded.

    Each call returns new tensors, which have no history. Reading a value inside the function raises CaptureError.
    """
    return CapturedFunction(function)


def capture_if_possible(function: Callable[..., Any]) -> CapturedFunction:
    """`capture` for callers whose users did not ask for it."""
    return CapturedFunction(function)


def _is_input(leaf: Any) -> bool:
    """A tensor that gathers gradients is state, and is known by identity like a model."""
    return type(leaf) is Tensor and not leaf.requires_grad


class _Identity:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def _constant(leaf: Any) -> Hashable:
    if isinstance(leaf, Tensor):
        if leaf.node is not None:
            raise CaptureError("capture: an argument has history, which a replay cannot extend; detach() it")
        return _Identity(leaf)
    if not isinstance(leaf, Hashable):
        raise CaptureError(f"capture: cannot tell when an argument of type {type(leaf).__name__} has changed")
    return type(leaf), leaf


def _named_object_guards(function: Callable[..., Any]) -> dict[object, tuple[Callable[[], object], object]]:
    """Guards on the models, optimisers and tensors that the function names, which running a cell again replaces."""
    function = inspect.unwrap(function)
    readers: list[Callable[[], Any]] = []
    function = getattr(function, "__func__", function)
    if inspect.isfunction(function):
        readers += [functools.partial(function.__globals__.get, name) for name in function.__code__.co_names]
        readers += [functools.partial(getattr, cell, "cell_contents") for cell in function.__closure__ or ()]
    guards: dict[object, tuple[Callable[[], object], object]] = {}
    for read in readers:
        with contextlib.suppress(ValueError):  # a variable that is not assigned yet
            value = read()
            if isinstance(value, Tensor) or hasattr(type(value), "state_dict"):
                guards[read] = functools.partial(_still_is, read, weakref.ref(value)), True
    return guards


def _still_is(read: Callable[[], Any], reference: weakref.ref[Any]) -> bool:
    value = read()
    return value is not None and value is reference()
