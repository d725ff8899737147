"""Optimisers and learning-rate schedulers. All of them work under `gl.capture`."""

from gpulab.optim import lr_scheduler
from gpulab.optim.algorithms import SGD, Adadelta, Adagrad, Adam, AdamW, RMSprop
from gpulab.optim.optimizer import Optimizer
