"""Gated DeltaNet-2. PyTorch has neither op, so the peers are the formulas."""

from typing import Any

import numpy as np

from gpulab.bench.case import Case, Input, normal, uniform


def unit_rows(*shape: int) -> Input:
    """Rows of length one, which keep the recurrence stable."""

    def draw(rng: np.random.Generator, size: tuple[int, ...]) -> np.ndarray:
        rows = rng.standard_normal(size, np.float32)
        return rows / np.linalg.norm(rows, axis=-1, keepdims=True)

    return Input(shape, draw)


def rule_inputs(
    batch: int, heads: int, tokens: int, keys: int, values: int, group: int = 1, decay: float = 0.2
) -> list[Input]:
    """q, k, v, g, b, w and the initial state."""
    by_key, by_value = (batch, heads, tokens, keys), (batch, heads * group, tokens, values)
    gates = [uniform(*by_key, low=-decay, high=0), uniform(*by_key, low=0, high=1), uniform(*by_value, low=0, high=1)]
    return [unit_rows(*by_key), unit_rows(*by_key), normal(*by_value), *gates, normal(*by_value[:2], keys, values)]


def token_by_token(lib: Any, *inputs: Any, scale: float | None = None) -> tuple[Any, Any]:
    q, k, v, g, b, w, *given = inputs
    q, k, g, b = (x.repeat_interleave(v.shape[1] // q.shape[1], 1) for x in (q, k, g, b))
    state = given[0] if given else v.new_zeros((*v.shape[:2], q.shape[3], v.shape[3]))
    outputs = []
    for q_t, k_t, v_t, g_t, b_t, w_t in zip(*(x.unbind(2) for x in (q, k, v, g, b, w)), strict=True):
        state = g_t.exp()[..., None] * state
        r = w_t * v_t - ((b_t * k_t)[..., None] * state).sum(-2)
        state = state + k_t[..., None] * r[..., None, :]
        outputs.append((q_t[..., None] * state).sum(-2))
    return (q.shape[3] ** -0.5 if scale is None else scale) * lib.stack(outputs, 2), state


def triangular_solve(lib: Any, akk: Any, *sides: Any) -> list[Any]:
    exact = lib.promote_types(akk.dtype, lib.float32)  # PyTorch solves nothing in half precision
    lower = -akk.to(exact).tril(-1)
    return [lib.linalg.solve_triangular(lower, y.to(exact), upper=False, unitriangular=True) for y in sides]


def rule(variant: str, small: list[Input], large: Any = None, half: bool = False, **options: Any) -> Case:
    def run(lib: Any, *inputs: Any) -> Any:
        return lib.F.gated_delta_rule(*inputs, **options)

    return Case(f"gated_delta_rule/{variant}", run, small, large, token_by_token, half)


def systems(outer: tuple[int, ...], size: int, keys: int, values: int) -> list[Input]:
    return [normal(*outer, size, size, scale=1 / size), normal(*outer, size, keys), normal(*outer, size, values)]


SMALL, LARGE = rule_inputs(2, 2, 37, 10, 7, group=2), rule_inputs(8, 16, 256, 64, 64)
CASES = [
    rule("recurrent", SMALL, LARGE, half=True, mode="recurrent", chunk_size=16),
    rule("chunk", SMALL, LARGE, half=True, mode="chunk", chunk_size=16),
    Case(
        "chunk_substitution",
        lambda lib, *inputs: lib.F.chunk_substitution(*inputs),
        systems((2, 2, 3), 19, 10, 37),
        systems((4, 16, 32), 64, 128, 128),
        triangular_solve,
        half=True,
    ),
]
