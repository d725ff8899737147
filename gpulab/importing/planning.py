"""Makes a program quick to run, given which of its layers have hooks. What no hook can see may be rearranged."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace

from gpulab.importing.aten import HAS_EFFECT
from gpulab.importing.constants import FROM_BUFFERS, FROM_SIZES
from gpulab.importing.matching import applied
from gpulab.importing.patterns import PATTERNS
from gpulab.importing.program import (
    Bundle,
    Call,
    Node,
    Program,
    Size,
    Step,
    Value,
    events,
    map_values,
    overwritten,
    reads_of,
    rewritten,
    steps_in,
    values_in,
)
from gpulab.importing.survey import Held, Original, Survey


@dataclass(eq=False)
class Plan:
    program: Program
    levels: dict[Step, int]  # of the steps whose results are constant
    buffers: list[int]  # the state that they come from
    passing: set[Step]  # those of them whose results only the next few need
    last_uses: dict[Node, list[Value]]
    computed_on: set[Value]


def plan(program: Program, survey: Survey, as_written: bool) -> Plan:
    """`as_written` keeps the ops that a fused kernel could stand for, since someone looks at their results."""
    program = _without_dead_steps(_without_copies(_without_overwrites(program)), survey.watched)
    for pattern in () if as_written else PATTERNS:
        if (changed := applied(pattern, program, survey.watched)) is not None:
            program = _without_dead_steps(changed, survey.watched)
    last = {value: node for node, reads, made in events(program.body) for value in made + reads}
    last_uses: dict[Node, list[Value]] = defaultdict(list)
    for value in last.keys() - set(values_in(program.outputs.leaves)):
        last_uses[last[value]].append(value)
    computed_on = {value for step in steps_in(program.body) for value in reads_of(step)}
    program.borrowed = {value: source for value, source in program.borrowed.items() if value in last}
    return Plan(program, *_constants(program, survey), dict(last_uses), computed_on)


def _outside(program: Program) -> set[object]:
    """The memory that others can see too."""
    return {value.memory for value in [*program.inputs, *program.state, *program.borrowed]}


def _without_overwrites(program: Program) -> Program:
    """A change in place becomes a new tensor where nothing else looks at the old memory afterwards."""
    outside = _outside(program)
    spans: dict[Value, list[int]] = {}
    moments: dict[Value, int] = {}
    for moment, (node, reads, made) in enumerate(
        [*events(program.body), (None, values_in(program.outputs.leaves), [])]
    ):
        for value in reads + made:
            spans.setdefault(value, [moment, moment])[1] = moment
        if isinstance(node, Step) and node.op == "overwrite":
            moments[node.result] = moment
    sharing = defaultdict(list)
    for value, span in spans.items():
        sharing[value.memory].append(span)
    needless = {
        value
        for value, moment in moments.items()
        if value.memory not in outside and not any(first < moment < last for first, last in sharing[value.memory])
    }
    written = {value.memory for value in moments.keys() - needless}

    def rewrite(step: Step) -> Step | Value:
        if step.op == "snapshot" and step.args[0].memory not in written:
            return step.args[0]
        if step.op == "overwrite" and step.result.memory not in written and step.grad:
            new = step.args[1]
            return new if new.dtype is step.result.dtype else replace(step, op="to", args=(new, step.result.dtype))
        return step

    # Under no_grad a tensor keeps its history although its values change, which only a true overwrite can do.
    written |= {step.result.memory for step in steps_in(program.body) if step.op == "overwrite" and not step.grad}
    return rewritten(program, rewrite)


def _without_copies(program: Program) -> Program:
    """Our kernels read any layout, so copies and views matter only where memory is changed in place."""
    written, outside = overwritten(program), _outside(program)

    def rewrite(step: Step) -> Step | Value:
        if step.op == "cat":
            parts = [part for part in step.args[0] if part.shape != (0,)] or step.args[0][:1]
            is_whole = len(parts) == 1 and parts[0].dtype is step.result.dtype and parts[0].memory not in outside
            step = (
                replace(step, op="contiguous", args=tuple(parts))
                if is_whole
                else replace(step, args=(parts, step.args[1]))
            )
        if step.op not in ("alias", "contiguous", "reshape", "expand", "slice", "to"):
            return step
        x, result = step.args[0], step.result
        if x.memory in written or result.memory in written:
            if x.memory != result.memory and step.op in ("contiguous", "reshape", "to"):
                return replace(step, op="copy", args=(x, result.shape, result.dtype), kwargs={"reshapes": True})
            # Our layout may not be PyTorch's, and where it has a view there must be no copy.
            return replace(step, op={"reshape": "view", "contiguous": "alias"}.get(step.op, step.op))
        if step.op == "to" or x.shape != result.shape:  # under autocast, x may have another type than it had here
            return step
        return x if step.grad else replace(step, op="detach", args=(x,))

    return rewritten(program, rewrite)


def _without_dead_steps(program: Program, watched: frozenset[int]) -> Program:
    """A result that a layer's caller ignores, such as attention's weights, is left out unless a hook could see it."""
    live = set(values_in(program.outputs.leaves))

    def pruned(body: list[Node]) -> list[Node]:
        kept: list[Node] = []
        for node in reversed(body):
            if isinstance(node, Call):
                if node.body is not None and node.layer not in watched:
                    results = map_values(lambda value: value if value in live else None, node.results.leaves)
                    returned = tuple(None if out is None else x for x, out in zip(node.returned, results, strict=True))
                    node = replace(node, returned=returned, results=Bundle(node.results.structure, results))
                live.update(values_in([node.returned, node.arguments.leaves]))
                kept.append(replace(node, body=None if node.body is None else pruned(node.body)))
            elif node.op in HAS_EFFECT or node.binds or live.intersection(values_in(node.result)):
                live.update(reads_of(node))
                kept.append(node)
        return kept[::-1]

    return replace(program, body=pruned(program.body))


def _constants(program: Program, survey: Survey) -> tuple[dict[Step, int], list[int], set[Step]]:
    """Finds the steps that depend on no input, weight or random number."""
    held = [
        (x.number, isinstance(layer.source, Original) and not x.is_learned)  # a stock layer updates its own buffers
        for layer in survey.described
        for _, x in layer.attributes
        if isinstance(x, Held)
    ]
    fixed = {number for number, is_fixed in held if is_fixed} - {number for number, is_fixed in held if not is_fixed}
    changing = {x.memory for step in steps_in(program.body) if step.op.endswith("_norm") for x in reads_of(step)[1:]}
    changing |= overwritten(program) & {x.memory for x in program.state}
    while True:
        levels = {program.state[n]: FROM_BUFFERS for n in fixed if program.state[n].memory not in changing}
        steps: dict[Step, int] = {}
        spoiled = _spread(program.body, levels, steps, changing, survey.watched)
        if spoiled <= changing:
            break
        changing |= spoiled
    read = {value for step in steps for value in reads_of(step)}
    passed = {value for node, reads, _ in events(program.body) if isinstance(node, Call) for value in reads}
    buffers = [n for n in sorted(fixed) if program.state[n] in levels and program.state[n] in read | passed]
    needed = passed | set(values_in(program.outputs.leaves))
    recent: set[Value] = set()
    for node, reads, made in events(program.body):
        if isinstance(node, Call):
            recent.clear()
        else:
            needed.update(value for value in reads if value not in recent or levels.get(value) != steps.get(node))
            recent.update(made)
    written = overwritten(program)
    passing = {s for s in steps if not any(x in needed or x.memory in written for x in values_in(s.result))}
    return steps, buffers, passing


def _spread(
    body: list[Node], levels: dict[Value, int], steps: dict[Step, int], changing: set[object], watched: frozenset[int]
) -> set[object]:
    """Gives each constant its level. Returns the memory that is written by more than one run of constant steps."""
    spoiled: set[object] = set()
    fresh: dict[object, int] = {}  # memory made since the last call, by its level
    for node in body:
        if isinstance(node, Call):
            fresh.clear()
            if node.layer not in watched and node.body is not None:
                _pass_on(levels, node.arguments.leaves, node.parameters)
            spoiled |= _spread(node.body or [], levels, steps, changing, watched)
            if node.layer not in watched and node.body is not None:
                _pass_on(levels, node.returned, node.results.leaves)
            continue
        reads, made = reads_of(node), values_in(node.result)
        varies = node.is_random or node.binds or _reads_data([*node.args, *node.kwargs.values()])
        is_pure = made and not varies and node.op != "own_gradient"
        level = max([FROM_SIZES, *(levels.get(value, 3) for value in reads)])
        is_constant = is_pure and level < 3 and not any(value.memory in changing for value in made)
        if node.op == "overwrite" and not (is_constant and fresh.get(node.result.memory) == level):
            spoiled.add(node.result.memory)
        elif is_constant:
            steps[node] = level
            levels |= dict.fromkeys(made, level)
            fresh |= {x.memory: level for x in made if all(x.memory != source.memory for source in reads)}
    return spoiled


def _reads_data(item: object) -> bool:
    if isinstance(item, (list, tuple)):
        return any(map(_reads_data, item))
    return isinstance(item, Size) and item.is_from_data


def _pass_on(levels: dict[Value, int], sources: tuple[object, ...], targets: tuple[object, ...]) -> None:
    for source, target in zip(sources, targets, strict=True):
        if isinstance(source, Value) and isinstance(target, Value) and source in levels:
            levels[target] = levels[source]
