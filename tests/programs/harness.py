"""Runs a program written for PyTorch with only its imports changed, and then in PyTorch from the same chances.

gpulab runs untouched, while a tape notes its random draws and its layers' first weights. PyTorch is given those.
"""

import contextlib
import functools
import io
import re
import sys
import tempfile
from collections import deque
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import gpulab as gl

DRAWS = (
    "rand",
    "rand_like",
    "randn",
    "randn_like",
    "randint",
    "randint_like",
    "randperm",
    "normal",
    "bernoulli",
    "multinomial",
)
PROGRAMS = {path.stem: path for path in sorted(Path(__file__).with_name("pytorch").glob("*.py"))}
NUMBER = re.compile(r"-?\d+\.\d+(?:e[-+]\d+)?")


def with_gpulab(source):
    source = re.sub(r"^(import|from) torch\b", r"\1 gpulab", source, flags=re.M)
    return re.sub(r"^import gpulab$", "import gpulab as torch", source, flags=re.M)


def run(source, path):
    """What it printed, and its variables."""
    variables = {"__name__": "__main__", "__file__": str(path)}
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        exec(compile(source, path, "exec"), variables)
    return printed.getvalue(), variables


def assert_same_text(ours, theirs, tolerance):
    """Apart from decimal numbers, which must be close."""
    assert NUMBER.sub("#", ours) == NUMBER.sub("#", theirs) and NUMBER.search(theirs)
    ours, theirs = ([float(number) for number in NUMBER.findall(text)] for text in (ours, theirs))
    assert ours == pytest.approx(theirs, rel=tolerance, abs=tolerance / 2)


def run_in_both(path):
    source, tape = path.read_text(), deque()
    with _Side(gl, tape, path).listening():
        ours, _ = run(with_gpulab(source), path)
    with _Side(torch, tape, path).listening():
        theirs, _ = run(source, path)
    assert not tape
    return ours, theirs


class _Side:
    def __init__(self, lib, tape, path):
        self.lib, self.tape, self.file = lib, tape, str(path)
        self.known = {}

    def shared(self, name, make):
        """In gpulab what `make` gives, and in PyTorch what it gave there."""
        if self.lib is gl:
            made = make()
            self.tape.append((name, made.numpy() if isinstance(made, gl.Tensor) else made))
            return made
        noted, made = self.tape.popleft()
        assert noted == name
        return torch.tensor(made) if isinstance(made, np.ndarray) else made

    def draw(self, real, *args, **kwargs):
        if sys._getframe(2).f_code.co_filename != self.file:  # a layer's own first weights
            return real(*args, **kwargs)
        drawn = self.shared("a draw", lambda: real(*args, **kwargs))
        if self.lib is torch:
            like = real(*args, **kwargs)
            assert (like.shape, like.dtype) == (drawn.shape, drawn.dtype)
        return drawn.requires_grad_(kwargs.get("requires_grad", False))

    def order(self, real, sampler):
        return iter(self.shared("an order", lambda: list(real(sampler))))

    def split(self, real, dataset, *args, **kwargs):
        parts = real(dataset, *args, **kwargs)
        for part in parts:
            part.indices = self.shared("a split", lambda part=part: part.indices)
        return parts

    def dropout(self, real, x, *args, **kwargs):
        def mask():
            with gl.fork_rng():
                return real(gl.ones_like(x), *args, **kwargs)

        factors = self.shared("a mask", mask)
        return real(x, *args, **kwargs) if self.lib is gl else x * factors

    def dropout_function(self, real, x, *args, **kwargs):
        is_programs = sys._getframe(2).f_code.co_filename == self.file
        return self.dropout(real, x, *args, **kwargs) if is_programs else real(x, *args, **kwargs)

    def dropout_layer(self, real, layer, x):
        return self.dropout(functools.partial(real, layer), x) if layer.training and layer.p else real(layer, x)

    def call(self, real, module, *args, **kwargs):
        for name, x in (
            module.state_dict(keep_vars=True).items() if sys._getframe(2).f_code.co_filename == self.file else ()
        ):
            if id(x) not in self.known:
                self.known[id(x)] = x
                first = self.shared(f"{name} {tuple(x.shape)}", x.detach)
                if self.lib is torch:
                    x.data.copy_(first)
        return real(module, *args, **kwargs)

    @contextlib.contextmanager
    def listening(self):
        lib, nn, data = self.lib, self.lib.nn, self.lib.utils.data
        kinds = lib.distributions.Categorical, lib.distributions.Normal, lib.distributions.Bernoulli
        places = [(lib, name, self.draw) for name in DRAWS] + [(kind, "sample", self.draw) for kind in kinds]
        places += [(data.RandomSampler, "__iter__", self.order), (data, "random_split", self.split)]
        places += [(kind, "forward", self.dropout_layer) for kind in (nn.Dropout, nn.Dropout2d)]
        places += [(nn.functional, "dropout", self.dropout_function), (nn.Module, "__call__", self.call)]
        with contextlib.ExitStack() as stack:
            for owner, name, listener in places:
                stack.enter_context(mock.patch.object(owner, name, _through(listener, getattr(owner, name))))
            yield


def _through(listener, real):
    return lambda *args, **kwargs: listener(real, *args, **kwargs)
