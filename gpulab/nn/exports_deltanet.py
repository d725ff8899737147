"""Names for `gpulab.nn`."""

from gpulab.nn.deltanet import GatedDeltaNet2
