"""Names for `gpulab.nn`."""

from gpulab.nn.batch_norm import BatchNorm1d, BatchNorm2d
from gpulab.nn.convolution import Conv1d, Conv2d
from gpulab.nn.pooling import AdaptiveAvgPool1d, AdaptiveAvgPool2d, AvgPool1d, AvgPool2d, MaxPool1d, MaxPool2d
from gpulab.nn.recurrent import LSTM, RNN
