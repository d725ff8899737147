"""The autograd graph that ops record for backward, and the modes that govern it."""

from __future__ import annotations

import functools
import inspect
import itertools
import threading
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, NamedTuple, TypeAlias, TypeVar

from gpulab import dtypes
from gpulab.dtypes import DType
from gpulab.errors import NeedsFloatsError
from gpulab.runtime import device as runtime
from gpulab.runtime.origin import current_origin, phase
from gpulab.tensors.devices import check_device
from gpulab.tensors.mapping import apply, layout_of
from gpulab.tensors.tensor import Shape, Tensor, contiguous_strides

Outputs = TypeVar("Outputs", bound=Tensor | Sequence[Tensor])
LinearMap = Callable[[Tensor], Tensor]

_order = itertools.count()


class Mode(threading.local):
    recording = True
    autocast: DType | None = None
    observer: Any = None  # inside `gl.values` or `gl.patch`: every op must then run once, as it is written


mode = Mode()


# Where an input's gradient goes: to a leaf, or to a node and which of its outputs; then its shape and type.
Edge: TypeAlias = "tuple[Node | Tensor, int, Shape, DType]"
# A saved tensor's position and version, and what it is in the graph: an edge, an output of the saving op, or nothing.
Source: TypeAlias = "tuple[int, int, Edge | int | None]"


class StandIn(NamedTuple):
    """Saved in place of an input: its cast, or its copy in another shape. Backward is given the value."""

    value: Tensor
    input: Tensor


class Node:
    """One op in the autograd graph."""

    __slots__ = (
        "backward",
        "differentiable",
        "edges",
        "hooks",
        "name",
        "order",
        "origin",
        "outputs",
        "saved",
        "sources",
        "twin",
        "uses_float16",
    )

    def __init__(self, name: str, edges: list[Edge | None], backward: Callable[..., Any], outputs: int) -> None:
        self.name, self.edges, self.outputs = name, edges, outputs
        self.backward: Callable[..., Any] | None = backward
        self.saved: list[Any] = []
        self.sources: list[Source] = []
        self.differentiable = False
        self.twin: tuple[Callable[..., Any], list[Any], list[Source]] | None = None  # with its inputs, as saved
        self.order = next(_order)
        self.origin = current_origin()
        self.hooks: dict[object, tuple[int, Callable[[Tensor], Tensor | None]]] | None = None
        self.uses_float16: bool = mode.autocast is dtypes.float16
        for edge in edges:
            if edge and isinstance(edge[0], Node) and edge[0].uses_float16:
                self.uses_float16 = True

    def release(self) -> None:
        self.backward, self.saved, self.sources, self.edges, self.twin = None, [], [], [], None

    @property
    def place(self) -> str:
        return f"{self.name} at {self.origin.file}:{self.origin.line}"

    def __repr__(self) -> str:
        return f"<{self.name} backward>"


def edge_to(x: Any) -> Edge | None:
    if isinstance(x, Tensor) and x.requires_grad:
        return x.node or x, x.output, x.shape, x.dtype
    return None


def needs_gradient(*inputs: Any) -> bool:
    """Whether an op on these inputs will be recorded."""
    for x in inputs if mode.recording else ():  # noqa: SIM110  (a generator takes three times as long)
        if isinstance(x, Tensor) and x.requires_grad:
            return True
    return False


def record(
    name: str,
    outputs: Outputs,
    inputs: Sequence[Any],
    backward: Callable[..., Any],
    saved: Sequence[Any] = (),
    *,
    differentiable: bool = False,
    twin: Callable[..., Any] | None = None,
) -> Outputs:
    """Notes that `outputs` were made from `inputs`, and returns them.

    `backward(*output_gradients, *saved)` returns an entry for each input: its gradient, None, or a function that
    makes it and is called only if it is needed. With several outputs, the gradient of an unused one is None. A
    gradient may have any floating type and the broadcast shape. It runs without autocast, and gets its tensors only
    through `saved`, where changes in place are caught.

    `create_graph=True` records a `differentiable` backward, or else differentiates `twin(*inputs)`, which is the op
    written in plain ops and keeps the inputs alive. With neither, a second derivative is refused.
    """
    if not mode.recording:
        return outputs
    edges = [edge_to(x) for x in inputs]
    if any(edges):
        results: Any = (outputs,) if isinstance(outputs, Tensor) else outputs
        node = Node(name, edges, backward, len(results))
        node.differentiable = differentiable
        if saved:
            node.saved, node.sources = _kept(saved, results)
        if twin:
            stand_ins = {id(x.input): x for x in saved if isinstance(x, StandIn)}
            node.twin = twin, *_kept([stand_ins.get(id(x), x) for x in inputs], ())
        for position, result in enumerate(results):
            if result.dtype.is_floating_point:
                result.node, result.output, result._requires_grad = node, position, True
    return outputs


def _kept(values: Sequence[Any], results: Sequence[Tensor]) -> tuple[list[Any], list[Source]]:
    """Tensors are detached, because an op that saves its own output would otherwise form a cycle."""
    kept: list[Any] = list(values)
    sources: list[Source] = []
    for position, x in enumerate(values):
        source: Edge | int | None
        if isinstance(x, StandIn):
            source, x = edge_to(x.input), x.value
        elif isinstance(x, Tensor):
            source = edge_to(x)
            for output, result in enumerate(results):
                if x is result and x.dtype.is_floating_point:
                    source = output
        else:
            continue
        kept[position] = x.detach()
        sources.append((position, x.storage.version, source))
    return kept, sources


def record_linear(name: str, x: Tensor, forward: LinearMap, adjoint: LinearMap) -> Tensor:
    """`forward(x)`, a linear map made outside the graph. Each of the two maps is the other's gradient, for ever."""
    if not mode.recording:
        return forward(x)
    with no_grad():
        out = forward(x).detach()
    return record(name, out, (x,), lambda g: (record_linear(name, g, adjoint, forward),), differentiable=True)


class _GradMode:
    """Sets whether ops are recorded, as a context or a decorator. A decorated generator has it only while it runs."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = bool(enabled)
        self._before: list[bool] = []

    def __enter__(self) -> None:
        self._before.append(mode.recording)
        mode.recording = self._enabled

    def __exit__(self, *error: object) -> None:
        mode.recording = self._before.pop()

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def plain(*args: Any, **kwargs: Any) -> Any:
            with _GradMode(self._enabled):
                return function(*args, **kwargs)

        def generating(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            generator, sent = function(*args, **kwargs), None
            with closing(generator):
                while True:
                    try:
                        with _GradMode(self._enabled):
                            value = generator.send(sent)
                    except StopIteration as end:
                        return end.value
                    sent = yield value

        return functools.wraps(function)(generating if inspect.isgeneratorfunction(function) else plain)


class set_grad_enabled(_GradMode):
    """Turns the recording of the autograd graph on or off: from now on, or as a context or a decorator."""

    def __init__(self, mode: bool) -> None:
        super().__init__(mode)
        super().__enter__()

    def __enter__(self) -> None:
        if not self._before:
            super().__enter__()

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if self._before:
            self.__exit__()
        return super().__call__(function)


class UnrecordedPhase(phase):
    """A phase of the step whose ops run without autograd or autocast."""

    def __enter__(self) -> None:
        super().__enter__()
        self._modes = mode.recording, mode.autocast
        mode.recording, mode.autocast = False, None

    def __exit__(self, *error: object) -> None:
        mode.recording, mode.autocast = self._modes
        super().__exit__()


def no_grad(function: Callable[..., Any] | None = None, /) -> Any:
    """Inside it, as a context or a decorator, ops record no autograd graph."""
    return _GradMode(False) if function is None else _GradMode(False)(function)


def enable_grad(function: Callable[..., Any] | None = None, /) -> Any:
    """Records the autograd graph again inside `no_grad`."""
    return _GradMode(True) if function is None else _GradMode(True)(function)


def inference_mode(mode: bool | Callable[..., Any] = True) -> Any:
    """`no_grad`, or with False `enable_grad`."""
    return no_grad(mode) if callable(mode) else _GradMode(not mode)


def is_grad_enabled() -> bool:
    """Whether ops record the autograd graph at present."""
    return mode.recording


@contextmanager
def autocast(
    device_type: Any = None, dtype: DType | None = None, enabled: bool = True, cache_enabled: bool | None = None
) -> Iterator[None]:
    """Inside it, matmuls and convolutions run in half precision, with float32 sums and float32 weights.

    The type is bfloat16, unless the device's cooperative matrices take only float16. Then `backward` scales the
    loss, and the optimisers skip a step whose gradients overflowed, all on the device.
    The first argument is any device's name, as in PyTorch, or else `enabled`.
    """
    if isinstance(device_type, (bool, int)):
        device_type, enabled = None, bool(device_type)
    check_device("autocast", device_type)
    if dtype is dtypes.float32:  # programs choose their precision by this argument alone
        dtype, enabled = None, False
    if dtype is None:
        info = runtime.current().info
        only_float16 = info.matrix_shape("float16") and not info.matrix_shape("bfloat16")
        dtype = dtypes.float16 if only_float16 else dtypes.bfloat16
    elif dtype not in (dtypes.float16, dtypes.bfloat16):
        raise TypeError(f"autocast: the type must be float16, bfloat16 or float32, not {dtype}")
    before, mode.autocast = mode.autocast, dtype if enabled else None
    try:
        yield
    finally:
        mode.autocast = before


def matmul_operands(op: str, *tensors: Tensor) -> list[Tensor]:
    """The operands of a matmul in the one type that it runs in, outside the autograd graph: half under autocast."""
    dtype = tensors[0].dtype
    for x in tensors:
        if not x.dtype.is_floating_point:
            raise NeedsFloatsError(op, x.dtype)
        dtype = dtypes.promote(dtype, x.dtype)
    dtype = mode.autocast or dtype
    return [x.detach() if x.dtype is dtype else _shared_cast(x, dtype) for x in tensors]


def _shared_cast(x: Tensor, dtype: DType) -> Tensor:
    """Matmuls of one input share its copy, for as long as the autograd graph keeps that alive anyway."""
    device, source = runtime.current(), x.storage
    trace = device.stream.trace
    key = dtype, layout_of(x), source.version, trace and trace.identity
    if source.cast and source.cast[0] == key and (made := source.cast[1]()) is not None and x.is_contiguous():
        source.usable_buffer(device)
        if not made.buffer.error:
            return Tensor(made, dtype, x.shape, contiguous_strides(x.shape))
    cast = apply("copy", x, dtype=dtype, name="cast")
    source.cast = key, weakref.ref(cast.storage)
    return cast
