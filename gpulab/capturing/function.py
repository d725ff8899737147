"""`gl.capture`: keeps a function's recordings, and picks the one that is right for a call."""

from __future__ import annotations

import functools
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

from gpulab.capturing import trees
from gpulab.capturing.arguments import Substitution, constant, is_host_data, is_input
from gpulab.capturing.recording import Recording
from gpulab.capturing.slots import numbered
from gpulab.capturing.tracing import TracedCall
from gpulab.graph import mode
from gpulab.ops.creation import tensor
from gpulab.runtime import device as runtime
from gpulab.runtime.device import Device
from gpulab.runtime.origin import users_line
from gpulab.tensors.tensor import Tensor

_SIGNATURES = 16
_RECORDINGS_EACH = 4
# Tracing costs as much as many steps, so it runs up a debt that later calls pay off. Past the limit, a call that has
# no recording runs plainly. A function that can never be replayed is thus tried again once in several hundred calls.
_NEW_SHAPES, _SOMETHING_CHANGED, _NOT_REPLAYABLE, _DEBT_LIMIT = 64, 256, 768, 2048
_PAID_BY_REPLAY, _PAID_BY_PLAIN_CALL = 16, 1


class CapturedFunction:
    """A function that is recorded once for each kind of call and then replayed. See `capture`."""

    def __init__(self, function: Callable[..., Any], optional: bool = False) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self.optional = function, optional
        self.traces = 0  # how often it was recorded, or that was tried
        self.replays = 0
        self.why_plain: str | None = None  # why the last call that had no recording had none
        self._device: Device | None = None
        self._recordings: OrderedDict[Hashable, list[Recording]] = OrderedDict()
        self._debt = self._misses = 0
        self._last_shapes: object = None
        self._warned = False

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
            inputs: list[Tensor] = []
            described = [structure, not kwargs, mode.recording, mode.autocast, stream.fuse]
            for i, leaf in enumerate(leaves):
                if type(leaf) is not Tensor and is_host_data(leaf):
                    leaf = leaves[i] = tensor(leaf)
                if is_input(leaf):
                    inputs.append(leaf)
                    described.append((leaf.shape, leaf.dtype))
                else:
                    described.append(constant(leaf))
            if stream.pending and stream.trace is None and not stream.listeners:
                stream.flush()  # an earlier step's update may start a NaN hunt, which must see this step
            if stream.trace is not None or stream.listeners:
                return self._plainly((args, kwargs), leaves)
            key, changed = tuple(described), None
            for recording in self._recordings.get(key, ()):
                if isinstance(taken := recording.match(), str):
                    changed = changed or taken
                    continue
                if not recording.can_take(inputs, taken):
                    return self._plainly((args, kwargs), leaves)
                if len(self._recordings) > 1:
                    self._recordings.move_to_end(key)
                if self._debt > 0:
                    self._debt -= _PAID_BY_REPLAY
                self._misses, self.replays = 0, self.replays + 1
                return recording.replay(inputs, taken)
            recording = None  # type: ignore[assignment]
            return self._miss(device, key, changed, (args, kwargs), leaves, inputs)

    def _plainly(self, arguments: Any, leaves: list[Any]) -> Any:
        substituted = Substitution(arguments, leaves)
        args, kwargs = substituted.arguments
        try:
            return self.function(*args, **kwargs)
        finally:
            substituted.write_back()

    def _miss(
        self,
        device: Device,
        key: Hashable,
        changed: str | None,
        arguments: Any,
        leaves: list[Any],
        inputs: list[Tensor],
    ) -> Any:
        """A call for which no recording is right."""
        for recordings in self._recordings.values():
            recordings[:] = [recording for recording in recordings if not recording.is_obsolete()]
        self._misses += 1
        has_history = any(isinstance(leaf, Tensor) and leaf.node is not None for leaf in leaves)
        if has_history:
            self.why_plain = "an argument is part of an autograd graph; detach() it, or make it under gl.no_grad()"
        if has_history or self._debt >= _DEBT_LIMIT:
            self._debt -= _PAID_BY_PLAIN_CALL
            self._say_why()
            return self._plainly(arguments, leaves)

        shapes = [(x.shape, x.dtype) for x in inputs]
        if changed is None and key not in self._recordings and shapes != self._last_shapes:
            self._debt, self.why_plain = self._debt + _NEW_SHAPES, "its arguments' shapes keep changing"
        else:
            what = f"`{changed}`" if changed else "what it reads" if key in self._recordings else "a plain argument"
            self._debt += _SOMETHING_CHANGED
            self.why_plain = f"{what} keeps changing; only a tensor's values can change in a replay"
        self._last_shapes, self.traces = shapes, self.traces + 1
        call = TracedCall(device, inputs, self.optional)
        call.run(self.function, arguments, leaves)
        if call.trouble:
            self._debt, self.why_plain = self._debt + _NOT_REPLAYABLE, call.trouble
            self._say_why()
            return call.plain_result()
        recording = Recording(call)
        recordings = self._recordings.setdefault(key, [])
        recordings[:] = [recording, *recordings][:_RECORDINGS_EACH]
        if len(self._recordings) > _SIGNATURES:
            self._recordings.popitem(last=False)
        return recording.replay(inputs, numbered(call.state.taken)[0])

    def _say_why(self) -> None:
        """Once, and not for a step that only sets something up in its first calls."""
        if self._misses >= 3 and not self._warned:
            self._warned = True
            name = "the step" if self.optional else f"capture: {getattr(self, '__name__', 'the function')}"
            text = f"{name} runs plainly, which is slower than a replay, because {self.why_plain}"
            warnings.warn_explicit(text, UserWarning, *users_line())


def capture(function: Callable[..., Any]) -> CapturedFunction:
    """Records a function's GPU work and replays it on later calls, with no Python for each op.

    A call gives what the plain call gives. Tensor and array arguments may change freely, and learning rates, schedules
    and gpulab's random numbers move on at every call. When a shape, a plain argument or any Python value that the
    function reads has changed, it is recorded again. A function that a replay cannot stand for, because it changes
    Python state, prints or draws random numbers on the host, runs plainly, and a warning says why.

    Reading a tensor's value inside the function raises CaptureError, and so does going backward through its result.
    """
    return CapturedFunction(function)


def capture_if_possible(function: Callable[..., Any]) -> CapturedFunction:
    """`capture` for callers whose users did not ask for it: a function that reads a value runs plainly too."""
    return CapturedFunction(function, optional=True)
