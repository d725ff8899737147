"""The rarer activations, and the losses beside cross-entropy."""

from typing import Any

from gpulab.bench.case import Case, Input, integers, normal, uniform
from gpulab.bench.cases.elementwise import LARGE, each, wide


def probabilities(*shape: int) -> Input:
    return uniform(*shape, low=0.02, high=0.98)


def signs(*shape: int) -> Input:
    return Input(shape, lambda rng, size: 2 * rng.integers(0, 2, size) - 1)


def nll_loss(lib: Any, *x: Any) -> Any:
    return lib.F.nll_loss(*x, ignore_index=1)


CASES = [
    *(each(name, wide) for name in ("elu", "selu", "relu6", "hardtanh", "hardsigmoid", "hardswish", "logsigmoid")),
    each("mish", wide),
    Case("glu", lambda lib, x: lib.F.glu(x), [normal(37, 54)], [normal(*LARGE)]),
    Case(
        "prelu",
        lambda lib, x, slopes: lib.F.prelu(x, slopes),
        [normal(3, 5, 7), normal(5)],
        [normal(64, 128, 64, 64), normal(128)],
    ),
    Case("nll_loss", nll_loss, [normal(37, 5), integers(37, below=5)], [normal(*LARGE), integers(8192, below=4096)]),
    Case(
        "nll_loss/images",
        nll_loss,
        [normal(3, 5, 4, 7), integers(3, 4, 7, below=5), uniform(5, fixed=True)],
        [normal(16, 21, 256, 256), integers(16, 256, 256, below=21), uniform(21, fixed=True)],
    ),
    each("binary_cross_entropy", probabilities, probabilities),
    each("smooth_l1_loss", normal, normal, run=lambda lib, a, b: lib.F.smooth_l1_loss(a, b, beta=0.7)),
    each("huber_loss", normal, normal, run=lambda lib, a, b: lib.F.huber_loss(a, b, "none", 1.5)),
    each("kl_div", normal, probabilities, run=lambda lib, a, b: lib.F.kl_div(a, b, reduction="batchmean")),
    each("gaussian_nll_loss", normal, normal, uniform),
    *(each(name, normal, normal) for name in ("cosine_similarity", "pairwise_distance")),
    each("triplet_margin_loss", normal, normal, normal),
    each("margin_ranking_loss", normal, normal, signs),
    each("cosine_embedding_loss", normal, normal, lambda rows, _: signs(rows)),
]
