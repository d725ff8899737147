"""Learning-rate schedulers, as in PyTorch. Call `step()` after the optimiser's, in a captured function or outside."""

from typing import TYPE_CHECKING

from gpulab import errors
from gpulab.optim.lr_scheduler.absolute import (
    CosineAnnealingWarmRestarts,
    CyclicLR,
    LambdaLR,
    OneCycleLR,
    WarmupCosineLR,
)
from gpulab.optim.lr_scheduler.base import LRScheduler
from gpulab.optim.lr_scheduler.combined import ChainedScheduler, SequentialLR
from gpulab.optim.lr_scheduler.plateau import ReduceLROnPlateau
from gpulab.optim.lr_scheduler.relative import (
    ConstantLR,
    CosineAnnealingLR,
    ExponentialLR,
    LinearLR,
    MultiStepLR,
    PolynomialLR,
    StepLR,
)

_LRScheduler = LRScheduler  # PyTorch's other name for it, which many schedulers are written against

if not TYPE_CHECKING:
    __getattr__ = errors.missing_names(globals())
