"""The layers' operations as plain functions, under PyTorch's names."""

from gpulab.ops.activations import gelu, leaky_relu, relu, sigmoid, silu, softplus, swiglu, tanh
from gpulab.ops.indexing import embedding, one_hot, pad
from gpulab.ops.losses import binary_cross_entropy_with_logits, cross_entropy, l1_loss, mse_loss
from gpulab.ops.normalising import layer_norm, log_softmax, normalize, residual_rms_norm, rms_norm, softmax
from gpulab.ops.products import linear
from gpulab.ops.random import dropout

# isort: split
from gpulab.nn.functional_deltanet import *  # noqa: F403
from gpulab.nn.functional_layers import *  # noqa: F403
from gpulab.nn.functional_transformers import *  # noqa: F403
