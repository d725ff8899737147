"""Multi-head attention with its projections."""

from typing import Any

from gpulab.bench.case import Case, Input, normal


def inputs(tokens: int, batch: int, width: int) -> list[Input]:
    weights = [(3 * width, width), (3 * width,), (width, width), (width,)]
    return [normal(tokens, batch, width), *(normal(*shape, scale=width**-0.5) for shape in weights)]


def run(lib: Any, x: Any, weight: Any, bias: Any, *out: Any) -> Any:
    width, unused = x.shape[-1], (None, None, False, 0.0)
    attend = lib.F.multi_head_attention_forward
    return attend(x, x, x, width, max(width // 64, 2), weight, bias, *unused, *out, need_weights=False)[0]


CASES = [Case("multi_head_attention_forward", run, inputs(5, 3, 8), inputs(512, 16, 768))]
