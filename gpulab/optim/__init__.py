"""Optimisers and learning-rate schedulers. All of them work under `gl.capture`."""

from typing import TYPE_CHECKING

from gpulab.errors import missing_names
from gpulab.optim import lr_scheduler
from gpulab.optim.algorithms import SGD, Adadelta, Adagrad, Adam, AdamW, RMSprop
from gpulab.optim.lbfgs import LBFGS
from gpulab.optim.optimizer import Optimizer

if not TYPE_CHECKING:
    __getattr__ = missing_names(globals())
