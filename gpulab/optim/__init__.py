"""Optimisers and learning-rate schedulers. All but LBFGS work under `gl.capture`."""

from typing import TYPE_CHECKING

from gpulab import errors
from gpulab.optim import lr_scheduler, swa_utils
from gpulab.optim.algorithms import SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, NAdam, RAdam, RMSprop
from gpulab.optim.lbfgs import LBFGS
from gpulab.optim.optimizer import Optimizer

if not TYPE_CHECKING:
    __getattr__ = errors.missing_names(globals(), {"SparseAdam": "an Embedding's gradient is dense here, so use Adam"})
