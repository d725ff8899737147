"""Layers. Where PyTorch has one, it has the same name, arguments and `state_dict` keys."""

from typing import TYPE_CHECKING

from gpulab import errors
from gpulab.nn import functional, init, utils
from gpulab.nn.activations import (
    ELU,
    GELU,
    GLU,
    SELU,
    Hardsigmoid,
    Hardswish,
    Hardtanh,
    LeakyReLU,
    LogSigmoid,
    Mish,
    PReLU,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
    Softplus,
    Tanh,
)
from gpulab.nn.attention import SelfAttention
from gpulab.nn.batch_norm import BatchNorm1d, BatchNorm2d, BatchNorm3d, InstanceNorm1d, InstanceNorm2d, InstanceNorm3d
from gpulab.nn.branching import Parallel, Residual, SwiGLU
from gpulab.nn.cells import GRUCell, LSTMCell, RNNCell
from gpulab.nn.containers import ModuleDict, ModuleList, ParameterDict, ParameterList, Sequential
from gpulab.nn.convolution import Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from gpulab.nn.deltanet import GatedDeltaNet2
from gpulab.nn.dropout import Dropout, Dropout1d, Dropout2d, Dropout3d
from gpulab.nn.embedding import Embedding
from gpulab.nn.lazy import (
    LazyBatchNorm1d,
    LazyBatchNorm2d,
    LazyBatchNorm3d,
    LazyConv1d,
    LazyConv2d,
    LazyConv3d,
    LazyLinear,
)
from gpulab.nn.linear import Flatten, Identity, Linear, Unflatten
from gpulab.nn.losses import (
    BCELoss,
    BCEWithLogitsLoss,
    CosineEmbeddingLoss,
    CosineSimilarity,
    CrossEntropyLoss,
    GaussianNLLLoss,
    HuberLoss,
    KLDivLoss,
    L1Loss,
    MarginRankingLoss,
    MSELoss,
    NLLLoss,
    PairwiseDistance,
    SmoothL1Loss,
    TripletMarginLoss,
)
from gpulab.nn.module import Buffer, Module, Parameter
from gpulab.nn.multi_head import MultiheadAttention
from gpulab.nn.norms import GroupNorm, LayerNorm, LogSoftmax, RMSNorm, Softmax
from gpulab.nn.padding import (
    CircularPad1d,
    CircularPad2d,
    CircularPad3d,
    ConstantPad1d,
    ConstantPad2d,
    ConstantPad3d,
    ReflectionPad1d,
    ReflectionPad2d,
    ReflectionPad3d,
    ReplicationPad1d,
    ReplicationPad2d,
    ReplicationPad3d,
    ZeroPad1d,
    ZeroPad2d,
    ZeroPad3d,
)
from gpulab.nn.pooling import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveAvgPool3d,
    AdaptiveMaxPool1d,
    AdaptiveMaxPool2d,
    AdaptiveMaxPool3d,
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
)
from gpulab.nn.recurrent import GRU, LSTM, RNN
from gpulab.nn.resizing import (
    Fold,
    PixelShuffle,
    PixelUnshuffle,
    Unfold,
    Upsample,
    UpsamplingBilinear2d,
    UpsamplingNearest2d,
)
from gpulab.nn.transformer import Transformer, TransformerDecoder, TransformerEncoder
from gpulab.nn.transformer_layers import TransformerDecoderLayer, TransformerEncoderLayer

if not TYPE_CHECKING:
    __getattr__ = errors.missing_names(globals(), {"DataParallel": "there is one device, so use the model itself"})
