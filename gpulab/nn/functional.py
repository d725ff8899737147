"""The layers' operations as plain functions, under PyTorch's names."""

from typing import TYPE_CHECKING

from gpulab import errors
from gpulab.ops.attention.dot_product import scaled_dot_product_attention
from gpulab.ops.conv.convolution import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from gpulab.ops.delta.rule import gated_delta_rule
from gpulab.ops.delta.substitution import chunk_substitution
from gpulab.ops.dropout import dropout, dropout1d, dropout2d, dropout3d
from gpulab.ops.elementwise.activations import (
    elu,
    gelu,
    glu,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    logsigmoid,
    mish,
    prelu,
    relu,
    relu6,
    selu,
    sigmoid,
    silu,
    softplus,
    swiglu,
    tanh,
)
from gpulab.ops.embedding import embedding, one_hot
from gpulab.ops.gumbel import gumbel_softmax
from gpulab.ops.images.interpolation import interpolate
from gpulab.ops.images.padding import pad
from gpulab.ops.images.patches import fold, pixel_shuffle, pixel_unshuffle, unfold
from gpulab.ops.images.warping import affine_grid, grid_sample
from gpulab.ops.losses import cross_entropy, nll_loss
from gpulab.ops.matmul.linear import linear
from gpulab.ops.multi_head import multi_head_attention_forward
from gpulab.ops.norm.batch_norm import batch_norm
from gpulab.ops.norm.group_norm import group_norm, instance_norm
from gpulab.ops.norm.normalising import layer_norm, log_softmax, normalize, residual_rms_norm, rms_norm, softmax
from gpulab.ops.pointwise_losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    gaussian_nll_loss,
    huber_loss,
    kl_div,
    l1_loss,
    mse_loss,
    smooth_l1_loss,
)
from gpulab.ops.pool.pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from gpulab.ops.rope import rope
from gpulab.ops.similarity import (
    cosine_embedding_loss,
    cosine_similarity,
    margin_ranking_loss,
    pairwise_distance,
    triplet_margin_loss,
)

if not TYPE_CHECKING:
    __getattr__ = errors.missing_names(globals(), {"upsample": "write interpolate"})
