"""Matrix products."""

from typing import Any

from gpulab.bench.case import Case, normal


def product(name: str, small: Any, large: Any = None, run: Any = None, half: bool = False) -> Case:
    inputs = [[normal(*shape) for shape in shapes] if shapes else None for shapes in (small, large)]
    assert inputs[0] is not None
    return Case(name, run or (lambda lib, a, b: lib.matmul(a, b)), inputs[0], inputs[1], half=half)


def linear(lib: Any, *x: Any) -> Any:
    return lib.F.linear(*x)


CASES = [
    product("matmul", [(37, 53), (53, 45)], [(4096, 4096), (4096, 4096)], half=True),
    product("matmul/odd", [(130, 72), (72, 136)], [(2001, 1003), (1003, 3005)], half=True),
    product("matmul/transposed", [(53, 37), (45, 53)], None, lambda lib, a, b: a.T @ b.T),
    product("matmul/batched", [(3, 17, 9), (3, 9, 21)], [(256, 256, 64), (256, 64, 256)]),
    product("matmul/broadcast", [(2, 1, 17, 9), (3, 9, 21)]),
    product("matmul/deep", [(9, 9001), (9001, 7)], [(128, 1 << 17), (1 << 17, 128)]),
    product("matmul/slices", [(4, 20, 30)], None, lambda lib, x: x[:2, 1:18, 3:12] @ x[2:, 5:14, 1:22], half=True),
    product("matmul/matrix_vector", [(37, 53), (53,)], [(8192, 4096), (4096,)]),
    product("matmul/vector_matrix", [(53,), (53, 37)], [(4096,), (4096, 8192)]),
    product("matmul/vectors", [(531,), (531,)]),
    product("outer", [(37,), (53,)], [(8192,), (4096,)], lambda lib, a, b: lib.outer(a, b)),
    product("linear", [(3, 13, 53), (45, 53), (45,)], [(16384, 1024), (1024, 1024), (1024,)], linear, half=True),
    product("linear/one_token", [(1, 531), (45, 531), (45,)], [(1, 4096), (8192, 4096), (8192,)], linear, half=True),
    product("linear/tall", [(9001, 8), (5, 8), (5,)], [(1 << 19, 64), (32, 64), (32,)], linear),
]
