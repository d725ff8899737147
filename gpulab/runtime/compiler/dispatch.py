"""The record behind everything: one piece of GPU work, as an op asks for it and as the passes rework it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpulab.runtime.compiler.expressions import Apply, Expression, Result, Scalar, as_kind, loads
from gpulab.runtime.compiler.lowering import Slot
from gpulab.runtime.compiler.shaders import Shader
from gpulab.runtime.compiler.variants import ByRows, Stage, Variants
from gpulab.runtime.compiler.views import POSITIONS, View
from gpulab.runtime.memory.pool import Buffer
from gpulab.runtime.origin import Origin

ELEMENTWISE = "elementwise/map"


class Call(NamedTuple):
    """Everything about a dispatch but its memory, so equal calls can share a plan.

    `operands` has an entry for each of the shader's slots; a view's `buffer` indexes the dispatch's buffers.
    An element-wise call has the output first and then the arguments of `function`, computed as `kinds`.
    """

    name: str
    shader: Shader
    operands: tuple[View | Scalar | None, ...]
    values: tuple[tuple[str, Any], ...]  # constants, and defines in capitals
    grid: tuple[int, int, int]
    flops: int
    function: str | None = None
    kinds: tuple[str, ...] = ()
    variants: Variants | None = None  # other grids and defines, which a plan may take instead
    by_rows: ByRows | None = None  # how it can run in a chain

    def written(self) -> list[View]:
        pairs = zip(self.shader.slots, self.operands, strict=False)
        return [view for slot, view in pairs if slot.access != "input" and isinstance(view, View)]

    def read(self) -> list[View]:
        outputs = {i for i, slot in enumerate(self.shader.slots) if slot.access == "output"}
        views = [view for i, view in enumerate(self.operands) if i not in outputs and isinstance(view, View)]
        return [view for view in views if view.buffer != POSITIONS]


class Dispatch(NamedTuple):
    call: Call
    buffers: tuple[Buffer, ...]
    origin: Origin


class Store(NamedTuple):
    view: View
    value: Expression


@dataclass(eq=False)
class Port:
    """A slot with what is plugged into it: the formula that a load evaluates, or the stores that a store makes."""

    slot: Slot
    kind: str
    sizes: tuple[int, ...]
    load: Expression | None = None
    stores: list[Store] = field(default_factory=list)
    taps: list[Expression] = field(default_factory=list)  # what each store also hands to the shader's `tap`

    @property
    def fusible(self) -> bool:
        return self.slot.access != "inout" and "raw" not in self.slot.qualifiers

    def expressions(self) -> list[Expression]:
        return ([] if self.load is None else [self.load]) + [store.value for store in self.stores] + self.taps

    def reads(self) -> list[View]:
        return [view for view in loads(self.expressions()) if view.buffer != POSITIONS]


@dataclass(eq=False)
class Node:
    """A dispatch inside a plan, with the ones fused into it. `sources` are positions in the stream, its own first."""

    call: Call
    ports: list[Port]
    sources: list[int]
    level: int = 0
    stages: list[tuple[Node, Stage]] = field(default_factory=list)  # of a chain, whose ports are theirs

    @property
    def is_elementwise(self) -> bool:
        return self.call.function is not None

    def reads(self) -> list[View]:
        return [view for port in self.ports for view in port.reads()]

    def writes(self) -> list[View]:
        return [store.view for port in self.ports for store in port.stores]

    def roles(self, pattern: str) -> dict[str, str]:
        """The name that plays each role in a `#pragma fusion` pattern, if its shader is a built-in that has it."""
        shader = self.call.shader
        return shader.declared.patterns.get(pattern, {}) if shader.built_in and shader.declared else {}

    def players(self, pattern: str) -> dict[str, Any]:
        """The port or the value behind each of those names."""
        if not (roles := self.roles(pattern)):
            return {}
        named = dict(self.call.values) | {port.slot.name: port for port in self.ports}
        return {role: named.get(name) for role, name in roles.items()}

    def change(self, **values: Any) -> None:
        """Gives some of its constants and defines other values."""
        values = dict(self.call.values) | values
        self.call = self.call._replace(values=tuple(values.items()))
        for port in self.ports:
            port.sizes = port.slot.sizes(values)


def make_node(position: int, call: Call, buffers: Sequence[int]) -> Node:
    """The node for a call whose buffers have these numbers in the plan."""
    operands = [
        operand._replace(buffer=buffers[operand.buffer])
        if isinstance(operand, View) and operand.buffer != POSITIONS
        else operand
        for operand in call.operands
    ]
    values = dict(call.values)
    ports = []
    for slot, operand in zip(call.shader.slots, operands, strict=False):
        port = Port(slot, values.get(slot.kind, slot.kind), slot.sizes(values))
        if operand is not None and slot.access != "output":
            port.load = operand
        if isinstance(operand, View) and slot.access != "input":
            port.stores.append(Store(operand, Result(port.kind)))
        ports.append(port)
    if call.function is not None:
        *kinds, result = call.kinds
        arguments = [as_kind(arg, kind) for arg, kind in zip(operands[1:], kinds, strict=True) if arg is not None]
        value = arguments[0] if call.function == "copy" else Apply(call.function, tuple(arguments), result)
        ports[0].stores = [Store(ports[0].stores[0].view, value)]
    return Node(call, ports, [position])
