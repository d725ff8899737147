"""`trace`: which thread touches which element, and what that costs a subgroup."""

from gpulab.kernels.tracing.costs import MemoryModel
from gpulab.kernels.tracing.report import Line, Trace
from gpulab.kernels.tracing.running import trace

__all__ = ["Line", "MemoryModel", "Trace", "trace"]
