"""The gradients of a norm's weight and bias come from the dispatch that makes its input's."""

import numpy as np
import pytest
import torch

import gpulab as gl
import gpulab.nn.functional as F
from tests.helpers import assert_close, poison_free_memory, recorded_steps, weaker_device


def gradients(lib, functional, op, rows, size):
    rng = np.random.default_rng(0)
    shapes = [(rows, size), (rows, size), *[(size,)] * (2 if op == "layer_norm" else 1)]
    g, x, *parameters = (lib.tensor(rng.standard_normal(shape, np.float32), requires_grad=True) for shape in shapes)
    return lib.autograd.grad(getattr(functional, op)(x, (size,), *parameters, eps=1e-5), [x, *parameters], g.detach())


def checked_steps(op, rows, size):
    poison_free_memory()
    with recorded_steps() as steps:
        ours = gradients(gl, F, op, rows, size)
    for actual, expected in zip(ours, gradients(torch, torch.nn.functional, op, rows, size), strict=True):
        assert_close(actual, expected)
    return [step for step in steps if step.name.startswith(f"{op}_grad")]


@pytest.mark.parametrize("op", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize(("rows", "size"), [(768, 128), (2401, 190), (8320, 384), (4096, 768), (9000, 7)])
def test_one_short_pass_finishes_the_sums(op, rows, size):
    with weaker_device(kind="discrete", cores=132):
        first, *sums = checked_steps(op, rows, size)
    assert first.assembly.grid[0] >= 132
    assert [step.level for step in sums] == [first.level + 1] * (2 if op == "layer_norm" else 1)
    assert all(step.bytes <= 4 * size * 600 for step in sums)


@pytest.mark.parametrize("size", [1024, 4096, 9000])
def test_rows_of_any_length_fit_the_least_shared_memory(size):
    with weaker_device(kind="discrete", cores=132, shared_bytes=16384):
        checked_steps("layer_norm", 37, size)
