"""Diagonals, windows and other arrangements; einsum, and products built on matmul."""

from collections.abc import Callable
from typing import Any

from gpulab.bench.case import Case, normal

Shapes = list[tuple[int, ...]]
MATRIX: Shapes = [(7, 9)]
SQUARE: Shapes = [(4096, 4096)]
VECTOR: Shapes = [(4096,)]


def row(name: str, small: Shapes, large: Shapes | None, *extra: Any, run: Any = None, **options: Any) -> Case:
    """A case on normal numbers. By default it calls the op that it is named for, with the extra arguments last."""
    run = run or (lambda lib, *x: getattr(lib.module, name.partition("/")[0])(*x, *extra, **options))
    return Case(name, run, [normal(*shape) for shape in small], [normal(*shape) for shape in large] if large else None)


def used(view: Callable[..., Any]) -> Callable[..., Any]:
    """A view costs nothing until something reads it. A captured result is row-major, so PyTorch's is made so too."""
    return lambda lib, *x: (view(lib, *x) * 2).contiguous()


def joined(name: str, small: Shapes, large: Shapes) -> Case:
    return row(name, small, large, run=lambda lib, *x: getattr(lib, name)(x))


def einsum(name: str, equation: str, small: Shapes, large: Shapes) -> Case:
    return row(f"einsum/{name}", small, large, run=lambda lib, *x: lib.einsum(equation, *x))


def manhattan(lib: Any, a: Any, b: Any) -> Any:
    """PyTorch has no second derivative of its own here, so in float64, where it is the reference, it is spelled out."""
    return lib.cdist(a, b, 1) if a.dtype is lib.float32 else (a[..., None, :] - b).abs().sum(-1)


CASES = [
    row("t", MATRIX, SQUARE, run=used(lambda lib, x: lib.t(x))),
    row("swapaxes", MATRIX, SQUARE, run=used(lambda lib, x: lib.swapaxes(x, 0, 1))),
    row("select", [(3, 4, 5)], [(4096, 2, 4096)], run=used(lambda lib, x: lib.select(x, 1, -1))),
    row("broadcast_to", MATRIX, SQUARE, run=used(lambda lib, x: lib.broadcast_to(x, (2, *x.shape)))),
    row(
        "broadcast_tensors",
        [(7, 1), (9,)],
        [(4096, 1), *VECTOR],
        run=lambda lib, *x: lib.mul(*lib.broadcast_tensors(*x)),
    ),
    row("meshgrid", [(7,), (9,)], VECTOR * 2, run=lambda lib, *x: lib.mul(*lib.meshgrid(*x, indexing="xy"))),
    row("cartesian_prod", [(7,), (9,)], VECTOR * 2),
    row("atleast_1d", MATRIX, SQUARE, run=used(lambda lib, x: lib.atleast_1d(x))),
    row("atleast_2d", [(7,)], [(1 << 24,)], run=used(lambda lib, x: lib.atleast_2d(x))),
    joined("hstack", [(3, 2), (3, 5)], SQUARE * 2),
    joined("vstack", [(5,), (3, 5)], SQUARE * 2),
    joined("dstack", MATRIX * 2, SQUARE * 2),
    joined("column_stack", [(3,), (3, 5)], SQUARE * 2),
    row("block_diag", [(2, 3), (4,), (3, 1)], [(2048, 2048)] * 2),
    row("tensor_split", MATRIX, SQUARE, run=lambda lib, x: [part * 2 for part in lib.tensor_split(x, 4, 1)]),
    row("tile", MATRIX, SQUARE, (2,)),
    row("roll", [(2, 5, 7, 3)], [(64, 56, 56, 96)], (-3, 2), (1, 2)),
    row("rot90", MATRIX, SQUARE),
    row("diff", MATRIX, SQUARE, 2),
    row(
        "as_strided", MATRIX, SQUARE, run=used(lambda lib, x: lib.as_strided(x, (len(x) - 1,) * 2, (x.stride(0), 1), 1))
    ),
    row("as_strided/overlapping", MATRIX, None, run=used(lambda lib, x: lib.as_strided(x, (4, 3, 5), (2, 0, 1), 3))),
    row("unfold/tensor", [(3, 17, 2)], [(64, 4096, 64)], run=used(lambda lib, x: x.unfold(1, 5, 2))),
    row("unfold/long_windows", [(3, 41)], [(64, 4096)], run=used(lambda lib, x: x.unfold(1, 32, 1))),
    row("diagonal", [(3, 7, 9)], [(4096, 64, 64)], run=used(lambda lib, x: lib.diagonal(x, 1, 1, 2))),
    row("diag", [(7,)], VECTOR, -1),
    row("diag_embed", MATRIX, [(4096, 64)]),
    row("trace", MATRIX, SQUARE),
    row("mm", [(7, 9), (9, 5)], SQUARE * 2),
    row("bmm", [(3, 7, 9), (3, 9, 5)], [(64, 512, 512)] * 2),
    row("mv", [(7, 9), (9,)], SQUARE + VECTOR),
    row("dot", [(9,)] * 2, [(1 << 24,)] * 2),
    row("inner", [(3, 7, 9), (5, 9)], SQUARE * 2),
    row("addmm", [(5,), (7, 9), (9, 5)], VECTOR + SQUARE * 2, beta=0.5, alpha=2),
    row("baddbmm", [(3, 7, 5), (3, 7, 9), (3, 9, 5)], [(64, 512, 512)] * 3, alpha=0.3),
    row("addmv", [(7,), (7, 9), (9,)], VECTOR + SQUARE + VECTOR),
    row("kron", [(2, 3), (4, 5)], [(64, 64)] * 2),
    row("cross", [(7, 3)] * 2, [(1 << 22, 3)] * 2, 1),
    row("cdist", [(2, 31, 5), (7, 5)], [(4096, 256)] * 2),
    row("cdist/manhattan", [(2, 6, 5), (7, 5)], [(1024, 64)] * 2, run=manhattan),
    row("tensordot", [(3, 4, 5), (4, 6, 3)], [(64, 64, 2048), (64, 2048, 64)], ([0, 1], [2, 0])),
    einsum("attention", "bqhd,bkhd->bhqk", [(2, 7, 3, 5), (2, 9, 3, 5)], [(16, 1024, 8, 64)] * 2),
    einsum("channels", "bchw,oc->bohw", [(2, 5, 9, 8), (3, 5)], [(32, 256, 56, 56), (256, 256)]),
    einsum("row_by_row", "...d,...d", [(3, 7, 5)] * 2, SQUARE * 2),
    einsum("bilinear", "bi,oij,bj->bo", [(7, 3), (4, 3, 5), (7, 5)], [(4096, 64), (64, 64, 64), (4096, 64)]),
]
