"""Names for `gpulab`."""

from gpulab.extension import load_ipython_extension
