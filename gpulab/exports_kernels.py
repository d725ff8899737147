"""Names for `gpulab`."""

from gpulab import kernels
from gpulab.kernels import Kernel, differentiable
