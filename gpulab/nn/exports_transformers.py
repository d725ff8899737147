"""Names for `gpulab.nn`."""

from gpulab.nn.attention import SelfAttention
