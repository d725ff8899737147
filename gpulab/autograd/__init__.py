"""Gradients: `backward`, `grad`, and ops with a backward of your own."""

from gpulab.autograd.engine import backward, grad
from gpulab.autograd.function import Function
from gpulab.autograd.numerical import GradcheckError, gradcheck

__all__ = ["Function", "GradcheckError", "backward", "grad", "gradcheck"]
