"""Other ways to pick and place; products, order statistics and scans; draws whose result is certain."""

from typing import Any

import numpy as np

from gpulab.bench.case import Case, Input, booleans, integers, normal, uniform
from gpulab.bench.cases.indexing import SQUARE, SQUARE_INDICES, distinct
from gpulab.bench.cases.rarer_shapes import Shapes, row

ROWS: Shapes = [(7, 53)]
WIDE: Shapes = [(4096, 4096)]
NODES, EDGES, FEATURES = 1 << 16, 1 << 19, 64


def near_one(*shape: int) -> Input:
    """Whose products stay in range."""
    return uniform(*shape, low=1 - 1 / shape[-1] ** 0.5, high=1 + 1 / shape[-1] ** 0.5)


def with_zeros(*shape: int) -> Input:
    return Input(shape, lambda rng, size: rng.standard_normal(size, np.float32) * (rng.random(size) < 0.8))


def ascending(*shape: int) -> Input:
    return Input(shape, lambda rng, size: np.sort(rng.standard_normal(size, np.float32)), fixed=True)


def one_hot(*shape: int) -> Input:
    return Input(shape, lambda rng, size: (distinct(*size).draw(rng, size) == 0).astype(np.float32), fixed=True)


def with_nan(x: Any) -> Any:
    return x.masked_fill(x > 1, float("nan"))


def messages(reduce: str, include_self: bool) -> Case:
    """As a graph network gathers them."""

    def run(lib: Any, nodes: Any, targets: Any, edges: Any) -> Any:
        return lib.scatter_reduce(nodes, 0, targets[:, None].expand_as(edges), edges, reduce, include_self=include_self)

    def inputs(nodes: int, edges: int, features: int) -> list[Input]:
        return [normal(nodes, features), integers(edges, below=nodes), normal(edges, features)]

    return Case(f"scatter_reduce/{reduce}", run, inputs(9, 21, 5), inputs(NODES, EDGES, FEATURES))


CASES = [
    Case(
        "take",
        lambda lib, x, i: lib.take(x, i),
        [normal(7, 9), integers(4, 5, low=-63, below=63)],
        [SQUARE, integers(1 << 22, below=1 << 24)],
    ),
    Case(
        "take_along_dim",
        lambda lib, x, i: lib.take_along_dim(x, i, 1),
        [normal(7, 9), integers(1, 5, below=9)],
        [SQUARE, SQUARE_INDICES],
    ),
    Case(
        "index_add",
        lambda lib, x, i, source: lib.index_add(x, 0, i, source, alpha=2),
        [normal(9, 5), integers(21, below=9), normal(21, 5)],
        [normal(NODES, FEATURES), integers(EDGES, below=NODES), normal(EDGES, FEATURES)],
    ),
    Case(
        "index_copy",
        lambda lib, x, i, source: lib.index_copy(x, 0, i, source),
        [normal(9, 5), distinct(4), normal(4, 5)],
        [SQUARE, distinct(2048), normal(2048, 4096)],
    ),
    Case(
        "index_fill",
        lambda lib, x, i: lib.index_fill(x, 1, i, 2.5),
        [normal(5, 9), integers(4, low=-9, below=9)],
        [SQUARE, integers(1024, below=4096)],
    ),
    Case(
        "index_put",
        lambda lib, x, i, j, values: lib.index_put(x, (i, j), values, accumulate=True),
        [normal(3, 4), integers(21, below=3), integers(21, below=4), normal(21)],
        [SQUARE, *[integers(1 << 20, below=4096)] * 2, normal(1 << 20)],
    ),
    messages("mean", include_self=False),
    messages("amax", include_self=False),
    Case(
        "scatter_reduce/amin",
        lambda lib, x, i, source: lib.scatter_reduce(x, 1, i, source, "amin"),
        [normal(5, 9), integers(5, 21, below=9), normal(5, 21)],
        [SQUARE, SQUARE_INDICES, SQUARE],
    ),
    Case(
        "masked_scatter",
        lambda lib, *x: lib.masked_scatter(*x),
        [normal(7, 9), booleans(7, 9), normal(63)],
        [SQUARE, booleans(4096, 4096), SQUARE],
    ),
    Case(
        "repeat_interleave/counts",
        lambda lib, x, n: lib.repeat_interleave(x, n % 4, 0, output_size=len(n) // 4 * 6),
        [normal(8, 5), distinct(8)],
        [SQUARE, distinct(4096)],
    ),
    Case(
        "searchsorted",
        lambda lib, *x: lib.searchsorted(*x),
        [ascending(3, 21), normal(3, 9, fixed=True)],
        [ascending(4096, 1024), normal(4096, 4096, fixed=True)],
    ),
    Case(
        "bucketize",
        lambda lib, *x: lib.bucketize(*x, right=True),
        [normal(7, 9, fixed=True), ascending(21)],
        [normal(4096, 4096, fixed=True), ascending(255)],
    ),
    Case(
        "isin",
        lambda lib, *x: lib.isin(*x),
        [integers(7, 9, below=20), integers(8, below=20)],
        [SQUARE_INDICES, integers(1000, below=4096)],
    ),
    Case(
        "histc", lambda lib, x: lib.histc(x, 16, -2, 2), [normal(70_001, fixed=True)], [normal(4096, 4096, fixed=True)]
    ),
    Case("histogram", lambda lib, x: lib.histogram(x, 16, density=True), [normal(7, 53, fixed=True)]),  # not in CUDA
    Case("prod", lambda lib, x: lib.prod(x, 1), [near_one(7, 53)], [near_one(4096, 4096)]),
    Case("prod/zeros", lambda lib, x: lib.prod(x, 0), [with_zeros(5, 37)]),
    Case("cumprod", lambda lib, x: lib.cumprod(x, 1), [near_one(7, 53)], [near_one(4096, 4096)]),
    Case("cumprod/zeros", lambda lib, x: lib.cumprod(x, 0), [with_zeros(5, 37)]),
    *(row(name, ROWS, WIDE, 1) for name in ("cummax", "cummin", "logcumsumexp", "var_mean", "std_mean", "median")),
    row("kthvalue", ROWS, WIDE, 9),
    row("quantile", ROWS, [(2048, 4096)], 0.3, 1),
    row("aminmax", ROWS, WIDE, run=lambda lib, x: lib.aminmax(x.detach(), dim=1)),
    row("dist", ROWS * 2, WIDE * 2),
    row("count_nonzero", ROWS, WIDE, run=lambda lib, x: lib.count_nonzero(x.relu(), 1)),
    row("nansum", ROWS, WIDE, run=lambda lib, x: lib.nansum(with_nan(x), 1)),
    row("nanmean", ROWS, WIDE, run=lambda lib, x: lib.nanmean(with_nan(x), 1)),
    row("vector_norm", ROWS, WIDE, run=lambda lib, x: lib.linalg.vector_norm(x, 3, 1)),
    row("matrix_norm", ROWS, WIDE, run=lambda lib, x: (lib.linalg.matrix_norm(x, 1), lib.linalg.norm(x))),
    row("vecdot", ROWS * 2, WIDE * 2, run=lambda lib, *x: lib.linalg.vecdot(*x)),
    row("matrix_power", [(2, 5, 5)], [(2048, 2048)], run=lambda lib, x: lib.linalg.matrix_power(x, 3)),
    Case("multinomial", lambda lib, p: lib.multinomial(p, 1), [one_hot(7, 53)], [one_hot(256, 49152)]),
    Case(
        "multinomial/replacement", lambda lib, p: lib.multinomial(p, 64, True), [one_hot(7, 53)], [one_hot(4096, 4096)]
    ),
    Case("bernoulli", lambda lib, p: lib.bernoulli(p), [one_hot(7, 53)], [one_hot(4096, 4096)]),
    Case(
        "normal", lambda lib, mean: lib.normal(mean, 0.0), [normal(7, 53, fixed=True)], [normal(4096, 4096, fixed=True)]
    ),
]
