"""Gradients: `backward`, `grad`, and ops with a backward of your own."""

from gpulab.autograd.engine import backward, grad

__all__ = ["backward", "grad"]
