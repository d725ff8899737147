"""Sees each call of PyTorch while a model is read: notes the user's line, and steers round what export cannot take."""

from __future__ import annotations

import os
import random
import sys
import traceback
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.fx import traceback as node_notes

from gpulab.importing.program import Place

_NOT_THE_USERS = f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}", "<frozen"
_MOST_GUARDS = 48  # past that, as with Swin's windows, symbols take as long as a hundred exports without them

# PyTorch finds a recurrent layer's shapes by unrolling it, which is slow and fixes the length. This op stands for it.
_RECURRENT = {torch.lstm: "lstm", torch.gru: "gru", torch.rnn_tanh: "tanh", torch.rnn_relu: "relu"}
torch.library.define(
    "gpulab::recurrent",
    "(str kind, Tensor x, Tensor[] state, Tensor[] weights, bool has_bias, int layers, float dropout, bool training, "
    "bool both_ways, bool batch_first) -> Tensor[]",
)


@torch.library.register_fake("gpulab::recurrent")
def _recurrent_shapes(kind: str, x: Any, state: list[Any], *settings: Any) -> list[Any]:
    return [x.new_empty(*x.shape[:2], state[0].shape[-1] * (1 + settings[-2])), *map(torch.empty_like, state)]


def users_place(frames: Iterable[tuple[FrameType, int]]) -> Place:
    for frame, line in frames:
        if frame.f_code.co_qualname == "Export._run":
            break
        file = frame.f_code.co_filename
        if not file.startswith(_NOT_THE_USERS):
            return file, line
    return None


class HostDraw(Exception):
    """The model drew a random number from Python's or NumPy's generator."""


def _host_states() -> tuple[Any, ...]:
    numbers = np.random.get_state(legacy=False)["state"]
    return random.getstate(), numbers["pos"], numbers["key"][0]


class _Interceptor(torch.overrides.TorchFunctionMode):
    """Notes the user's line on each node. Export's own stack traces keep only functions that are called `forward`."""

    def __init__(self, places: dict[Place, int], shapes: Any) -> None:
        super().__init__()
        self.places, self.shapes = places, shapes
        self.host_states = _host_states()
        self.draws: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(self.shapes.guards) > _MOST_GUARDS:
            raise OverflowError("too much depends on the sizes")
        if _host_states() != self.host_states:
            raise HostDraw
        place = users_place(traceback.walk_stack(sys._getframe(1)))
        node_notes.set_stack_trace([str(self.places.setdefault(place, len(self.places)))])
        # LayerDrop asks `torch.rand([]) < p` even where p is 0, and then the answer is known.
        is_draw = function is torch.Tensor.lt or function is torch.Tensor.__lt__
        if is_draw and id(args[0]) in self.draws and type(args[1]) in (int, float) and args[1] <= 0:
            return torch.tensor(False)
        if function in _RECURRENT and len(args) == 9 and isinstance(args[3], bool):
            x, state, *others = args
            states = [state] if isinstance(state, torch.Tensor) else list(state)
            return tuple(torch.ops.gpulab.recurrent(_RECURRENT[function], x, states, *others))
        if function is torch.Tensor.cuda:  # there is one device, and while the model is read it is the CPU
            return args[0]
        if function is torch.Tensor.to and args[1:] and isinstance(args[1], (str, int, torch.device)):
            args = (args[0], "cpu", *args[2:])
        result = function(*args, **{name: "cpu" if name == "device" else x for name, x in (kwargs or {}).items()})
        if function is torch.rand and not result.ndim:
            self.draws[id(result)] = result
        return result


@contextmanager
def intercepted(places: dict[Place, int], shapes: Any) -> Iterator[None]:
    """Inside it, a node's stack trace is its place's number in `places`. `shapes` is the export's ShapeEnv."""
    with (
        # PyTorch's transformer layers look at a mask's values only to choose among their own kernels.
        patch.object(torch.backends.mha, "get_fastpath_enabled", lambda: False),
        patch.object(torch.nn.modules.transformer, "_detect_is_causal_mask", lambda _, hint, size=0: hint is True),
        # Marks say which layer is running, so export's own slow search for each layer's name is left out.
        patch.object(torch.nn.Module, "__call__", torch.nn.Module._wrapped_call_impl),
        node_notes.preserve_node_meta(),
        _Interceptor(places, shapes),
    ):
        yield
