"""Calls a model for the shapes and dispatches that it makes, without compiling or running them."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from typing import TypeVar

from gpulab.errors import CaptureError
from gpulab.graph import no_grad
from gpulab.inspect.model.restore_state import without_side_effects
from gpulab.nn.module import Module
from gpulab.runtime import device as runtime
from gpulab.runtime.stream import Trace

T = TypeVar("T")


def dry_run(model: Module, call: Callable[[], T]) -> T:
    """What `call` returns, which should hold no tensor. A model that reads a value is called again, for real."""
    try:
        return _held_back(model, call)
    except CaptureError:
        with without_side_effects(model), no_grad():
            return call()


def _held_back(model: Module, call: Callable[[], T]) -> T:
    stream, trace = runtime.current().stream, Trace()
    with stream.lock:
        try:
            with without_side_effects(model), no_grad(), stream.tracing(trace):
                return call()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            raise
        finally:
            made = {buffers[view.buffer] for each, buffers, _ in trace.dispatches for view in each.written()}
            # A tensor that was kept, as in a cache outside the model, must get its values after all.
            if any(buffer.holders and buffer.address is None and not buffer.pool.host for buffer in made):
                stream.pending += trace.dispatches
