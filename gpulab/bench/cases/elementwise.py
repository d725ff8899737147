"""Element-wise ops, activations and losses."""

from collections.abc import Callable
from typing import Any

from gpulab.bench.case import Case, Input, booleans, integers, normal, uniform

SMALL, LARGE = (37, 53), (8192, 4096)


def each(name: str, *draws: Callable[..., Input], run: Any = None, timed: bool = True, **options: Any) -> Case:
    """A case whose arguments all have one shape. By default it calls the op that it is named for."""
    op = name.partition("/")[0]
    run = run or (lambda lib, *x: (getattr(lib.F, op, None) or getattr(lib.module, op))(*x))
    small, large = ([draw(*shape) for draw in draws] for shape in (SMALL, LARGE))
    return Case(name, run, small, large if timed else None, **options)


def wide(*shape: int) -> Input:
    return normal(*shape, scale=4)


def whole(*shape: int) -> Input:
    return integers(*shape, low=-9, below=10)


def with_specials(lib: Any, x: Any) -> Any:
    return lib.log(lib.round(x.detach())) / lib.round(x.detach() - 1)


def loss(name: str, shape: tuple[int, ...], *extra: Input, large: Any = None, **options: Any) -> Case:
    def inputs(shape: tuple[int, ...]) -> list[Input]:
        return [wide(*shape), integers(shape[0], *shape[2:], below=shape[1]), *extra]

    def run(lib: Any, *x: Any) -> Any:
        return lib.F.cross_entropy(*x, **options)

    return Case(f"cross_entropy/{name}", run, inputs(shape), large and inputs(large), half=not options and not extra)


CASES = [
    *(each(name, normal) for name in ("exp", "expm1", "erf", "abs", "square", "neg", "clone")),
    *(each(name, wide) for name in ("sin", "cos", "sign", "floor", "ceil", "round")),
    *(each(name, uniform) for name in ("log", "log1p", "sqrt", "rsqrt", "reciprocal")),
    *(each(name, wide, half=name == "gelu") for name in ("relu", "leaky_relu", "sigmoid", "tanh", "gelu", "silu")),
    each("softplus", wide),
    each("gelu/tanh", wide, run=lambda lib, x: lib.F.gelu(x, approximate="tanh")),
    each("swiglu", wide, normal, peer=lambda lib, gate, up: lib.F.silu(gate) * up, half=True),
    *(each(name, normal, normal, half=name == "mul") for name in ("add", "sub", "mul", "maximum", "minimum")),
    each("div", normal, uniform),
    each("pow", uniform, normal),
    each("pow/negative_base", normal, run=lambda lib, x: (x**3, x**2, 2**x), timed=False),
    each("remainder", wide, uniform),
    each("floor_divide", whole, run=lambda lib, x: (x // 4, x // -3, x % 4, x % -3, x**2, x**3, -abs(x))),
    each("mul/by_number", normal, run=lambda lib, x: 0.5 * x),
    each("add/chain", normal, normal, run=lambda lib, a, b: lib.tanh(a * b + 1) / (2 + lib.exp(-a))),
    each("clamp", normal, run=lambda lib, x: lib.clamp(x, -0.5, 0.7)),
    each("clamp/tensors", normal, normal, normal, timed=False),
    each("where", booleans, normal, normal),
    each("masked_fill", normal, booleans, run=lambda lib, x, mask: lib.masked_fill(x, mask, -3.0)),
    *(each(name, whole, whole, timed=name == "lt") for name in ("eq", "ne", "lt", "le", "gt", "ge")),
    *(each(f"logical_{name}", booleans, booleans, timed=name == "and") for name in ("and", "or", "xor")),
    each("logical_not", booleans),
    each("logical_and/operators", booleans, whole, run=lambda lib, m, n: (~m & (n > 0) | m, n & 5 ^ ~n), timed=False),
    each("isnan", wide, run=lambda lib, x: lib.isnan(with_specials(lib, x)), timed=False),
    each("isinf", wide, run=lambda lib, x: lib.isinf(with_specials(lib, x)), timed=False),
    each("isfinite", wide, run=lambda lib, x: lib.isfinite(with_specials(lib, x)), timed=False),
    each("to", wide, run=lambda lib, x: x.detach().to(lib.float16)),
    each("to/all", wide, run=lambda lib, x: (x.int(), x.int().bool(), x.detach().bfloat16()), timed=False),
    Case("add/row", lambda lib, a, b: a + b, [normal(37, 53), normal(53)], [normal(*LARGE), normal(4096)]),
    Case("mul/column", lambda lib, a, b: a * b, [normal(37, 52), normal(37, 1)], [normal(*LARGE), normal(8192, 1)]),
    Case("sub/both_broadcast", lambda lib, a, b: a - b, [normal(3, 1, 5, 1), normal(7, 1, 6)]),
    Case("add/transposed", lambda lib, a, b: a + b.T, [normal(37, 53), normal(53, 37)], [normal(4096, 4096)] * 2),
    each("mse_loss", normal, normal),
    each("l1_loss", normal, normal),
    each("binary_cross_entropy_with_logits", wide, lambda *shape: uniform(*shape, low=0, high=1)),
    loss("classes", (37, 53), large=(8192, 4096)),
    loss("few_classes", (301, 10), large=(1 << 20, 10)),
    loss("vocabulary", (3, 5003), large=(1024, 49152)),
    loss("smoothed", (37, 5), ignore_index=2, label_smoothing=0.1),
    loss("images", (3, 5, 4, 7), reduction="none"),
    loss("weighted", (37, 5), uniform(5, fixed=True), ignore_index=1, label_smoothing=0.2),
    each("cross_entropy/soft", wide, uniform, timed=False),
]
