"""What `gpulab bench` can run."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from gpulab.bench import kernels, language, operations, training
from gpulab.bench.architectures import ARCHITECTURES
from gpulab.bench.cases import all_cases
from gpulab.bench.delta_rule import delta_rule
from gpulab.bench.timing import Row
from gpulab.bench.workloads import HEADLINE, WIDE

Benchmark = Callable[[Any], Iterator[Row]]  # takes the `torch_peer` module, or None


def benchmarks() -> dict[str, Benchmark]:
    """By name, such as `training/mlp`. The part before the first slash is the suite."""
    families: list[tuple[str, Any, Any]] = [
        ("training", training.captured, HEADLINE + ARCHITECTURES),
        ("wide", training.captured, WIDE),
        ("interfaces", training.interfaces, HEADLINE),
        ("small_ops", operations.small, all_cases()),
        ("large_ops", operations.large, all_cases()),
    ]
    found: dict[str, Benchmark] = {
        f"{suite}/{each.name}": partial(run, each) for suite, run, members in families for each in members
    }
    singles = kernels.matmuls, kernels.bandwidth, kernels.transfers, language.attention, language.decoding, delta_rule
    return found | {f"kernels/{run.__name__}": run for run in singles}
