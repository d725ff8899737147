"""Names for `gpulab.nn.functional`."""

from gpulab.ops.delta.rule import gated_delta_rule
from gpulab.ops.delta.substitution import chunk_substitution
