"""Indexing by tensors, and ops that depend on order."""

from typing import Any

import numpy as np

from gpulab.bench.case import Case, Input, integers, normal


def distinct(*shape: int) -> Input:
    """Each line is a shuffle of its positions."""
    return Input(shape, lambda rng, size: rng.permuted(np.broadcast_to(np.arange(size[-1]), size), axis=-1))


def embedding(name: str, small: tuple[int, int, int], large: Any = None, **options: Any) -> Case:
    def inputs(tokens: int, rows: int, width: int) -> list[Input]:
        return [integers(tokens, below=rows), normal(rows, width)]

    def run(lib: Any, tokens: Any, table: Any) -> Any:
        return lib.F.embedding(tokens, table, **options)

    return Case(name, run, inputs(*small), large and inputs(*large), half=name == "embedding")


def assign_by_index(lib: Any, x: Any, rows: Any, values: Any) -> Any:
    out = x * 1
    out[:, rows[:3]] = values
    out[rows[:2], rows[2:4]] += 2
    out[x > 1] = 0.5
    return out


def pad(name: str, *amounts: int, large: Any = None, **options: Any) -> Case:
    return Case(name, lambda lib, x: lib.F.pad(x, amounts, **options), [normal(2, 3, 5, 7)], large)


SQUARE, SQUARE_INDICES = normal(4096, 4096), integers(4096, 4096, below=4096)

CASES = [
    embedding("embedding", (531, 37, 21), (16384, 49152, 576)),
    embedding("embedding/few_rows", (40_001, 3, 5), (65536, 96, 384)),
    embedding("embedding/padding", (53, 7, 8), padding_idx=2),
    Case("one_hot", lambda lib, labels: lib.F.one_hot(labels, 7), [integers(5, 3, below=7)]),
    Case(
        "index_select",
        lambda lib, x, i: lib.index_select(x, 1, i),
        [normal(3, 7, 5), integers(11, below=7)],
        [normal(16, 2048, 1024), integers(2048, below=2048)],
    ),
    Case(
        "index_select/subscripts",
        lambda lib, x, i, j: (x[i], x[:, i, j], x[i, :, j], x[..., None, j], x[1, j, ::2], x[i[0, 0]]),
        [normal(4, 5, 6), integers(3, 1, low=-4, below=4), integers(2, low=-4, below=4)],
    ),
    Case("index_select/assign", assign_by_index, [normal(5, 5), distinct(5), normal(3)]),
    Case(
        "gather",
        lambda lib, x, i: lib.gather(x, 1, i),
        [normal(5, 7, 4), integers(4, 9, 3, below=7)],
        [SQUARE, SQUARE_INDICES],
    ),
    Case(
        "scatter",
        lambda lib, x, i, source: (lib.scatter(x, 1, i, source), lib.scatter(x, 1, i, 2.0)),
        [normal(6, 9), distinct(5, 7), normal(5, 7)],
        [SQUARE, distinct(4096, 1024), normal(4096, 1024)],
    ),
    Case(
        "scatter_add",
        lambda lib, x, i, source: lib.scatter_add(x, 0, i, source),
        [normal(6, 9), integers(131, 9, below=6), normal(131, 9)],
        [SQUARE, SQUARE_INDICES, SQUARE],
    ),
    Case("flip", lambda lib, x: lib.flip(x, (0, 2)), [normal(3, 4, 5)], [normal(64, 512, 1024)]),
    pad("pad", 1, 2, 3, 0, value=1.5, large=[normal(64, 64, 112, 112)]),
    pad("pad/cut", -1, 2, 1, -2),
    *(pad(f"pad/{mode}", 2, 3, 1, 0, mode=mode) for mode in ("reflect", "replicate", "circular")),
    Case("topk", lambda lib, x: lib.topk(x, 5), [normal(7, 531)], [SQUARE]),
    Case("topk/columns", lambda lib, x: lib.topk(x, 70, 0, largest=False), [normal(301, 3)]),
    Case("sort", lambda lib, x: lib.sort(x), [normal(3, 1031)], [SQUARE]),
    Case(
        "argsort/ties", lambda lib, x: lib.argsort(x, dim=1, descending=True, stable=True), [integers(3, 301, below=5)]
    ),
    Case("cumsum", lambda lib, x: lib.cumsum(x, 1), [normal(37, 53)], [SQUARE], half=True),
    Case("cumsum/one_long_row", lambda lib, x: lib.cumsum(x, 0), [normal(40_001)], [normal(1 << 24)]),
    Case("cumsum/columns", lambda lib, x: lib.cumsum(x, 0), [integers(301, 5, below=9)], [SQUARE]),
]
