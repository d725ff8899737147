"""Leads back from a dispatch to what its inputs were computed from. The cause of a NaN is seldom where it appears."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from gpulab.inspect.anomaly.operands import access, place_of, views
from gpulab.inspect.anomaly.shaping import Work, in_known_shape
from gpulab.inspect.values.heatmaps import Element, element, worst_index
from gpulab.inspect.values.statistics import Statistics, describe, describe_all, distinct, number
from gpulab.runtime.memory.pool import Buffer
from gpulab.runtime.origin import Origin

_NEAREST = 6


@dataclass(frozen=True)
class Link:
    """An op's result. The last link is instead the largest thing that was given: a batch, or a weight."""

    name: str
    origin: Origin
    statistics: Statistics
    worst: Element

    def __str__(self) -> str:
        largest = f"largest {number(self.worst.value)} at {list(self.worst.index)}"
        return f"{self.name} {self.statistics.shape} at {place_of(self.origin)}: {self.statistics}; {largest}"


def provenance_of(works: Sequence[Work], culprit: Work) -> tuple[Link, ...]:
    """What led to one of these dispatches, nearest first. Their buffers must still hold what they wrote."""
    results: list[tuple[Work, int]] = []
    given: dict[Buffer, tuple[Work, int]] = {}
    is_update = culprit.dispatch.origin.phase == "optimizer"
    for work in itertools.dropwhile(lambda work: work is not culprit, reversed(works)):
        call, buffers, origin = work.dispatch
        floats = {i: buffers[view.buffer] for i, view in views(call).items() if view.dtype.is_floating_point}
        made = [i for i, buffer in floats.items() if access(call, i) != "input" and buffer in given]
        if work is not culprit and (not made or (origin.phase == "optimizer" and not is_update)):
            continue
        loaded = {buffers[view.buffer] for view in call.read()}
        read = {b: (work, i) for i, b in floats.items() if b in loaded and not b.pool.host}
        for i in made:  # what is computed whole from other tensors was not given
            if read and distinct(work.tensor(i)).nbytes == floats[i].nbytes:
                given.pop(floats[i], None)
        results += [(work, i) for i in made if _is_worth_listing(work, i, culprit)][:1]
        given |= read
    links = [_link(_name(work, culprit), works, work, i) for work, i in results[:_NEAREST]]
    sources = [(work, i) for work, i in given.values() if distinct(work.tensor(i)).numel() > 1]
    sources = [(work, i) for work, i in sources if _is_users(work, i, False)] or sources
    if sources and results:
        described = describe_all([work.tensor(i) for work, i in sources])
        sizes = [math.inf if each.nans else max(-each.minimum, each.maximum) for each in described]
        work, i = max(zip(sizes, sources, strict=True), key=lambda pair: pair[0])[1]
        links.append(_link(f"input of {_name(work)}", works, work, i))
    return tuple(links)


def _is_users(work: Work, position: int, is_written: bool) -> bool:
    return work.known(position, is_written, work.users_op) is not None


def _is_worth_listing(work: Work, position: int, culprit: Work) -> bool:
    """The steps inside an op would crowd out the ops before it. Only those of the op that failed are listed."""
    is_inside_other = work.op is not None and work.users_op is not culprit.users_op
    return _is_users(work, position, True) or not (is_inside_other or work.dispatch.call.function == "copy")


def _name(work: Work, culprit: Work | None = None) -> str:
    op, own = work.users_op, work.dispatch.call.name
    is_exact = op is None or (culprit is not None and op is culprit.users_op) or "_grad_" in own
    return own if op is None or is_exact else op.name


def _link(name: str, works: Sequence[Work], work: Work, position: int) -> Link:
    x = in_known_shape(works, work, position)
    return Link(name, work.dispatch.origin, describe(x), element(x, worst_index(x)))
