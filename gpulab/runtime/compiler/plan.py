"""Turns a run of calls into everything that executing it needs, except the addresses of its buffers."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from gpulab.errors import LimitError
from gpulab.runtime import _native
from gpulab.runtime.compiler import frame, fusion, reuse, shaders, variants, watchdog
from gpulab.runtime.compiler.chain_codegen import assemble_chain
from gpulab.runtime.compiler.chains import join_chains
from gpulab.runtime.compiler.codegen import Assembly, assemble
from gpulab.runtime.compiler.column_sums import fuse_column_sums
from gpulab.runtime.compiler.dispatch import Call, Dispatch, Node, make_node
from gpulab.runtime.compiler.expressions import Apply, terms
from gpulab.runtime.compiler.shaders import Shader
from gpulab.runtime.memory.placement import Lifetime, inherit, lodge, place
from gpulab.runtime.memory.pool import Buffer, align, format_bytes
from gpulab.runtime.vulkan.adapters import DeviceInfo
from gpulab.runtime.vulkan.pipelines import Pipelines, Wanted

KEPT, HOST = -1, -2


class Signature(NamedTuple):
    """All that a plan depends on. Each buffer is KEPT, on the HOST, or a temporary of that many bytes."""

    calls: tuple[tuple[Call, tuple[int, ...]], ...]
    buffers: tuple[int, ...]
    fuse: bool
    specialise: bool


def describe(dispatches: Sequence[Dispatch], fuse: bool, specialise: bool) -> tuple[Signature, list[Buffer]]:
    """The signature of some dispatches, and their buffers in the order that it numbers them."""
    numbers: dict[Buffer, int] = {}
    number = numbers.setdefault
    calls = [(call, tuple([number(buffer, len(numbers)) for buffer in buffers])) for call, buffers, _ in dispatches]
    states = [HOST if b.pool.host else KEPT if b.holders or b.address else b.nbytes for b in numbers]
    return Signature(tuple(calls), tuple(states), fuse, specialise), list(numbers)


@dataclass(frozen=True)
class Step:
    """A dispatch as it runs. `sources` are the positions of the calls in it, the one that it is named for first."""

    name: str
    shader: str
    sources: tuple[int, ...]
    fused: tuple[str, ...]
    level: int
    flops: int
    bytes: int
    assembly: Assembly
    made_from: Shader
    device: DeviceInfo
    stages: tuple[Step, ...] = ()  # of a chain, each with its own ops and bindings

    @property
    def is_chain(self) -> bool:
        return bool(self.stages)


@dataclass(eq=False)
class Part:
    """The steps of one submission, or one step that takes several."""

    steps: list[Step]
    recipes: list[_native.Recipe]  # one for each piece
    recipes_to_stamp: list[_native.Recipe]  # the same, or one for each step where timestamps cannot lie between them
    runs: int = 0
    warm_us: float | None = None  # of its last run without stamps inside, unless that was its first


class Plan:
    """A program runs over blocks of memory: the buffers numbered in `external`, then scratch blocks."""

    def __init__(self, signature: Signature, info: DeviceInfo, pipelines: Pipelines) -> None:
        states = list(signature.buffers)
        on_host = {buffer for buffer, state in enumerate(states) if state == HOST}
        kept = {buffer for buffer, state in enumerate(states) if state < 0}
        nodes = [make_node(position, *call) for position, call in enumerate(signature.calls)]
        nodes = fusion.schedule(nodes, kept, on_host, info.bindings, signature.fuse)
        if signature.fuse:
            if (fewer := fuse_column_sums(nodes, states, info.bindings)) != nodes:
                nodes = fusion.level_again(fewer)
            # A chain is a long shader for one shape, which only a captured step repays. Edited shaders run alone.
            if signature.specialise and not shaders.overrides() and (fewer := join_chains(nodes, info)) != nodes:
                nodes = fusion.level_again(fewer)
            _pick_variants(nodes, info.cores)
        steps = [_make_step(node, signature, info) for node in nodes]
        costs = [watchdog.cost(step.flops, step.bytes) for step in steps]
        pieces = [
            watchdog.pieces(node.call.grid, cost if node.call.shader.has_accessors and not node.stages else 0, info)
            for node, cost in zip(nodes, costs, strict=True)
        ]
        for i in (i for i, own in enumerate(pieces) if len(own) > 1):
            steps[i] = replace(steps[i], assembly=assemble(nodes[i], info, signature.specialise, in_pieces=True))
        built = pipelines.get(
            [Wanted(node.call.shader, step.assembly) for node, step in zip(nodes, steps, strict=True)]
        )

        bindings = [binding for step in steps for binding in step.assembly.bindings]
        self.external = sorted({binding.view.buffer for binding in bindings} & kept)
        self.written = {binding.view.buffer for binding in bindings if binding.writes} & kept
        temporaries, heirs = inherit(_lifetimes(steps, states), reuse.successions(nodes))
        # An interrupt leaves no temporary in a tensor, since the queue first submits the rest of the plan.
        lodged = lodge(temporaries, reuse.vacancies(nodes, kept - on_host)) if signature.specialise else {}
        homeless = {buffer: lifetime for buffer, lifetime in temporaries.items() if buffer not in lodged}
        self.scratch_bytes, places = place(homeless, info.allocation_bytes)
        places = {buffer: (len(self.external) + block, start) for buffer, (block, start) in places.items()}
        places |= {buffer: (block, 0) for block, buffer in enumerate(self.external)}
        places |= {buffer: (places[lender][0], start) for buffer, (lender, start) in lodged.items()}
        places |= {heir: places[owner] for heir, owner in heirs.items()}

        self.parts = []
        for first, end in watchdog.submissions(costs, info):
            recipe = []
            for i, step in enumerate(steps[first:end], first):
                ranges = []
                for binding in step.assembly.bindings:
                    (block, base), (start, stop) = places[binding.view.buffer], binding.view.span
                    stop = binding.view.end if binding.exact else stop
                    ranges.append((block, base + start, stop - start))
                barrier = i == first or step.level != steps[i - 1].level
                recipe.append((built[i], ranges, step.assembly.grid, step.assembly.push, barrier))
            recipes = _recipes(recipe, pieces[first], not self.written.isdisjoint(on_host), info)
            self.parts.append(Part(steps[first:end], *recipes))


def _recipes(
    dispatches: list[tuple[Any, Any, Any, Any, bool]], pieces: list[range], feeds_host: bool, info: DeviceInfo
) -> tuple[list[_native.Recipe], list[_native.Recipe]]:
    """Those of a `Part`. `pieces` are its first dispatch's."""
    if len(pieces) > 1:
        ((pipeline, ranges, _, push, _),) = dispatches
        launches = [
            (frame.folded((len(each), 1, 1), info.groups), [each.start, each.stop, *push[2:]]) for each in pieces
        ]
        recipes = [_native.Recipe([(pipeline, ranges, grid, words, True)], feeds_host) for grid, words in launches]
        return recipes, recipes
    recipes = [_native.Recipe(dispatches, feeds_host)]
    if "inner_timestamps" in info.features or "timestamps" not in info.features:
        return recipes, recipes
    return recipes, [_native.Recipe([(*each[:4], True)], feeds_host) for each in dispatches]


def _pick_variants(nodes: list[Node], cores: int) -> None:
    for _, level in itertools.groupby(nodes, lambda node: node.level):
        offered = {
            node: variants.with_epilogue(node.call.variants, _epilogue_terms(node))
            for node in level
            if node.call.variants
        }
        for node, variant in zip(offered, variants.pick(tuple(offered.values()), cores), strict=True):
            node.call = node.call._replace(grid=variant.grid)
            node.change(**dict(variant.defines))


def _epilogue_terms(node: Node) -> int:
    """The loads, functions and stores that fusion has added to the first output. Broadcasts cost next to nothing."""
    port = next(port for port in node.ports if port.stores)
    functions = sum(isinstance(term, Apply) for term in terms(port.expressions()))
    return sum(not view.is_broadcast for view in port.reads()) + functions + len(port.stores) - 1


def _make_step(node: Node, signature: Signature, info: DeviceInfo) -> Step:
    if not node.stages:
        return _step_of(node, assemble(node, info, signature.specialise), signature, info)
    assembly, bindings = assemble_chain(node, info)
    stages = (
        _step_of(replace(stage, level=node.level), replace(assembly, bindings=own), signature, info)
        for (stage, _), own in zip(node.stages, bindings, strict=True)
    )
    return replace(_step_of(node, assembly, signature, info), stages=tuple(stages))


def _step_of(node: Node, assembly: Assembly, signature: Signature, info: DeviceInfo) -> Step:
    name, sources = node.call.name, tuple(node.sources)
    if len(assembly.bindings) > info.bindings:
        raise LimitError(f"{name}: needs {len(assembly.bindings)} buffers, and {info.name} binds {info.bindings}")
    moved = 0
    for binding in assembly.bindings:
        start, end = binding.view.span
        if end - start > info.binding_bytes:
            limit = format_bytes(info.binding_bytes)
            raise LimitError(f"{name}: needs {format_bytes(end - start)} at once, and {info.name} binds {limit}")
        moved += min(end - start, binding.view.count * binding.view.dtype.itemsize) * (binding.reads + binding.writes)
    calls = [signature.calls[source][0] for source in sorted(sources)]
    fused = tuple(call.name for source, call in zip(sorted(sources), calls, strict=True) if source != sources[0])
    flops = sum(call.flops for call in calls)
    return Step(name, node.call.shader.name, sources, fused, node.level, flops, moved, assembly, node.call.shader, info)


def _lifetimes(steps: list[Step], states: Sequence[int]) -> dict[int, Lifetime]:
    found: dict[int, Lifetime] = {}
    for step in steps:
        for binding in step.assembly.bindings:
            if states[buffer := binding.view.buffer] >= 0:
                first = found[buffer].first_level if buffer in found else step.level
                found[buffer] = Lifetime(align(states[buffer]), first, step.level)
    return found
