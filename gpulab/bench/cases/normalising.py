"""Softmax and the norms."""

from typing import Any

from gpulab.bench.case import Case, normal

LARGE, WEIGHT = normal(16384, 4096), normal(4096)


def layer_norm(lib: Any, x: Any, *affine: Any) -> Any:
    return lib.F.layer_norm(x, affine[0].shape if affine else x.shape[-1:], *affine)


def rms_norm(lib: Any, x: Any, *weight: Any) -> Any:
    return lib.F.rms_norm(x, x.shape[-1:], *weight, eps=1e-5)


CASES = [
    Case("softmax", lambda lib, x: lib.softmax(x, -1), [normal(37, 53, scale=4)], [LARGE], half=True),
    Case("softmax/short_rows", lambda lib, x: lib.softmax(x, -1), [normal(301, 3)], [normal(1 << 21, 16)]),
    Case("softmax/long_rows", lambda lib, x: lib.softmax(x, -1), [normal(2, 9001)], [normal(512, 49152)]),
    Case("softmax/channels", lambda lib, x: lib.softmax(x, 1), [normal(3, 7, 5)], [normal(64, 128, 4096)]),
    Case(
        "softmax/temperature",
        lambda lib, x: lib.F.softmax(x, -1, temperature=0.7),
        [normal(5, 53)],
        peer=lambda lib, x: lib.softmax(x / 0.7, -1),
    ),
    Case("log_softmax", lambda lib, x: lib.log_softmax(x, -1), [normal(37, 53, scale=4)], [LARGE]),
    Case("log_softmax/channels", lambda lib, x: lib.log_softmax(x, 0), [normal(7, 5)]),
    Case("normalize", lambda lib, x: lib.F.normalize(x), [normal(37, 53)], [LARGE]),
    Case("normalize/p", lambda lib, x: (lib.F.normalize(x, 1, 0), lib.F.normalize(x, 2.5)), [normal(7, 5)]),
    Case("layer_norm", layer_norm, [normal(37, 53), normal(53), normal(53)], [LARGE, WEIGHT, WEIGHT], half=True),
    Case("layer_norm/two_axes", layer_norm, [normal(3, 7, 9), normal(7, 9)]),
    Case(
        "layer_norm/many_rows",
        layer_norm,
        [normal(13001, 39), normal(39), normal(39)],
        [normal(65536, 768), normal(768), normal(768)],
    ),
    Case("layer_norm/long_rows", layer_norm, [normal(2, 9001)], [normal(512, 65536)]),
    Case("rms_norm", rms_norm, [normal(3, 13, 53), normal(53)], [LARGE, WEIGHT], half=True),
    Case("rms_norm/narrow", rms_norm, [normal(301, 8), normal(8)], [normal(1 << 18, 128), normal(128)]),
    Case(
        "residual_rms_norm",
        lambda lib, a, b, weight: lib.F.residual_rms_norm(a, b, weight, 1e-5),
        [normal(37, 53), normal(37, 53), normal(53)],
        [LARGE, LARGE, WEIGHT],
        lambda lib, a, b, weight: (rms_norm(lib, total := a + b, weight), total),
    ),
]
