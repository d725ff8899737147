"""Layers that resize images, or trade their pixels for channels."""

from __future__ import annotations

from gpulab.nn.module import Module
from gpulab.ops.images import patches
from gpulab.ops.images.interpolation import Factors, interpolate
from gpulab.ops.windows import Sizes
from gpulab.tensors.tensor import Tensor


class Upsample(Module):
    """Resizes [batch, channels, ...] to `size` or by `scale_factor`, as `F.interpolate` does."""

    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: Factors | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        super().__init__()
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor

    def forward(self, input: Tensor) -> Tensor:
        return interpolate(
            input, self.size, self.scale_factor, self.mode, self.align_corners, self.recompute_scale_factor
        )


class UpsamplingNearest2d(Upsample):
    """`Upsample` in mode "nearest"."""

    def __init__(
        self, size: Sizes | None = None, scale_factor: Factors | None = None, *, mode: str = "nearest"
    ) -> None:
        super().__init__(size, scale_factor, mode)  # a printed layer names its mode


class UpsamplingBilinear2d(Upsample):
    """`Upsample` in mode "bilinear", with `align_corners`."""

    def __init__(
        self, size: Sizes | None = None, scale_factor: Factors | None = None, *, mode: str = "bilinear"
    ) -> None:
        super().__init__(size, scale_factor, mode, align_corners=True)


class PixelShuffle(Module):
    """[..., channels * r * r, height, width] as [..., channels, height * r, width * r]."""

    def __init__(self, upscale_factor: int) -> None:
        super().__init__()
        self.upscale_factor = upscale_factor

    def forward(self, input: Tensor) -> Tensor:
        return patches.pixel_shuffle(input, self.upscale_factor)


class PixelUnshuffle(Module):
    """The inverse of PixelShuffle."""

    def __init__(self, downscale_factor: int) -> None:
        super().__init__()
        self.downscale_factor = downscale_factor

    def forward(self, input: Tensor) -> Tensor:
        return patches.pixel_unshuffle(input, self.downscale_factor)


class Unfold(Module):
    """The sliding patches of [batch, channels, height, width], as [batch, channels * patch size, patches]."""

    def __init__(self, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1) -> None:
        super().__init__()
        self.kernel_size, self.dilation, self.padding, self.stride = kernel_size, dilation, padding, stride

    def forward(self, input: Tensor) -> Tensor:
        return patches.unfold(input, self.kernel_size, self.dilation, self.padding, self.stride)


class Fold(Module):
    """Lays the columns that Unfold gives back into images of `output_size`. Where patches overlap, they add up."""

    def __init__(
        self, output_size: Sizes, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
    ) -> None:
        super().__init__()
        self.output_size, self.kernel_size = output_size, kernel_size
        self.dilation, self.padding, self.stride = dilation, padding, stride

    def forward(self, input: Tensor) -> Tensor:
        return patches.fold(input, self.output_size, self.kernel_size, self.dilation, self.padding, self.stride)
