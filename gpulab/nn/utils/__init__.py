"""Gradient clipping, weights that are computed from other tensors, and padding of sequences."""

from typing import TYPE_CHECKING

from gpulab.errors import missing_names
from gpulab.nn.utils import parametrizations, parametrize, rnn
from gpulab.nn.utils.clipping import clip_grad_norm_, clip_grad_value_
from gpulab.nn.utils.flat_norms import remove_spectral_norm, remove_weight_norm, spectral_norm, weight_norm
from gpulab.nn.utils.vectors import parameters_to_vector, vector_to_parameters

if not TYPE_CHECKING:
    __getattr__ = missing_names(globals())
