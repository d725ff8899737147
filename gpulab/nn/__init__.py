"""Layers. Where PyTorch has one, it has the same name, arguments and `state_dict` keys."""

from gpulab.nn import functional, init, utils
from gpulab.nn.activations import GELU, LeakyReLU, ReLU, Sigmoid, SiLU, Softplus, Tanh
from gpulab.nn.attention import SelfAttention
from gpulab.nn.batch_norm import BatchNorm1d, BatchNorm2d
from gpulab.nn.branching import Parallel, Residual, SwiGLU
from gpulab.nn.containers import ModuleDict, ModuleList, ParameterDict, ParameterList, Sequential
from gpulab.nn.convolution import Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from gpulab.nn.deltanet import GatedDeltaNet2
from gpulab.nn.dropout import Dropout
from gpulab.nn.embedding import Embedding
from gpulab.nn.linear import Flatten, Identity, Linear, Unflatten
from gpulab.nn.losses import BCEWithLogitsLoss, CrossEntropyLoss, L1Loss, MSELoss
from gpulab.nn.module import Buffer, Module, Parameter
from gpulab.nn.norms import LayerNorm, LogSoftmax, RMSNorm, Softmax
from gpulab.nn.pooling import AdaptiveAvgPool1d, AdaptiveAvgPool2d, AvgPool1d, AvgPool2d, MaxPool1d, MaxPool2d
from gpulab.nn.recurrent import LSTM, RNN
