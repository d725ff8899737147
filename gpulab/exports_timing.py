"""Names for `gpulab`."""

from gpulab.inspect.profile import profile
