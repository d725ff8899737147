"""Names for `gpulab`."""

from gpulab import models
