"""Spares an op the work of choosing its kernels again when it meets the same shapes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec

from gpulab.runtime import device as runtime
from gpulab.runtime.cache import WeighedCache
from gpulab.runtime.compiler.dispatch import Call, Dispatch
from gpulab.runtime.device import Device
from gpulab.runtime.memory.pool import Buffer
from gpulab.runtime.origin import current_origin
from gpulab.runtime.per_device import PerDevice
from gpulab.runtime.stream import Trace
from gpulab.tensors.tensor import Tensor

P = ParamSpec("P")

_REMEMBERED_CALLS = 1 << 16


class _Script(NamedTuple):
    """Calls over numbered buffers: the arguments', then the device's own, then temporaries of these sizes."""

    calls: list[tuple[Call, list[int]]]
    residents: list[Buffer]
    temporaries: list[int]
    written: list[int]  # the arguments that change


@PerDevice
def _scripts() -> WeighedCache[tuple[Any, ...], _Script]:
    return WeighedCache(_REMEMBERED_CALLS)


def repeatable(function: Callable[P, None]) -> Callable[P, None]:
    """Runs a function once for each set of layouts and other arguments, and from then on repeats its dispatches.

    The function may only add dispatches that follow from those. It may not read values, or keep what it allocates.
    """

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        device = runtime.current()
        key: list[Any] = [function, device.revision, *kwargs]
        tensors, buffers = [], []
        for x in (*args, *kwargs.values()):
            if isinstance(x, Tensor):
                key += x.dtype, x.offset, x.storage.start, x.shape, x.strides
                tensors.append(x)
                buffers.append(x.storage.usable_buffer(device))
            else:
                key.append(x)
        stream = device.stream
        if stream.trace is not None or stream.listeners or len(set(buffers)) < len(buffers):
            return function(*args, **kwargs)
        scripts = _scripts()
        if (script := scripts.get(signature := tuple(key))) is None:
            with stream.tracing(trace := Trace()):
                function(*args, **kwargs)
            script = scripts.add(signature, _write_script(trace.dispatches, buffers), len(trace.dispatches) + len(key))
        return _play(script, device, tensors, buffers)

    return run


def _write_script(dispatches: list[Dispatch], given: list[Buffer]) -> _Script:
    others = list(dict.fromkeys(b for dispatch in dispatches for b in dispatch.buffers if b not in given))
    residents, temporaries = [b for b in others if b.holders], [b for b in others if not b.holders]
    number = {buffer: i for i, buffer in enumerate(given + residents + temporaries)}
    written = {number[buffers[view.buffer]] for call, buffers, _ in dispatches for view in call.written()}
    return _Script(
        [(call, [number[buffer] for buffer in buffers]) for call, buffers, _ in dispatches],
        residents,
        [buffer.nbytes for buffer in temporaries],
        [i for i in written if i < len(given)],
    )


def _play(script: _Script, device: Device, tensors: list[Tensor], buffers: list[Buffer]) -> None:
    origin = current_origin()
    for i in script.written:
        tensors[i].storage.changes += 1
        buffers[i].origin = buffers[i].origin or origin
    buffers += script.residents
    buffers += [Buffer(device.pool, nbytes) for nbytes in script.temporaries]
    device.stream.extend([Dispatch(call, tuple([buffers[i] for i in used]), origin) for call, used in script.calls])
