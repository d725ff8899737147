"""Batch normalisation."""

from typing import Any

from gpulab.bench.case import Case, Input, normal, uniform


def inputs(*shape: int) -> list[Input]:
    channels = shape[1]
    running = normal(channels, fixed=True), uniform(channels, fixed=True)
    return [normal(*shape), *running, uniform(channels), normal(channels)]


def training(lib: Any, x: Any, mean: Any, variance: Any, weight: Any, bias: Any) -> Any:
    mean, variance = mean.clone(), variance.clone()
    return lib.F.batch_norm(x, mean, variance, weight, bias, training=True), mean, variance


CASES = [
    Case("batch_norm", training, inputs(3, 5, 7, 6), inputs(64, 128, 56, 56), half=True),
    Case("batch_norm/features", training, inputs(37, 13), inputs(16384, 1024)),
    Case("batch_norm/eval", lambda lib, *x: lib.F.batch_norm(*x), inputs(3, 5, 11), inputs(64, 128, 3136)),
]
