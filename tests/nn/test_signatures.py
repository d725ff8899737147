"""Layers and functions take PyTorch's arguments, and layers start, and start again, as PyTorch's do."""

import inspect

import numpy as np
import pytest
import torch

import gpulab as gl
import gpulab.nn.functional as F
from gpulab import nn
from tests.helpers import assert_close

CONTAINERS = {"Module", "Sequential", "ModuleList", "ModuleDict", "ParameterList", "ParameterDict"}
LAYERS = [
    name
    for name, value in vars(nn).items()
    if isinstance(value, type) and issubclass(value, nn.Module) and hasattr(torch.nn, name) and name not in CONTAINERS
]
FUNCTIONS = [name for name, value in vars(F).items() if callable(value) and name in dir(torch.nn.functional)]
# Private, or deprecated and last.
LEFT_OUT = {"_stacklevel", "out", "min_value", "max_value"}


def arguments(function):
    """Names and defaults. A default that is a function counts by its name."""
    parameters = inspect.signature(function).parameters.values()
    named = [each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD and each.name not in LEFT_OUT]
    return [(each.name, getattr(each.default, "__name__", each.default)) for each in named if each.name != "self"]


def documented(function):
    """PyTorch's functions in C++ have their signature as the start of their docstring."""
    text = " ".join(function.__doc__.split())
    return eval(f"lambda {text[text.index('(') + 1 : text.index(')')]}: None")


def assert_takes(ours, theirs):
    """We may have more arguments at the end, and a default where PyTorch has none."""
    ours, theirs = arguments(ours), arguments(theirs)
    assert [name for name, _ in ours[: len(theirs)]] == [name for name, _ in theirs]
    assert [pair for pair in theirs if pair[1] != "_empty" and pair not in ours] == []


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_takes_pytorchs_arguments(name):
    ours, theirs = getattr(nn, name), getattr(torch.nn, name)
    if name in ("LSTM", "GRU"):  # theirs pass *args on
        assert arguments(ours) == arguments(torch.nn.RNNBase)[1:]
    assert_takes(ours.__init__, theirs.__init__)
    assert_takes(ours.forward, theirs.forward)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_takes_pytorchs_arguments(name):
    theirs = getattr(torch.nn.functional, name)
    assert_takes(getattr(F, name), documented(theirs) if inspect.isbuiltin(theirs) else theirs)


def same(name, *args, **options):
    return pytest.param(lambda library, **more: getattr(library, name)(*args, **options, **more), id=name)


LEARNED = [
    same("Linear", 40, 900),
    same("Conv2d", 4, 900, 3, groups=2),
    same("ConvTranspose1d", 6, 900, 3),
    same("Embedding", 90, 30, padding_idx=-1),
    same("PReLU", 3, 0.1),
    same("LayerNorm", 5),
    same("RMSNorm", 5),
    same("GroupNorm", 2, 4),
    same("BatchNorm2d", 5),
    same("InstanceNorm1d", 5, affine=True, track_running_stats=True),
    same("GRU", 4, 300),
    same("LSTMCell", 4, 225),
    same("MultiheadAttention", 900, 4, add_bias_kv=True, kdim=5),
]


@pytest.mark.parametrize("make", LEARNED)
def test_a_layer_starts_as_pytorchs_does_and_can_start_again(make):
    layer, expected = make(nn, device="cuda", dtype=gl.bfloat16), make(torch.nn).state_dict()
    assert list(layer.state_dict()) == list(expected)
    for _ in range(2):
        for name, x in layer.state_dict().items():
            assert x.dtype is (gl.bfloat16 if expected[name].is_floating_point() else gl.int64)
            quartiles = (np.quantile(each.float().numpy(), [0.25, 0.5, 0.75]) for each in (x, expected[name]))
            assert_close(*quartiles, 0.3, name)  # of 900 samples or more, which is four standard errors
            x.fill_(7)
        layer.reset_parameters()


@pytest.mark.parametrize(
    "make",
    [
        lambda **options: nn.SwiGLU(4, 6, **options),
        lambda **options: nn.SelfAttention(4, 2, **options),
        lambda **options: nn.GatedDeltaNet2(4, 2, **options),
        lambda **options: nn.Transformer(4, 2, 1, 1, 6, **options),
    ],
)
def test_a_layer_of_layers_passes_its_type_on_and_starts_again(make):
    layer = make(device=gl.device("cpu"), dtype=torch.float16)
    assert {x.dtype for x in layer.parameters()} == {gl.float16}
    for x in layer.state_dict().values():
        x.fill_(77)
    layer.reset_parameters()
    assert max(x.numpy().max() for x in layer.parameters()) < 77


def test_an_activation_in_the_place_of_the_device_is_refused():
    with pytest.raises((TypeError, ValueError), match="relu"):
        nn.Linear(3, 4, True, "relu")
