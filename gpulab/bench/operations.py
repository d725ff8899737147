"""Times a row of the op table, forward and with its backward pass.

Small inputs show what a call costs, so neither library captures them. Large ones show the kernels.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

import gpulab as gl
from gpulab.bench.case import GPULAB, Case, Input, Library, draw, outputs_of
from gpulab.bench.timing import Row, check, microseconds
from gpulab.runtime import device as runtime

_SAMPLES = 4093  # of each result, to check
_ROUND = 0.006  # seconds


def _passes(lib: Library, run: Callable[..., Any], inputs: list[Any]) -> dict[str, Callable[[], list[Any]]]:
    leaves = [x for x in inputs if x.requires_grad]
    seeds = {
        i: (lib.arange(out.numel()) % 1009).float().cos().reshape(out.shape).to(out.dtype)
        for i, out in enumerate(outputs_of(run(lib, *inputs)))
        if out.requires_grad
    }

    def forward() -> list[Any]:
        with lib.no_grad():
            return outputs_of(run(lib, *inputs))

    def both() -> list[Any]:
        outputs = outputs_of(run(lib, *inputs))
        gradients = lib.autograd.grad([outputs[i] for i in seeds], leaves, list(seeds.values()), allow_unused=True)
        return [x.detach() for x in (*outputs, *gradients) if x is not None]

    return {"forward": forward} | ({"with backward": both} if seeds else {})


def _started(work: Callable[[], list[Any]]) -> list[Any]:
    """Submits each call on its own, as PyTorch does."""
    results = work()
    runtime.current().stream.flush()
    return results


def _computed(work: Callable[[], list[Any]]) -> Callable[[], list[Any]]:
    """Leaves out what is only handed on, such as add's gradient. Nothing computes it, but capture would copy it."""
    is_new = [x.storage is not again.storage for x, again in zip(work(), work(), strict=True)]
    return lambda: list(itertools.compress(work(), is_new))


def _sample(results: list[Any]) -> list[float]:
    return [value for x in results for value in x.flatten()[:: x.numel() // _SAMPLES + 1].float().tolist()]


def _rows(case: Case, size: str, specs: Sequence[Input], peer: Any) -> Iterator[Row]:
    pairs = [(a, a.dtype.kind == "f" and not spec.fixed) for a, spec in zip(draw(specs), specs, strict=True)]
    ours = _passes(GPULAB, case.run, [gl.tensor(array, requires_grad=wanted) for array, wanted in pairs])
    theirs = {}
    if peer:
        inputs = [peer.on_device(a, "float32" if a.dtype.kind == "f" else None, wanted) for a, wanted in pairs]
        with peer.like_for_like():
            theirs = _passes(peer.TORCH, case.peer or case.run, inputs)
    for label, plain in ours.items():
        name, peer_time = f"{case.name}, {size}, {label}", None
        work = gl.capture(plain) if size == "large" else partial(_started, plain)
        if peer:
            with peer.like_for_like():
                expected, peer_time = _sample(theirs[label]()), microseconds(theirs[label], peer.synchronize, _ROUND)
        else:
            with gl.fusion(False):
                expected = _sample(plain())
        check(name, np.nan_to_num(_sample(work())), np.nan_to_num(expected), 5e-3)  # some inputs sit on a ReLU's kink
        work = gl.capture(_computed(plain)) if size == "large" else work
        yield Row(name, microseconds(work, seconds=_ROUND), peer_time)


def small(case: Case, peer: Any) -> Iterator[Row]:
    yield from _rows(case, "small", case.small, peer)


def large(case: Case, peer: Any) -> Iterator[Row]:
    if case.large is not None:
        yield from _rows(case, "large", case.large, peer)
