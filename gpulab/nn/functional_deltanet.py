"""Names for `gpulab.nn.functional`."""
