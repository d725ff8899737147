"""Every op on 0-d and empty tensors: wherever PyTorch gives a result, gpulab gives the same, and the same gradient.

The calls are made up from each op's own signature, so a new op is swept as soon as it is exported.
"""

import inspect
import itertools
import warnings

import numpy as np
import pytest
import torch

import gpulab as gl
from gpulab.bench.case import outputs_of
from tests.helpers import assert_close

SHAPES = [(), (0,), (0, 3), (3, 0), (2, 0, 0)]
RANDOM = ("rand", "empty", "normal", "bernoulli", "multinomial")
FLOATS = "input other end tensor tensor1 tensor2 mat mat1 mat2 batch1 batch2 vec vec2 a b x1 x2 src source values"
FLOATS += " weight sorted_sequence boundaries elements test_elements"
SETTINGS = {
    "dim": [0, -1],
    **dict.fromkeys(("dim0", "axis0", "start", "length", "destination", "diagonal"), (0,)),
    **dict.fromkeys(("dim1", "axis1"), (-1,)),
    **dict.fromkeys(("k", "num_samples"), (0, 1)),
    **dict.fromkeys(("exponent", "chunks", "repeats", "shifts", "fill_value", "value"), (2,)),
    **dict.fromkeys(("split_size_or_sections", "indices_or_sections"), (2,)),
    **dict.fromkeys(("min", "max", "q"), (0.5,)),
    "reduce": ["amax", "mean"],
    "dims": [(0,), ()],
    "shape": [(0,), (1,), ()],
    "sizes": [(1, 0), (1, 1)],
    "size": [(2, 0), (2, 0, 3), ()],
    "equation": ["...,...->...", "...i,...i"],
}


def choices(op, parameter, shape):
    name, rng = parameter.name, np.random.default_rng(len(parameter.name))
    floats = rng.uniform(0.1, 0.9, shape).astype(np.float32)
    if op == "movedim" and name == "source":
        return [-1]
    if name == "vec" or (op in ("addmm", "addmv") and name == "input"):
        return [np.ones(shape[-1:] if name == "vec" else shape[:1], np.float32)]
    if name in ("tensors", "operands"):
        return [[floats, floats * 2], *([[np.zeros(0, np.float32), floats]] if op == "cat" else [])]
    if name in ("index", "indices"):
        return [0] if op == "select" else [np.zeros(each, np.int64) for each in dict.fromkeys((shape, (0,), ()))]
    if name in ("mask", "condition"):
        return [np.ones(shape, bool), np.zeros(shape, bool)]
    if name in FLOATS.split():
        is_whole = op.startswith("bitwise") or op == "bincount"
        return (
            [np.ones(shape, np.int64)] if is_whole else [floats, *([floats.T] if name not in ("input", "src") else [])]
        )
    return SETTINGS.get(name, ())


def calls(op):
    """The required arguments by position, with and without `dim`."""
    parameters = inspect.signature(getattr(gl, op)).parameters
    named = [each for each in parameters.values() if each.kind is not each.VAR_KEYWORD]
    needed = [each for each in named if each.default is each.empty or (op, each.name) in ALSO_NEEDED]
    for shape in SHAPES:
        for args in itertools.product(*(choices(op, each, shape) for each in needed)):
            args = (
                (*args[:-1], *args[-1])
                if needed[-1].kind is needed[-1].VAR_POSITIONAL and isinstance(args[-1], list)
                else args
            )
            yield args, {}
            if "dim" in parameters and parameters["dim"] not in needed:
                yield from ((args, {"dim": dim}) for dim in (0, -1))


ALSO_NEEDED = {
    ("clamp", "min"),
    ("scatter", "src"),
    ("where", "input"),
    ("where", "other"),
    ("repeat_interleave", "repeats"),
}
OPS = sorted(
    name
    for name, value in vars(gl).items()
    if inspect.isfunction(value)
    and inspect.unwrap(value).__module__.startswith("gpulab.ops")
    and value.__name__ == name
    and hasattr(torch, name)
    and {"input", "tensors", "operands", "x1", "a", "elements"} & inspect.signature(value).parameters.keys()
    and name not in ("as_strided", "randint_like", "index_put", "index_put_")
)


def outcome(lib, op, args, kwargs):
    leaves = []

    def made(value):
        if isinstance(value, list):
            return list(map(made, value))
        if isinstance(value, np.ndarray | np.generic):
            leaves.append(lib.tensor(np.array(value), requires_grad=value.dtype.kind == "f"))
            return leaves[-1]
        return value

    return outputs_of(getattr(lib, op)(*map(made, args), **kwargs)), [x for x in leaves if x.requires_grad]


def gradients(lib, outputs, leaves):
    found = lib.autograd.grad(sum(out.sum() for out in outputs), leaves, allow_unused=True)
    return [x * 0 if g is None else g.clone() for g, x in zip(found, leaves, strict=True)]


def check(op, args, kwargs):
    """Says whether PyTorch takes the call."""
    try:
        with warnings.catch_warnings(action="ignore"):
            expected, their_leaves = outcome(torch, op, args, kwargs)
    except (RuntimeError, IndexError, TypeError, ValueError):
        return False
    found, leaves = outcome(gl, op, args, kwargs)
    for ours, theirs in zip(found, expected, strict=True):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs
            continue
        assert (ours.shape, f"torch.{ours.dtype.name}") == (theirs.shape, str(theirs.dtype))
        if not op.startswith(RANDOM):
            assert_close(ours, theirs)
    both = [pair for pair in zip(found, expected, strict=True) if getattr(pair[1], "requires_grad", False)]
    try:
        wanted = (
            gradients(torch, [pair[1] for pair in both], their_leaves) if both and not op.startswith(RANDOM) else []
        )
    except RuntimeError:  # PyTorch has no gradient here
        return True
    for pair in zip(wanted and gradients(gl, [pair[0] for pair in both], leaves), wanted, strict=True):
        assert_close(*pair)
    return True


@pytest.mark.parametrize("op", OPS)
def test_zero_dimensional_and_empty(op):
    taken = 0
    for args, kwargs in calls(op):
        try:
            taken += check(op, args, kwargs)
        except Exception as error:
            error.add_note(f"{op}{tuple(getattr(each, 'shape', each) for each in args)} {kwargs}")
            raise
    assert taken
