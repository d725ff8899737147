"""The layers' operations as plain functions, under PyTorch's names."""

from gpulab.ops.attention.dot_product import scaled_dot_product_attention
from gpulab.ops.conv.convolution import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from gpulab.ops.delta.rule import gated_delta_rule
from gpulab.ops.delta.substitution import chunk_substitution
from gpulab.ops.elementwise.activations import gelu, leaky_relu, relu, sigmoid, silu, softplus, swiglu, tanh
from gpulab.ops.indexing.gather_scatter import embedding, one_hot, pad
from gpulab.ops.losses import binary_cross_entropy_with_logits, cross_entropy, l1_loss, mse_loss
from gpulab.ops.matmul.linear import linear
from gpulab.ops.norm.batch_norm import batch_norm
from gpulab.ops.norm.normalising import layer_norm, log_softmax, normalize, residual_rms_norm, rms_norm, softmax
from gpulab.ops.pool.pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    avg_pool1d,
    avg_pool2d,
    max_pool1d,
    max_pool2d,
)
from gpulab.ops.random import dropout
from gpulab.ops.rope import rope
