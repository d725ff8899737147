"""Optimisers and learning-rate schedules. All of them work under `gl.capture`."""

from gpulab.optim.algorithms import SGD, Adam, AdamW
from gpulab.optim.optimizer import Optimizer
