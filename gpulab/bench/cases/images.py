"""Resizing, warping and rearranging images, and the norms of single examples."""

from typing import Any

import numpy as np

from gpulab.bench.case import Case, Input, normal

SMALL, LARGE, LARGE_CHANNELS_LAST = normal(2, 4, 5, 7), normal(32, 128, 64, 64), normal(32, 64, 64, 128)


def on_images(name: str, small: list[Input], large: Any, *settings: Any, half: bool = False, **options: Any) -> Case:
    """The op that the name starts with. If the name says so, images come and go with their channels last."""

    def run(lib: Any, x: Any, *others: Any) -> Any:
        op = getattr(lib.F, name.partition("/")[0])
        if name.endswith("channels_last"):
            return op(x.movedim(-1, 1), *settings, *others, **options).movedim(1, -1)
        return op(x, *settings, *others, **options)

    return Case(name, run, small, large, half=half)


def grid(images: int, height: int, width: int) -> Input:
    """Every pixel in its place, give or take two, as optical flow has them."""

    def draw(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        places = np.stack(np.meshgrid(np.linspace(-1, 1, width), np.linspace(-1, 1, height)), -1)
        return (places + rng.uniform(-4, 4, shape) / (width, height)).astype(np.float32)

    return Input((images, height, width, 2), draw)


CASES = [
    on_images("interpolate", [SMALL], [LARGE], scale_factor=2),
    on_images(
        "interpolate/linear", [normal(2, 3, 7)], [normal(32, 128, 4096)], size=None, scale_factor=1.6, mode="linear"
    ),
    on_images("interpolate/bilinear", [SMALL], [LARGE], scale_factor=2, mode="bilinear", half=True),
    on_images("interpolate/bicubic", [SMALL], [LARGE], scale_factor=1.5, mode="bicubic", align_corners=True),
    on_images(
        "interpolate/channels_last", [normal(2, 5, 7, 8)], [LARGE_CHANNELS_LAST], scale_factor=2, mode="bilinear"
    ),
    on_images("group_norm", [SMALL, normal(4), normal(4)], [LARGE, normal(128), normal(128)], 2, half=True),
    on_images("group_norm/channels_last", [normal(2, 3, 5, 64)], [LARGE_CHANNELS_LAST], 32),
    on_images("instance_norm", [SMALL], [LARGE]),
    on_images("pixel_shuffle", [SMALL], [LARGE], 2),
    on_images("pixel_unshuffle", [normal(2, 3, 4, 6)], [LARGE], 2),
    on_images("unfold", [SMALL], [normal(32, 32, 64, 64)], 3, padding=1),
    on_images("fold", [normal(2, 18, 32 * 32)], [normal(128, 288, 32 * 32)], 32, 3, padding=1),
    on_images(
        "grid_sample", [SMALL, grid(2, 3, 6)], [normal(32, 32, 128, 128), grid(32, 128, 128)], align_corners=False
    ),
    Case(
        "affine_grid",
        lambda lib, theta: lib.F.affine_grid(theta, (len(theta), 1, len(theta) + 1, len(theta)), align_corners=False),
        [normal(3, 2, 3)],
        [normal(256, 2, 3)],
    ),
    on_images("adaptive_max_pool1d", [normal(2, 3, 11)], [normal(32, 128, 4096)], 4),
    on_images("adaptive_max_pool2d", [SMALL], [LARGE], (3, 4)),
]
