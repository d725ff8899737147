"""Kernels of your own: write, check, trace, time, tune and differentiate them, or edit the built-in ones."""

from gpulab.kernels.checking import Check, check
from gpulab.kernels.copying import copy_shader
from gpulab.kernels.editing import restore_shader, shader_files, shader_source, swap_shader, swapped_shaders
from gpulab.kernels.kernel import Kernel
from gpulab.kernels.pairing import KernelOp, differentiable
from gpulab.kernels.timing import Benchmark, bench
from gpulab.kernels.tracing import Trace, trace
from gpulab.kernels.tuning import Tuning, tune

__all__ = [
    *("Benchmark", "Check", "Kernel", "KernelOp", "Trace", "Tuning", "bench", "check", "copy_shader", "differentiable"),
    *("restore_shader", "shader_files", "shader_source", "swap_shader", "swapped_shaders", "trace", "tune"),
]
