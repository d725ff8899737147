"""Convolution and pooling."""

from typing import Any

from gpulab.bench.case import Case, normal


def sliding(name: str, small: Any, large: Any = None, half: bool = False, **options: Any) -> Case:
    """The op that the name starts with, on tensors of these shapes."""

    def run(lib: Any, *tensors: Any) -> Any:
        return getattr(lib.F, name.partition("/")[0])(*tensors, **options)

    return Case(name, run, [normal(*shape) for shape in small], large and [normal(*s) for s in large], half=half)


IMAGES = [(64, 64, 112, 112)]
SEQUENCES = [(64, 256, 2048)]
VOLUMES = [(8, 32, 32, 64, 64)]

CASES = [
    sliding(
        "conv2d", [(3, 8, 9, 7), (16, 8, 3, 3), (16,)], [(64, 128, 28, 28), (128, 128, 3, 3), (128,)], True, padding=1
    ),
    sliding("conv2d/odd", [(2, 5, 7, 10), (7, 5, 3, 5)], [(33, 45, 37, 41), (77, 45, 3, 5)], True, padding="same"),
    sliding("conv2d/strided", [(3, 6, 9, 8), (10, 6, 3, 3)], [(64, 64, 56, 56), (128, 64, 3, 3)], stride=2, padding=1),
    sliding("conv2d/pointwise", [(3, 37, 6, 6), (35, 37, 1, 1)], [(64, 256, 28, 28), (128, 256, 1, 1)]),
    sliding(
        "conv2d/first_layer",
        [(5, 3, 12, 12), (11, 3, 3, 3), (11,)],
        [(128, 3, 64, 64), (64, 3, 3, 3), (64,)],
        padding=1,
    ),
    sliding(
        "conv2d/depthwise",
        [(2, 32, 9, 7), (32, 1, 3, 3), (32,)],
        [(256, 32, 56, 56), (32, 1, 3, 3), (32,)],
        True,
        padding=1,
        groups=32,
    ),
    sliding(
        "conv2d/every_option",
        [(3, 10, 9, 11), (14, 5, 3, 4), (14,)],
        stride=(2, 3),
        padding=(1, 2),
        dilation=(2, 1),
        groups=2,
    ),
    sliding(
        "conv1d", [(3, 9, 37), (13, 9, 5), (13,)], [(32, 256, 1024), (256, 256, 5), (256,)], padding="same", dilation=2
    ),
    sliding("conv1d/unbatched", [(2, 37), (3, 2, 4)], stride=3, padding="valid"),
    sliding("conv3d", [(2, 4, 5, 4, 6), (6, 2, 3, 2, 3), (6,)], stride=(2, 1, 1), padding=1, groups=2),
    sliding("conv3d/same", [(1, 3, 4, 3, 3), (2, 3, 3, 3, 3)], [(4, 32, 32, 56, 56), (64, 32, 3, 3, 3)], padding=1),
    sliding(
        "conv_transpose2d",
        [(3, 8, 5, 4), (8, 16, 4, 4), (16,)],
        [(128, 256, 16, 16), (256, 128, 4, 4), (128,)],
        True,
        stride=2,
        padding=1,
    ),
    sliding(
        "conv_transpose1d",
        [(2, 6, 11), (6, 2, 3), (4,)],
        [(32, 256, 512), (256, 64, 3), (128,)],
        stride=2,
        padding=1,
        output_padding=2,
        groups=2,
        dilation=3,
    ),
    sliding(
        "conv_transpose3d",
        [(2, 4, 3, 2, 3), (4, 3, 3, 3, 2), (6,)],
        [(4, 128, 16, 16, 16), (128, 32, 3, 3, 3), (64,)],
        stride=2,
        padding=1,
        output_padding=1,
        groups=2,
    ),
    sliding("max_pool2d", [(3, 5, 8, 12)], IMAGES, True, kernel_size=2),
    sliding(
        "max_pool2d/overlapping",
        [(3, 5, 10, 7)],
        IMAGES,
        kernel_size=3,
        stride=2,
        padding=1,
        ceil_mode=True,
        return_indices=True,
    ),
    sliding("max_pool1d", [(3, 5, 37)], SEQUENCES, kernel_size=3, stride=2, dilation=2),
    sliding("max_pool1d/long_window", [(3, 5, 613)], SEQUENCES, kernel_size=300, return_indices=True),
    sliding("avg_pool2d", [(3, 5, 9, 8)], IMAGES, True, kernel_size=3, stride=2, padding=1, ceil_mode=True),
    sliding("avg_pool1d", [(3, 5, 37)], SEQUENCES, kernel_size=4, stride=3, padding=2, count_include_pad=False),
    sliding("adaptive_avg_pool2d", [(3, 5, 11, 4)], IMAGES, output_size=(4, 7)),
    sliding("adaptive_avg_pool2d/global", [(3, 5, 7, 7)], [(256, 2048, 7, 7)], output_size=1),
    sliding("adaptive_avg_pool1d", [(3, 5, 613)], SEQUENCES, output_size=7),
    sliding("max_pool3d", [(2, 3, 5, 4, 7)], VOLUMES, kernel_size=(3, 2, 2), padding=(1, 0, 0), return_indices=True),
    sliding("avg_pool3d", [(2, 3, 5, 4, 7)], VOLUMES, kernel_size=3, stride=2, padding=1, count_include_pad=False),
    sliding("adaptive_avg_pool3d", [(3, 5, 4, 7)], VOLUMES, output_size=(2, 3, 4)),
    sliding("adaptive_max_pool3d", [(2, 3, 5, 4, 7)], VOLUMES, output_size=(2, None, 3)),
]
