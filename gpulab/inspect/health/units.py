"""Counts, for every activation function that ran, how often each unit passes a gradient.

The functions are found among the dispatches and in the autograd graph, so it does not matter whether a layer, an
`activation=` option or a plain call applied them.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from gpulab import dtypes, graph
from gpulab.graph import Node
from gpulab.inspect.anomaly.operands import operand_name, views
from gpulab.inspect.model.op_graph import OpGraph, Stage, inputs_of, is_users_own
from gpulab.inspect.text import place_label
from gpulab.ops.creation import ones
from gpulab.ops.random import rand
from gpulab.runtime import device as runtime
from gpulab.runtime.compiler.dispatch import Dispatch
from gpulab.runtime.memory.pool import Buffer
from gpulab.runtime.origin import Origin
from gpulab.tensors.storage import Storage
from gpulab.tensors.tensor import Shape, Tensor

# A function's middle, and how far from there its slope has fallen to 4% of the steepest.
_FLAT_BEYOND = {"sigmoid": (0.5, 0.49), "tanh": (0.0, 0.98)}
# Smooth relatives of ReLU, and the input below which their slope is under a thousandth.
_OFF_BELOW = {"gelu": -3.9, "gelu_tanh": -3.9, "silu": -9.0, "swiglu": -9.0, "softplus": -7.0}
_OFF_BELOW |= {"mish": -9.0, "elu": -7.0, "hardswish": -3.0}
_CUTS = ("clamp", "maximum", "minimum", "hardtanh", "hardsigmoid")
_RECURRENT = ("rnn", "lstm", "gru")


@dataclass(eq=False)
class Site:
    """One activation function of the network, with all its repeats. `counts` has a number for each unit.

    For the `test` "dead", it counts the cases in which the unit passed a gradient, and for "saturated" those in which
    it was flat. At the network's end a flat output is only a sure answer. There the test is "stuck", which counts those
    that the loss pulls the other way. `counts` is None if the test could not be made, and then `obstacle` says why.
    """

    function: str
    origin: Origin
    test: str
    stage: Stage | None
    after: str  # the layer of the matmul before it
    cases: int = 0
    counts: Tensor | None = None
    output: Tensor | None = None
    obstacle: str = ""

    def add(self, marked: Tensor, axis: int) -> None:
        if marked.ndim < 2:  # one example
            marked, axis = marked.reshape(1, -1), 1
        counts = marked.float().sum([each for each in range(marked.ndim) if each != axis % marked.ndim])
        self.counts = counts if self.counts is None else self.counts + counts
        self.cases += marked.numel() // counts.numel()


class _Result(NamedTuple):
    function: str
    origin: Origin
    value: Tensor
    matmuls: int  # how many ran before it


@dataclass
class Tap:
    """Listens to a forward pass. Dispatches also show what the graph omits: frozen layers, and recurrent cells."""

    results: dict[Buffer, _Result] = field(default_factory=dict)
    matmuls: list[Dispatch] = field(default_factory=list)
    unrecorded: list[tuple[str, Origin, int]] = field(default_factory=list)
    random: set[Buffer] = field(default_factory=set)

    @contextmanager
    def listening(self) -> Iterator[None]:
        stream = runtime.current().stream
        listeners, stream.listeners = stream.listeners, (*stream.listeners, self._hear)
        try:
            yield
        finally:
            stream.listeners = listeners

    def _hear(self, dispatch: Dispatch) -> None:
        call, buffers, origin = dispatch
        function, settings = call.function, dict(call.values)
        if call.name == "rand" or (function and self.random.issuperset(buffers[:-1] or [None])):
            self.random.add(buffers[-1])
        if call.shader.name.startswith(("matmul/", "conv/")):
            self.matmuls.append(dispatch._replace(buffers=()))
        elif function in _OFF_BELOW or function in _CUTS:
            self.unrecorded.append((function, origin, len(self.matmuls)))
        elif function in ("relu", *_FLAT_BEYOND):
            self._keep(function, dispatch, 0)
        elif call.shader.name.startswith("recurrent/"):
            gated = "gru" if settings["GRU"] else "lstm"
            cell = gated if settings["GATES"] > 1 else "relu" if settings["RELU"] else "tanh"
            self._keep(cell, dispatch, next(i for i in views(call) if operand_name(call, i) == "gates"))

    def _keep(self, function: str, dispatch: Dispatch, position: int) -> None:
        view = views(dispatch.call)[position]
        buffer = dispatch.buffers[view.buffer]
        if buffer.layout is not None and view.dtype.is_floating_point:
            value = Tensor(Storage(runtime.current(), buffer, 0, buffer.nbytes), view.dtype, *buffer.layout)
            self.results[buffer] = _Result(function, dispatch.origin, value, len(self.matmuls))


class Census:
    """Finds the `sites` of a forward pass. Those at the network's end are counted when backward reaches them."""

    def __init__(self, ops: OpGraph, tap: Tap, has_loss: bool) -> None:
        self._ops, self._tap, self._has_loss = ops, tap, has_loss
        self._sites: dict[tuple[object, ...], Site] = {}
        with graph.UnrecordedPhase("backward"):
            for node in ops.nodes:
                self._visit(node)
            self._visit_unrecorded()
        self.sites = list(self._sites.values())

    def _site(self, function: str, origin: Origin, test: str, stage: Stage | None, after: str, units: int = 0) -> Site:
        key = function, *origin[:2], test, stage or after.partition("#")[0], units
        return self._sites.setdefault(key, Site(function, origin, test, stage, after))

    def _visit(self, node: Node) -> None:
        ops, stage, own = self._ops, self._ops.stage_before(node), is_users_own(node)
        saved = [x for x in node.saved if isinstance(x, Tensor)]
        results = [found for x in saved if (found := self._tap.results.get(x.storage.buffer))]
        result = next((each for each in results if each.origin == node.origin), None)
        shape = ops.layouts[node][0]
        if stage is None or ops.computes_weight(node) or not shape or 0 in shape:
            return
        axis = self._unit_axis(stage, shape, next((x.strides for x in saved if x.shape == shape), ()))

        def site(function: str, test: str, units: int = shape[-1 if axis is None else axis]) -> Site:
            return self._site(function, node.origin, test, stage, stage.layer, units)

        along = (1 if len(shape) > 3 else -1) if axis is None else axis
        if result is not None and not own and node.name in (*_RECURRENT, result.function):
            del self._tap.results[result.value.storage.buffer]
            if node.name in _RECURRENT:
                _count(site(result.function, _test_of(result.function)), result.value, -1)
            elif node in ops.hidden:
                _count(site(node.name, _test_of(node.name)), saved[0], along)
            else:
                self._watch_end(site(node.name, "stuck"), node, saved[0], along)
        elif node not in ops.hidden or node in stage.nodes:
            return
        elif node.name in _OFF_BELOW and not own:
            site(node.name, "dead").add(saved[0] > _OFF_BELOW[node.name], along)
        elif node.name == "exp" and not own and any(user.name in ("add", "sub") for user in ops.users[node]):
            site("exp", "saturated").obstacle = f"the formula with exp at {_place(node.origin)} is not a known function"
        else:
            if axis is not None and (position := self._gated_input(node, shape, saved)) is not None:
                site(node.name, "dead").add(self._slope(node, position) != 0, axis)
            if own:
                site(node.name, "saturated").obstacle = f"it is not known where {node.name} is meant to be flat"

    def _unit_axis(self, stage: Stage, shape: Shape, strides: Shape) -> int | None:
        """The units may have been moved since. A transposition leaves a linear layer's side by side in memory."""
        units = self._ops.layouts[stage.nodes[0]][0][stage.axis]
        adjacent = [axis for axis, stride in enumerate(strides) if stride == 1 and stage.axis == -1]
        axes = [axis for axis in (*adjacent, stage.axis, -1, 1) if -len(shape) <= axis < len(shape)]
        return next((axis for axis in axes if shape[axis] == units), None)

    def _gated_input(self, node: Node, shape: Shape, saved: list[Tensor]) -> int | None:
        """For a ReLU that is written by hand, or what may be one: which of the op's inputs it acts on."""
        inputs = [i for i, edge in enumerate(node.edges) if edge and edge[2] == shape and isinstance(edge[0], Node)]
        if len(inputs) != 1 or node.outputs != 1:
            return None
        if is_users_own(node) or node.name in _CUTS:
            return inputs[0]
        masks = [x for x in saved if x.shape == shape and 0 not in x.strides]
        is_masked = node.name in ("where", "mul") and len(list(inputs_of(node))) == 1 and len(masks) == 1
        return inputs[0] if is_masked and masks[0].storage.buffer not in self._tap.random else None  # not dropout

    def _slope(self, node: Node, position: int) -> Tensor:
        """Zero where the op passes no gradient. Equal gradients would cancel in a norm or a softmax of the user's."""
        assert node.backward is not None
        shape, dtype = self._ops.layouts[node]
        gradient = (rand(shape) + 1).to(dtype) if is_users_own(node) else ones(shape, dtype=dtype)
        found = node.backward(gradient, *node.saved)[position]
        return gradient * 0 if found is None else found if isinstance(found, Tensor) else found()

    def _watch_end(self, site: Site, node: Node, output: Tensor, axis: int) -> None:
        site.output = output
        if self._has_loss:
            node.hooks = (node.hooks or {}) | {site: (0, functools.partial(_count_stuck, site, output, axis))}
        else:
            site.obstacle = f"only targets can tell whether the last {site.function} is flat on the right side"

    def _visit_unrecorded(self) -> None:
        """The functions between two matmuls that the graph does not hold, since nothing before them is learned."""
        matmuls = self._tap.matmuls
        for function, origin, value, count in self._tap.results.values():
            is_recurrent = bool(count) and matmuls[count - 1].call.name in [f"{op}_input" for op in _RECURRENT]
            if (0 < count < len(matmuls) or is_recurrent) and value.ndim:
                call, _, made = matmuls[count - 1]
                axis = 1 if value.ndim > 2 and call.name.startswith("conv") else -1
                site = self._site(function, origin, _test_of(function), None, made.layer, value.shape[axis])
                _count(site, value, axis)
        recorded = {(node.name, node.origin) for node in self._ops.nodes}
        for function, origin, count in self._tap.unrecorded:
            if (function, origin) not in recorded and 0 < count < len(matmuls):
                site = self._site(function, origin, "dead", None, matmuls[count - 1].origin.layer)
                site.obstacle = f"no gradient goes through the {function} at {_place(origin)}"


def _place(origin: Origin) -> str:
    return place_label(origin.file, origin.line)


def _test_of(function: str) -> str:
    return "dead" if function == "relu" else "saturated"


def _is_flat(function: str, output: Tensor) -> Tensor:
    if function == "relu":
        return output == 0
    if function in ("lstm", "gru"):  # each unit's four or three gates lie together, and the third is a tanh
        gates = output.unflatten(-1, (-1, 4))[..., : 4 if function == "lstm" else 3]
        flat = _is_flat("sigmoid", gates)
        flat[..., 2] = _is_flat("tanh", gates[..., 2])
        return flat.flatten(-2)
    middle, reach = _FLAT_BEYOND[function]
    return (output.to(dtypes.float32) - middle).abs() > reach


def _count(site: Site, output: Tensor, axis: int) -> None:
    flat = _is_flat(site.function, output)
    site.add(~flat if site.test == "dead" else flat, axis)
    site.output = output if site.output is None else site.output


def _count_stuck(site: Site, output: Tensor, axis: int, gradient: Tensor) -> None:
    outward = -1 if site.function == "relu" else output - _FLAT_BEYOND[site.function][0]
    site.add(_is_flat(site.function, output) & (gradient * outward > 0), axis)
