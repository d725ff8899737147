"""Optimisers and learning-rate schedules. All of them work under `gl.capture`."""

from gpulab.optim import lr_scheduler
from gpulab.optim.algorithms import SGD, Adam, AdamW
from gpulab.optim.optimizer import Optimizer
