"""Datasets and loaders, and recomputation that saves memory."""

from typing import TYPE_CHECKING

from gpulab.errors import missing_names
from gpulab.utils import checkpoint, data

if not TYPE_CHECKING:
    __getattr__ = missing_names(globals())
