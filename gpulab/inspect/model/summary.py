"""`gl.summary`: a model's layers with their shapes, parameters, FLOPs, memory and time, and the graph between them."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpulab.autograd.engine import grad
from gpulab.capturing.arguments import tensors_of
from gpulab.errors import type_name
from gpulab.graph import enable_grad
from gpulab.importing import example_of
from gpulab.inspect.model.calls import Call, Follower, Work, named_calls
from gpulab.inspect.model.dry_run import dry_run
from gpulab.inspect.model.restore_state import without_side_effects
from gpulab.inspect.profiler.profile import profile
from gpulab.inspect.text import ABSENT, device_label, format_count, format_time, text_table
from gpulab.nn.module import Module
from gpulab.ops.creation import ones_like
from gpulab.runtime import device as runtime
from gpulab.runtime.memory.pool import format_bytes
from gpulab.runtime.vulkan.adapters import DeviceInfo
from gpulab.tensors.tensor import Shape
from gpulab.training.data import read_arguments
from gpulab.training.foreign import refuse_pytorch_model
from gpulab.training.objective import forward

COLUMNS = ("layer", "kind", "output", "parameters", "FLOPs", "memory", "forward", "backward")
_EXAMPLE_BATCH = 32
_MOST_ROWS = 48  # unless a depth is asked for
_TIMED_RUNS = 2


class LayerSummary(NamedTuple):
    """One call of a layer. Every figure includes the layers inside it; times are None where none was measured."""

    name: str
    kind: str
    settings: str
    depth: int
    is_leaf: bool  # whether no row shows its inside
    shapes: tuple[Shape, ...]  # of its outputs
    parameters: int
    flops: int  # forward
    output_bytes: int
    forward_us: float | None
    backward_us: float | None

    @property
    def total_us(self) -> float:
        return (self.forward_us or 0.0) + (self.backward_us or 0.0)


class GraphNode(NamedTuple):
    """An input, a layer, or the ops that a container does between its layers. `after` lists the nodes that feed it."""

    label: str
    layer: LayerSummary | None
    shape: Shape | None
    after: tuple[int, ...]


@dataclass(frozen=True, repr=False)
class Summary:
    """What `summary` found, as plain data that holds no tensor. `whole` is the row of the model itself."""

    whole: LayerSummary
    layers: list[LayerSummary]
    graph: list[GraphNode]
    input_shapes: tuple[Shape, ...]
    trainable: int
    parameter_bytes: int
    activation_bytes: int
    device: DeviceInfo

    def cells(self, layer: LayerSummary) -> list[str]:
        """A layer's text under COLUMNS."""
        is_fused = layer.flops and layer.forward_us == 0
        return [
            layer.name,
            layer.kind,
            format_shapes(layer.shapes[:1]),
            f"{layer.parameters:,}" if layer.parameters else ABSENT,
            format_count(layer.flops),
            format_bytes(layer.output_bytes) if layer.output_bytes else ABSENT,
            "fused" if is_fused else format_time(layer.forward_us or None),
            format_time(layer.backward_us or None),
        ]

    def totals(self) -> dict[str, str]:
        whole = self.whole
        totals = {"parameters": f"{whole.parameters:,}"}
        if self.trainable != whole.parameters:
            totals["trainable"] = f"{self.trainable:,}"
        totals["weights"] = format_bytes(self.parameter_bytes)
        if self.input_shapes:
            totals |= {"activations": format_bytes(self.activation_bytes), "forward FLOPs": format_count(whole.flops)}
        times = {"forward": whole.forward_us, "backward": whole.backward_us}
        return totals | {name: format_time(us) for name, us in times.items() if us}

    def caption(self) -> str:
        if not self.input_shapes:
            return "Give it an input to see shapes, FLOPs and times."
        where = f", timed on {device_label(self.device)}" if self.whole.forward_us is not None else ""
        return f"input {format_shapes(self.input_shapes)}{where}"

    def __repr__(self) -> str:
        rows = [["  " * (layer.depth - 1) + layer.name, *self.cells(layer)[1:]] for layer in self.layers]
        totals = ", ".join(f"{name} {value}" for name, value in self.totals().items())
        return "\n".join([f"{self.whole.kind}: {self.caption()}", text_table(COLUMNS, rows, COLUMNS[3:]), totals])


def format_shapes(shapes: tuple[Shape, ...]) -> str:
    return ", ".join(str(list(shape)) for shape in shapes) or ABSENT


def summary(model: Module, *inputs: Any, depth: int | None = None, timed: bool = True) -> Summary:
    """The layers of any model, with shapes, parameters, FLOPs, memory and GPU time: `print(gl.summary(model, x))`.

    `inputs` are the model's arguments; a Net or an imported model needs none. `depth` is how many levels of nested
    layers to list, by default as many as fit a page. The times are sums of dispatches, forward and backward, with
    fusion as it is; with `timed=False` nothing runs on the device.

    The model, its gradients and the random state stay as they were.
    """
    refuse_pytorch_model("summary", model)
    if not isinstance(model, Module):
        raise TypeError(f"summary: expected an nn.Module, got {type_name(model)}")
    if depth is not None and depth < 1:
        raise ValueError(f"summary: depth must be at least 1, not {depth}")
    inputs = inputs or example_of(model)
    if not inputs and hasattr(model, "example_input"):
        inputs = (model.example_input(_EXAMPLE_BATCH),)
    if len(inputs) == 1 and isinstance(inputs[0], tuple) and {type(size) for size in inputs[0]} == {int}:
        raise TypeError(f"summary: needs an input, not its shape; pass gl.randn{inputs[0]}")
    inputs = read_arguments("summary", model, inputs)
    info = runtime.current().info
    if inputs:
        follower = dry_run(model, lambda: Follower(model, inputs))
        calls, work = follower.calls, follower.work
    else:
        calls, work = _without_running(model), []
    times = _measure(model, inputs, calls) if inputs and timed and "timestamps" in info.features else None
    if depth is None:
        levels = Counter(call.depth for call in calls[1:])
        depth = max([1, *(d for d in levels if sum(n for level, n in levels.items() if level <= d) <= _MOST_ROWS)])
    rows = {call: _row(call, depth, times) for call in calls if call.depth <= depth}
    shapes, parameters = tuple(x.shape for x in tensors_of(inputs)), list(model.parameters())
    return Summary(
        whole=rows[calls[0]],
        layers=list(rows.values())[1:] or [rows[calls[0]]],
        graph=_graph(work, rows, shapes),
        input_shapes=shapes,
        trainable=sum(parameter.numel() for parameter in parameters if parameter.requires_grad),
        parameter_bytes=sum(parameter.nbytes for parameter in parameters),
        activation_bytes=sum(call.bytes for call in calls if call.is_leaf),
        device=info,
    )


def _without_running(model: Module) -> list[Call]:
    calls: dict[str, Call] = {}
    for path, module in model.named_modules():
        parent = calls[path.rpartition(".")[0]] if path else None
        calls[path] = Call(path, module, parent, parent.depth + 1 if parent else 0, is_leaf=not [*module.children()])
    return list(calls.values())


def _measure(model: Module, inputs: tuple[Any, ...], calls: list[Call]) -> dict[tuple[Call, str], float]:
    """The GPU time of each call in each phase."""
    learned = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def step() -> None:
        with without_side_effects(model), named_calls(model), enable_grad():
            outputs = tensors_of(forward(model, inputs))
            roots = [x for x in outputs if x.requires_grad][:1] if learned else []
            gradients = grad(roots, learned, [ones_like(roots[0])], allow_unused=True) if roots else ()
            runtime.synchronize()
            del gradients

    step()  # the first run compiles, and a driver may finish that inside the timed dispatch
    with profile() as measured:
        for _ in range(_TIMED_RUNS):
            step()
    named, times = {call.name: call for call in calls}, defaultdict[tuple[Call, str], float](float)
    for row in measured.rows:
        # What has no layer's name is the scaffolding here, unless it is arithmetic of the model's own `forward`.
        if row.layer in named and (row.layer or row.flops):
            for call in named[row.layer].lineage():
                times[call, row.phase] += row.total_us / _TIMED_RUNS
    return times


def _row(call: Call, depth: int, times: dict[tuple[Call, str], float] | None) -> LayerSummary:
    module = call.module
    there, back = (None if times is None else times[call, phase] for phase in ("forward", "backward"))
    return LayerSummary(
        call.name,
        type(module).__name__,
        module.extra_repr(),
        call.depth,
        call.is_leaf or call.depth == depth,
        tuple(call.shapes),
        sum(parameter.numel() for parameter in module.parameters()),
        call.flops,
        call.bytes,
        there,
        back,
    )


def _graph(work: list[Work], rows: dict[Call, LayerSummary], shapes: tuple[Shape, ...]) -> list[GraphNode]:
    """Gathers the work into a node for each row that is a leaf, and one for each run of a container's own ops."""
    groups: list[tuple[Call | None, list[Work]]] = []
    for each in work:
        owner = each.call and next(call for call in each.call.lineage() if call in rows)
        if owner is None or not groups or groups[-1][0] is not owner:
            groups.append((owner, []))
        groups[-1][1].append(each)
    numbers: dict[Work, int] = {}
    nodes: list[GraphNode] = []
    for owner, members in groups:
        after = tuple(sorted({numbers[source] for each in members for source in each.after if source in numbers}))
        if owner is None:
            nodes.append(GraphNode("input", None, shapes[len(nodes)], ()))
        elif rows[owner].is_leaf:
            nodes.append(GraphNode(owner.name, rows[owner], next(iter(owner.shapes), None), after))
        elif after:  # other ops make constants, such as positions
            nodes.append(GraphNode(", ".join(dict.fromkeys(each.op or "" for each in members)), None, None, after))
        else:
            continue
        numbers |= dict.fromkeys(members, len(nodes) - 1)
    return nodes
