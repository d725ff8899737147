"""Random programs of ops, views and changes in place: fused, unfused, captured and PyTorch must agree."""

import os

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gpulab as gl
from gpulab.bench.case import GPULAB, Library
from tests.helpers import assert_close

SIDE = 6


def add_in_place(lib, a, b):
    out = a * 1
    out += b
    return out


def assign_part(lib, a, b):
    out = a + 0
    earlier = out * 2
    out[1:4, ::2] = b[:3, 3:]
    out.T[0] -= b[5]
    return out + earlier


def overwrite_an_input(lib, a, b):
    scratch = a.detach() * 1
    before = scratch.T + 1
    scratch.mul_(3)
    return before * b + scratch


# Each takes two square matrices and gives one. None amplifies much, so one tolerance fits any chain.
OPS = [
    lambda lib, a, b: a + b,
    lambda lib, a, b: a * lib.tanh(b),
    lambda lib, a, b: lib.F.silu(a) - 0.5,
    lambda lib, a, b: lib.sin(a),
    lambda lib, a, b: a.T,
    lambda lib, a, b: a.T.contiguous(),
    lambda lib, a, b: a.reshape(2, 3, SIDE).permute(1, 2, 0).reshape(SIDE, SIDE),
    lambda lib, a, b: a[2].expand(SIDE, SIDE),
    lambda lib, a, b: a + b[:, 1:2],
    lambda lib, a, b: a - b.mean(0),
    lambda lib, a, b: a * lib.sigmoid(b.sum()),
    lambda lib, a, b: lib.tanh(a) @ b / SIDE,
    lambda lib, a, b: lib.softmax(a, -1) + b,
    lambda lib, a, b: lib.F.rms_norm(a, (SIDE,), b[0], 1.0),
    lambda lib, a, b: lib.cat([a[:, 4:], b[:4].T], 1),
    lambda lib, a, b: lib.cat(a.chunk(2)[::-1]),
    lambda lib, a, b: lib.where(lib.ones_like(a).tril() > 0, a, b),
    lambda lib, a, b: a[lib.arange(SIDE) // 2],
    add_in_place,
    assign_part,
    overwrite_an_input,
]
# An op, how far back each of its operands was made, and whether the program keeps the result.
STEP = st.tuples(st.sampled_from(range(len(OPS))), st.integers(1, 4), st.integers(1, 4), st.booleans())


def run(lib, program, inputs, seed):
    made, kept = list(inputs), []
    for op, first, second, keep in program:
        made.append(OPS[op](lib, made[-first % len(made)], made[-second % len(made)]))
        kept += [made[-1]] * keep
    loss = ((made[-1] + inputs[0] + inputs[1]) * seed).sum()
    return [*kept, made[-1], *lib.autograd.grad(loss, inputs)]


@settings(max_examples=int(os.environ.get("GPULAB_TEST_GRAPHS", "25")))
@given(st.lists(STEP, min_size=3, max_size=9))
def test_every_way_of_running_agrees(program):
    *arrays, seed = np.random.default_rng(0).standard_normal((3, SIDE, SIDE))
    expected = run(Library(torch), program, [torch.tensor(a, requires_grad=True) for a in arrays], torch.tensor(seed))
    inputs, seed = [gl.tensor(array, requires_grad=True) for array in arrays], gl.tensor(seed)
    fused = run(GPULAB, program, inputs, seed)
    with gl.fusion(False):
        unfused = run(GPULAB, program, inputs, seed)
    step = gl.capture(lambda seed: run(GPULAB, program, inputs, seed))
    step(seed * 0)
    for results in (fused, unfused, step(seed)):
        for ours, theirs in zip(results, expected, strict=True):
            assert_close(ours, theirs, 1e-4)
