"""Finds inputs at which a function is defined, for one such as log or acos that standard normal numbers do not suit."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from gpulab.kernels.examples import Example, Ranges
from gpulab.kernels.references import Arrays

# The widest come first. The narrow ones lie between the round numbers that domains tend to end at.
_ENDS = (0, 0.1, 0.25, 0.5, 1, 2, 3, 5, 10, 20, 50, 100, 1000, 10_000)
_POSITIVE = [(0.1, 3.0), (0.05, 0.95), (1.1, 4.0)]
_POSITIVE += [(low + (high - low) / 5, high - (high - low) / 5) for low, high in itertools.pairwise(_ENDS)]
_MIRRORED = [each for low, high in _POSITIVE for each in ((low, high), (-high, -low))]
_CANDIDATES = [(-1.9, 1.9), _MIRRORED[0], (-0.9, 0.9), *_MIRRORED[1:6], (-0.4, 0.4), *_MIRRORED[6:]]
_GUESSES = 300
_WORTHWHILE = 0.9  # short of curing it, ranges must leave less than this share of the trouble


def find_ranges(examples: list[Example], evaluate: Callable[[Example], Arrays]) -> Ranges:
    """Ranges for as few made-up inputs as it takes to make `evaluate` finite, or as nearly finite as it can be made."""

    def undefined(example: Example) -> float:
        try:
            results = evaluate(example).values()
        except (ValueError, ArithmeticError):  # as from `math.log`; any other cause comes up again in the check
            return 1.0
        return sum(int((~np.isfinite(x)).sum()) for x in results) / max(sum(x.size for x in results), 1)

    names = examples[0].made_up
    shares = [undefined(example) for example in examples] if names else []
    troubled = [i for i, share in enumerate(shares) if share]
    if not troubled:
        return {}
    # A small call shows that a range is nearer the mark, and a large one has the rare values.
    probes = sorted({troubled[0], troubled[len(troubled) // 2], len(examples) - 1})

    def trouble(ranges: Ranges, limit: float) -> float:
        total = 0.0
        for i in probes:
            if (total := total + undefined(examples[i].within(ranges))) > limit:
                return math.inf
        return total

    best: Ranges = {}
    least = at_first = sum(shares[i] for i in probes)

    def proposals() -> Iterator[Ranges]:
        yield from (dict.fromkeys(names, candidate) for candidate in _CANDIDATES)
        if len(names) > 1:
            random = np.random.default_rng(0)
            for _ in range(_GUESSES):
                if least == len(probes):  # nothing is finite yet, so no single change can show the way
                    yield {name: _CANDIDATES[random.integers(len(_CANDIDATES))] for name in names}
            # A second round serves an input whose domain depends on a later one.
            yield from (best | {name: candidate} for name in names * 2 for candidate in _CANDIDATES)

    for trial in proposals():
        if (found := trouble(trial, least)) < least:
            best, least = trial, found
        if not least:
            break
    if least > _WORTHWHILE * at_first:
        return {}
    for name in [name for name in names if name in best]:  # each is freed again as far as it can be
        others = {key: value for key, value in best.items() if key != name}
        trials = [others, *(others | {name: candidate} for candidate in _CANDIDATES)]
        best = next((trial for trial in trials if trouble(trial, least) <= least), best)
    return {name: best[name] for name in names if name in best}
