"""Names for `gpulab.nn.functional`."""

from gpulab.ops.batch_norm import batch_norm
from gpulab.ops.convolution import conv1d, conv2d
from gpulab.ops.pooling import adaptive_avg_pool1d, adaptive_avg_pool2d, avg_pool1d, avg_pool2d, max_pool1d, max_pool2d
