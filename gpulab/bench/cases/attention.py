"""Attention and RoPE."""

from typing import Any

from gpulab.bench.case import Case, Input, booleans, normal


def qkv(batch: int, heads: int, kv_heads: int, queries: int, keys: int, dim: int, v_dim: int = 0) -> list[Input]:
    shapes = (heads, queries, dim), (kv_heads, keys, dim), (kv_heads, keys, v_dim or dim)
    return [normal(batch, *shape) for shape in shapes]


def attention(variant: str, small: list[Input], large: Any = None, half: bool = False, **options: Any) -> Case:
    def run(lib: Any, *x: Any) -> Any:
        return lib.F.scaled_dot_product_attention(*x, **options)

    return Case(f"scaled_dot_product_attention/{variant}", run, small, large, half=half)


def rope_by_formula(lib: Any, x: Any, base: float = 10000.0, offset: int = 0) -> Any:
    tokens, dim = x.shape[-2:]
    place = {"device": x.device, "dtype": lib.promote_types(x.dtype, lib.float32)}
    angle = lib.outer(lib.arange(offset, offset + tokens, **place), base ** (-lib.arange(0, dim, 2, **place) / dim))
    low, high = x.chunk(2, -1)
    cos, sin = angle.cos().to(x.dtype), angle.sin().to(x.dtype)
    return lib.cat([low * cos - high * sin, high * cos + low * sin], -1)


CASES = [
    attention("causal", qkv(2, 3, 3, 37, 37, 12), qkv(8, 16, 16, 2048, 2048, 64), half=True, is_causal=True),
    attention("grouped", qkv(1, 4, 2, 19, 45, 7, 5), qkv(8, 12, 4, 1000, 1500, 128), enable_gqa=True, scale=0.7),
    attention(
        "masked", [*qkv(2, 2, 2, 19, 45, 8), booleans(19, 45)], [*qkv(32, 8, 8, 512, 512, 32), booleans(512, 512)]
    ),
    attention("biased", [*qkv(2, 2, 2, 19, 21, 8), normal(2, 1, 19, 21)]),
    attention("one_query", qkv(2, 4, 2, 1, 45, 12), qkv(8, 32, 8, 1, 8192, 128), half=True, enable_gqa=True),
    Case(
        "rope",
        lambda lib, x: lib.F.rope(x, 500.0, 3),
        [normal(2, 3, 19, 14)],
        [normal(16, 16, 2048, 64)],
        lambda lib, x: rope_by_formula(lib, x, 500.0, 3),
        half=True,
    ),
]
