"""Names for `gpulab.nn`."""
