"""PyTorch models as gpulab modules. PyTorch only reads them: what runs is a program of our own ops."""

from gpulab.importing.layers import example_of, from_torch
from gpulab.importing.program import FromTorchError
