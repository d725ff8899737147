"""Names for `gpulab`."""
