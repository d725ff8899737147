"""Names for `gpulab`."""

from gpulab.inspect.memory import memory_report, memory_stats, reset_peak_memory_stats
from gpulab.inspect.profile import profile
from gpulab.inspect.roofline import ceilings
from gpulab.inspect.watching import watch
