"""Reductions."""

from typing import Any

from gpulab.bench.case import Case, booleans, integers, normal


def along(name: str, small: tuple[int, ...], large: Any, dim: Any, draw: Any = normal, **options: Any) -> Case:
    op = name.partition("/")[0]

    def run(lib: Any, x: Any) -> Any:
        return getattr(lib, op)(x, **({} if dim is None else {"dim": dim}), **options)

    return Case(name, run, [draw(*small)], large and [draw(*large)], half=name in ("sum/rows", "mean"))


def few_values(*shape: int) -> Any:
    return integers(*shape, below=4)


SQUARE = (8192, 4096)

CASES = [
    along("sum/rows", (37, 531), SQUARE, 1),
    along("sum/columns", (531, 37), SQUARE, 0),
    along("sum/one_long_row", (300_007,), (1 << 25,), None),
    along("sum/short_rows", (1031, 3), (1 << 22, 8), -1),
    along("sum/tall", (70_001, 3), (1 << 22, 8), 0),
    along("sum/channels", (5, 7, 9, 11), (128, 64, 56, 56), (0, 2, 3), keepdim=True),
    along("sum/middle", (5, 37, 12), (64, 512, 1024), 1),
    along("sum/integers", (37, 53), None, 0, few_values),
    along("mean", (37, 53), SQUARE, 1),
    along("var", (37, 53), SQUARE, 1),
    along("std", (37, 53), SQUARE, 0, correction=0),
    along("norm", (37, 53), SQUARE, 1),
    along("norm/cubic", (37, 53), None, 0, p=3),
    along("amax", (37, 53), SQUARE, 1),
    along("amin", (5, 7, 9), (256, 256, 512), (0, 1)),
    along("argmax", (37, 53), SQUARE, 1),
    along("argmax/ties", (37, 53), None, None, few_values),
    along("argmin", (37, 53), SQUARE, 0, keepdim=True),
    along("max", (37, 53), SQUARE, 1),
    along("min", (37, 53), SQUARE, 0),
    along("any", (37, 5), SQUARE, 1, lambda *shape: booleans(*shape, share=0.1)),
    along("all", (5, 37), SQUARE, 0, lambda *shape: booleans(*shape, share=0.9)),
    along("logsumexp", (37, 53), SQUARE, 1),
    Case("amax/ties", lambda lib, x: lib.amax(x + (lib.round(x) - x).detach(), 1), [normal(9, 7)]),
    Case("sum/strided", lambda lib, x: x[1:, ::2].permute(2, 0, 1).sum((0, 2)), [normal(5, 13, 6)]),
]
