"""Runs one generator function with gpulab and with PyTorch, and compares what it yields."""

import zlib

import numpy as np
import torch

import gpulab as gl
from tests.helpers import assert_close, values


def given(lib, *shape, seed=0):
    """The same numbers in both libraries."""
    return lib.tensor(np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32))


def filled(lib, model):
    """The model, with a state that depends only on the names and shapes."""
    state = {name: x for name, x in model.state_dict().items() if x.is_floating_point() and "running" not in name}
    new = {name: given(lib, *x.shape, seed=zlib.crc32(name.encode())) for name, x in state.items()}
    model.load_state_dict(new, strict=False)
    return model


def _frozen(fact):
    if isinstance(fact, (gl.Tensor, torch.Tensor)):
        return str(fact.dtype).split(".")[1].replace("float64", "float32"), np.array(values(fact))
    if isinstance(fact, dict):
        return "dict", _frozen(list(fact.items()))
    return [_frozen(each) for each in fact] if isinstance(fact, (tuple, list)) else fact


def _compare(ours, theirs, tolerance, where):
    if isinstance(theirs, np.ndarray):
        assert_close(ours, theirs, tolerance, where)
    elif isinstance(theirs, (tuple, list)):
        assert isinstance(ours, (tuple, list)) and len(ours) == len(theirs), f"{where}: {ours} is not {theirs}"
        for place, pair in enumerate(zip(ours, theirs, strict=True)):
            _compare(*pair, tolerance, f"{where}[{place}]")
    else:
        assert ours == theirs, where


def assert_same_facts(case, *arguments, tolerance=2e-5):
    ours, theirs = ([_frozen(fact) for fact in case(lib, *arguments)] for lib in (gl, torch))
    assert theirs
    _compare(ours, theirs, tolerance, "fact ")
