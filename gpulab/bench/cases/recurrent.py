"""RNNs, LSTMs and GRUs, with their initial states and weights as inputs."""

from typing import Any

from gpulab.bench.case import Case, Input, normal
from gpulab.ops.recurrent.cells import Weights
from gpulab.ops.recurrent.rnn import recurrent


def network(
    name: str, kind: str, small: Any, large: Any, layers: int = 1, directions: int = 1, half: bool = False
) -> Case:
    """Sizes are samples, times, features and units."""
    states, gates = {"lstm": (2, 4), "gru": (1, 3)}.get(kind, (1, 1))

    def inputs(samples: int, times: int, features: int, units: int) -> list[Input]:
        found = [normal(samples, times, features), *[normal(layers * directions, samples, units)] * states]
        for size in [features] + [directions * units] * (layers - 1):
            shapes = [(gates * units, size), (gates * units, units), (gates * units,), (gates * units,)]
            found += [normal(*shape, scale=0.6 * units**-0.5) for shape in shapes] * directions
        return found

    def run(lib: Any, x: Any, *rest: Any) -> Any:
        weights = [Weights(*rest[i : i + 4]) for i in range(states, len(rest), 4)]
        stacked = [weights[i : i + directions] for i in range(0, len(weights), directions)]
        return recurrent(kind, x, stacked, rest[:states], batch_first=True)

    def peer(lib: Any, x: Any, *rest: Any) -> Any:
        function, state = getattr(lib, kind if gates > 1 else f"rnn_{kind}"), rest[:2] if kind == "lstm" else rest[0]
        return function(x, state, rest[states:], True, layers, 0.0, True, directions == 2, True)

    return Case(name, run, inputs(*small), large and inputs(*large), peer, half)


CASES = [
    network("lstm", "lstm", (3, 5, 7, 9), (64, 64, 128, 256), half=True),
    network("lstm/wide", "lstm", (35, 2, 8, 40), (128, 32, 1024, 1024)),
    network("lstm/stacked", "lstm", (3, 4, 6, 5), (20, 300, 40, 100), layers=2, directions=2),
    network("gru", "gru", (3, 5, 7, 9), (64, 64, 128, 256), half=True),
    network("gru/wide", "gru", (3, 2, 7, 9), (128, 32, 1024, 1024)),
    network("rnn", "tanh", (3, 5, 7, 9), (64, 128, 128, 256), half=True),
    network("rnn/relu", "relu", (3, 4, 6, 5), None, directions=2),
]
