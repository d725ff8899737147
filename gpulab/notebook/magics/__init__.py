"""`%gpulab` and its commands."""
