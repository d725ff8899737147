"""Layers. Where PyTorch has one, it has the same name, arguments and `state_dict` keys."""

from gpulab.nn import functional
from gpulab.nn.activations import GELU, LeakyReLU, ReLU, Sigmoid, SiLU, Softplus, Tanh
from gpulab.nn.containers import ModuleDict, ModuleList, Sequential
from gpulab.nn.linear import Flatten, Identity, Linear, Unflatten
from gpulab.nn.module import Module, Parameter

# isort: split
from gpulab.nn.exports_layers import *  # noqa: F403
from gpulab.nn.exports_transformers import *  # noqa: F403
from gpulab.nn.exports_deltanet import *  # noqa: F403
