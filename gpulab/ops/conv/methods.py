"""Picks the method for a convolution or for its weight's gradient, and gives it parts that a shader can bind."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import ModuleType

from gpulab.ops.conv import channels_last, depthwise, direct, halo, implicit, pointwise, winograd
from gpulab.ops.conv.geometry import ConvolutionTunable, Geometry, Problem, summed
from gpulab.ops.reductions import reduce
from gpulab.ops.shapes import reshaped
from gpulab.ops.windows import Axis, bindable_parts
from gpulab.runtime.vulkan.adapters import DeviceInfo
from gpulab.tensors.mapping import fill
from gpulab.tensors.tensor import Tensor, narrowed
from gpulab.tuning import chooser

# The methods for each layout of the images, by whether that is channels-last.
METHODS = {
    True: {"depthwise": depthwise, "channels_last": channels_last, "halo": halo},
    False: {"direct": direct, "pointwise": pointwise, "halo": halo, "winograd": winograd, "implicit": implicit},
}


class _Methods(ConvolutionTunable[str]):
    def candidates(self, problem: Problem, info: DeviceInfo) -> list[str]:
        """As a rule, the first that suits is the fastest."""
        return [name for name, method in METHODS[problem.geometry.channels_last].items() if method.suits(*problem)]

    def estimate(self, name: str, problem: Problem, info: DeviceInfo) -> float:
        return -(name == "halo" and problem.geometry.channels_last and halo.beats_gemm(*problem))


METHOD = _Methods("convolution", "conv/direct", "conv/halo", "conv/winograd", "conv/tiled")


def _method(geometry: Geometry, for_weights: bool) -> ModuleType:
    return METHODS[geometry.channels_last][chooser.choose(METHOD, Problem(geometry, for_weights)) or "implicit"]


def convolve(name: str, x: Tensor, weight: Tensor, out: Tensor, groups: int, axes: Sequence[Axis], last: bool) -> None:
    """Fills `out` [image, filter..., y, x] from `weight` [filter..., channel, y, x]. Filters may take several axes.

    Any strides give the right result, but the method is chosen for images that lie channels-`last`, or that do not.
    """
    if not (weight.numel() and out.numel()):
        fill(out, 0)
        return
    for images, result in bindable_parts(x, out):
        geometry = Geometry.of(images, weight, math.prod(weight.shape[:-3]), out.shape[-2:], groups, axes, last)
        _method(geometry, for_weights=False).convolve(name, geometry, images, weight, result)


def correlate(
    name: str, x: Tensor, g: Tensor, out: Tensor, bias_out: Tensor | None, groups: int, axes: Sequence[Axis], last: bool
) -> None:
    """Fills `out` with the weight's gradient, and `bias_out` with the bias's, from the output's gradient g."""
    if not (g.numel() and out.numel()):
        fill(out, 0)
        if bias_out is not None:
            reduce("sum", g, [0, 2, 3], bias_out, name)
        return
    parts = list(bindable_parts(x, g))
    with summed(name, len(parts), out, bias_out) as terms:
        for i, (images, gradients) in enumerate(parts):
            own = [t if t is None or len(parts) == 1 else reshaped(narrowed(t, 0, i, 1), t.shape[1:]) for t in terms]
            geometry = Geometry.of(images, g, out.shape[0], g.shape[-2:], groups, axes, last)
            _method(geometry, for_weights=True).correlate(name, geometry, images, gradients, *own)
