"""Checks of a device and its driver against NumPy: the quick ones of the self-test, and `gpulab doctor`."""
