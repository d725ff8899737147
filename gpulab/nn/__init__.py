"""Layers. Where PyTorch has one, it has the same name, arguments and `state_dict` keys."""

from gpulab.nn import functional, init, utils
from gpulab.nn.activations import GELU, LeakyReLU, ReLU, Sigmoid, SiLU, Softplus, Tanh
from gpulab.nn.branching import Parallel, Residual, SwiGLU
from gpulab.nn.containers import ModuleDict, ModuleList, Sequential
from gpulab.nn.dropout import Dropout
from gpulab.nn.embedding import Embedding
from gpulab.nn.linear import Flatten, Identity, Linear, Unflatten
from gpulab.nn.losses import BCEWithLogitsLoss, CrossEntropyLoss, L1Loss, MSELoss
from gpulab.nn.module import Module, Parameter
from gpulab.nn.norms import LayerNorm, LogSoftmax, RMSNorm, Softmax

# isort: split
from gpulab.nn.exports_deltanet import *  # noqa: F403
from gpulab.nn.exports_layers import *  # noqa: F403
from gpulab.nn.exports_transformers import *  # noqa: F403
