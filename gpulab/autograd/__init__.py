"""Gradients: `backward`, `grad`, and ops with a backward of your own."""

from typing import TYPE_CHECKING

from gpulab.autograd import function, functional
from gpulab.autograd.engine import backward, grad
from gpulab.autograd.function import Function
from gpulab.autograd.functional import Variable
from gpulab.autograd.numerical import GradcheckError, gradcheck
from gpulab.errors import missing_names

__all__ = ["Function", "GradcheckError", "Variable", "backward", "function", "functional", "grad", "gradcheck"]

if not TYPE_CHECKING:
    __getattr__ = missing_names(
        globals(), dict.fromkeys(["detect_anomaly", "set_detect_anomaly"], "use `with gl.detect_anomaly():`")
    )
