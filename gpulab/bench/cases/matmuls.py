"""Matmuls and linear layers."""

from typing import Any

from gpulab.bench.case import Case, normal


def matmul(name: str, small: Any, large: Any = None, run: Any = None, half: bool = False) -> Case:
    inputs = [[normal(*shape) for shape in shapes] if shapes else None for shapes in (small, large)]
    assert inputs[0] is not None
    return Case(name, run or (lambda lib, a, b: lib.matmul(a, b)), inputs[0], inputs[1], half=half)


def linear(lib: Any, *x: Any) -> Any:
    return lib.F.linear(*x)


CASES = [
    matmul("matmul", [(37, 53), (53, 45)], [(4096, 4096), (4096, 4096)], half=True),
    matmul("matmul/odd", [(130, 72), (72, 136)], [(2001, 1003), (1003, 3005)], half=True),
    matmul("matmul/transposed", [(53, 37), (45, 53)], None, lambda lib, a, b: a.T @ b.T),
    matmul("matmul/batched", [(3, 17, 9), (3, 9, 21)], [(256, 256, 64), (256, 64, 256)]),
    matmul("matmul/broadcast", [(2, 1, 17, 9), (3, 9, 21)]),
    matmul("matmul/deep", [(9, 9001), (9001, 7)], [(128, 1 << 17), (1 << 17, 128)]),
    matmul("matmul/slices", [(4, 20, 30)], None, lambda lib, x: x[:2, 1:18, 3:12] @ x[2:, 5:14, 1:22], half=True),
    matmul("matmul/matrix_vector", [(37, 53), (53,)], [(8192, 4096), (4096,)]),
    matmul("matmul/vector_matrix", [(53,), (53, 37)], [(4096,), (4096, 8192)]),
    matmul("matmul/vectors", [(531,), (531,)]),
    matmul("outer", [(37,), (53,)], [(8192,), (4096,)], lambda lib, a, b: lib.outer(a, b)),
    matmul("linear", [(3, 13, 53), (45, 53), (45,)], [(16384, 1024), (1024, 1024), (1024,)], linear, half=True),
    matmul("linear/one_token", [(1, 531), (45, 531), (45,)], [(1, 4096), (8192, 4096), (8192,)], linear, half=True),
    matmul("linear/tall", [(9001, 8), (5, 8), (5,)], [(1 << 19, 64), (32, 64), (32,)], linear),
]
