"""Tries a pattern at every step of a program, and puts in what it offers where that changes nothing else."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

from gpulab.importing.program import Call, Node, Program, Step, Value, events, overwritten, reads_of, values_in


class Match:
    """One attempt. A pattern walks back from `last`, takes the steps that it stands for, and adds its own."""

    def __init__(self, last: Step, makers: dict[Value, Step], users: dict[Value, list[Step | None]]) -> None:
        self.last, self.makers, self._users = last, makers, users
        self.taken = [last]
        self.added: list[Step] = []

    def maker(self, value: Any, *ops: str) -> Step | None:
        """The step in this layer that makes a value, if it is one of these ops."""
        step = self.makers.get(value) if isinstance(value, Value) else None
        return step if step is not None and step.op in ops and step.grad == self.last.grad else None

    def take(self, value: Any, *ops: str) -> Step | None:
        """That step too, if nothing but the steps taken so far uses its result."""
        step = self.maker(value, *ops)
        if step is None or not self.are_only_users(value, self.taken):
            return None
        self.taken.append(step)
        return step

    def through(self, value: Any, *ops: str) -> Any:
        """What is left after taking any number of these ops."""
        while step := self.take(value, *ops):
            value = step.args[0]
        return value

    def are_only_users(self, value: Value, steps: list[Step]) -> bool:
        return all(user in steps for user in self._users[value])

    def add(self, op: str, *args: Any, shape: Any, dtype: Any = None, **kwargs: Any) -> Value:
        result = Value(tuple(shape), dtype or values_in(args)[0].dtype)
        is_random = op == "scaled_dot_product_attention"
        self.added.append(replace(self.last, op=op, args=args, kwargs=kwargs, result=result, is_random=is_random))
        return result

    def reshape(self, x: Value, shape: Any) -> Value:
        return x if x.shape == tuple(shape) else self.add("reshape", x, tuple(shape), shape=shape)

    def permute(self, x: Value, order: list[int]) -> Value:
        if (step := self.maker(x, "permute")) is not None:
            x, order = step.args[0], [step.args[1][axis] for axis in order]
        return x if order == sorted(order) else self.add("permute", x, order, shape=[x.shape[axis] for axis in order])

    def swap(self, x: Value) -> Value:
        rank = len(x.shape)
        return self.permute(x, [*range(rank - 2), rank - 1, rank - 2])


# It gives the value that takes the place of the last step's, or None.
Pattern: TypeAlias = Callable[[Match], Value | None]


def applied(pattern: Pattern, program: Program, watched: frozenset[int]) -> Program | None:
    """The program with each match replaced, or None if there is none. The steps that were taken are left dead."""

    def step_of(node: Node | None) -> Step | None:
        return (node.twin if node.layer not in watched else None) if isinstance(node, Call) else node

    users: dict[Value, list[Step | None]] = defaultdict(list)
    for node, reads, _ in [*events(program.body), (None, values_in(program.outputs.leaves), [])]:
        for value in reads:
            users[value].append(step_of(node))
    written, gone = overwritten(program), set[Step]()

    def rewrite(body: list[Node]) -> list[Node]:
        makers = {step.result: step for step in map(step_of, body) if step and isinstance(step.result, Value)}
        kept: list[Node] = []
        for node in reversed(body):  # so that the largest match comes first
            if (step := step_of(node)) in gone:
                continue
            if step is not None and isinstance(step.result, Value) and not (isinstance(node, Call) and node.body):
                match = Match(step, makers, users)
                new = pattern(match)
                touched = new and [value for each in match.taken for value in (*reads_of(each), each.result)]
                if new is not None and not any(value.memory in written for value in touched or ()):
                    if new.dtype is not step.result.dtype or not match.added or match.added[-1].result is not new:
                        match.add("to" if new.dtype is not step.result.dtype else "alias", new, shape=new.shape)
                        match.added[-1].args += (step.result.dtype,) * (match.added[-1].op == "to")
                    match.added[-1].result = step.result
                    gone.update(match.taken)
                    kept += reversed(match.added)
                    continue
            kept.append(replace(node, body=rewrite(node.body)) if isinstance(node, Call) and node.body else node)
        return kept[::-1]

    body = rewrite(program.body)
    return replace(program, body=body) if gone else None
