"""Names for `gpulab.nn.functional`."""

from gpulab.ops.attention.dot_product import scaled_dot_product_attention
from gpulab.ops.rope import rope
