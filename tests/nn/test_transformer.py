"""MultiheadAttention and the transformer layers load their PyTorch twins' weights, and then match them."""

import numpy as np
import pytest
import torch

import gpulab as gl
from gpulab import nn
from gpulab.bench.case import outputs_of
from tests.helpers import assert_close, recorded_steps

RNG = np.random.default_rng(0)
X, MEMORY, NARROW = RNG.standard_normal((5, 3, 8)), RNG.standard_normal((4, 3, 8)), RNG.standard_normal((4, 3, 6))
CAUSAL, PADDING = np.triu(np.ones((5, 5), bool), 1), np.arange(5) >= np.array([[5], [2], [4]])
BY_BATCH = X.swapaxes(0, 1).copy()


def compare(make, *arrays, **options):
    """Arrays that are one object become one tensor. Returns the names of our shaders."""
    layer, twin = make(nn), make(torch.nn).double()
    with torch.no_grad():
        for parameter in twin.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    layer.load_state_dict(twin.state_dict())
    assert list(layer.state_dict()) == list(twin.state_dict())
    results = []
    with recorded_steps() as steps:
        for library, model in ((gl, layer), (torch, twin)):
            inputs = {id(array): library.tensor(array, requires_grad=True) for array in arrays}
            masks = {key: library.tensor(x) if isinstance(x, np.ndarray) else x for key, x in options.items()}
            outputs = [x for x in outputs_of(model(*(inputs[id(a)] for a in arrays), **masks)) if x is not None]
            seeds = [library.tensor(np.random.default_rng(1).standard_normal(x.shape)) for x in outputs]
            library.autograd.backward(outputs, seeds)
            gradients = [x.grad.flatten() for x in model.parameters()]  # together, since the keys' bias has none
            results.append([*outputs, *(x.grad for x in inputs.values()), library.cat(gradients)])
    for pair in zip(*results, strict=True):
        assert_close(*pair)
    return {step.shader for step in steps}


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@pytest.mark.parametrize(
    ("settings", "arrays", "options"),
    [
        ({}, (X, X, X), {"attn_mask": CAUSAL, "is_causal": True, "average_attn_weights": False}),
        ({"batch_first": True}, (BY_BATCH,) * 3, {"key_padding_mask": PADDING, "need_weights": False}),
        ({"kdim": 6, "bias": False}, (X, NARROW, MEMORY), {"attn_mask": RNG.standard_normal((6, 5, 4))}),
        ({}, (X[:, 0], MEMORY[:, 0], MEMORY[:, 1]), {"key_padding_mask": PADDING[1, :4]}),
        (
            {"add_bias_kv": True, "add_zero_attn": True},
            (X, X, X),
            {"attn_mask": RNG.standard_normal((5, 5)), "key_padding_mask": PADDING, "need_weights": False},
        ),
    ],
)
def test_attention(settings, arrays, options):
    shaders = compare(lambda library: library.MultiheadAttention(8, 2, **settings), *arrays, **options)
    assert ("attention/forward" in shaders) == ("need_weights" in options)


def test_an_encoder_with_its_norms_first():
    def make(library):
        layer = library.TransformerEncoderLayer(8, 2, 8, 0.0, "gelu", batch_first=True, norm_first=True)
        return library.TransformerEncoder(layer, 2, library.LayerNorm(8), enable_nested_tensor=False)

    assert "attention/backward" in compare(make, BY_BATCH, mask=CAUSAL, src_key_padding_mask=PADDING, is_causal=True)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_a_whole_transformer():
    mask = nn.Transformer.generate_square_subsequent_mask(5).numpy().astype(np.float64)
    assert_close(mask, torch.nn.Transformer.generate_square_subsequent_mask(5), 0)
    masks = {"tgt_mask": mask, "memory_key_padding_mask": PADDING[:, :4]}
    compare(lambda library: library.Transformer(8, 2, 1, 1, 8, 0.0), MEMORY, X, **masks)


def test_a_head_too_wide_for_flash_attention():
    x = RNG.standard_normal((2, 1, 260)) / 9
    compare(lambda library: library.MultiheadAttention(260, 1), x, x, x, need_weights=False)


@pytest.mark.parametrize("batch_first", [True, False])
def test_a_second_derivative_goes_through_the_weights_that_dropout_kept(batch_first):
    layer, x = nn.MultiheadAttention(8, 2, 0.5, batch_first=batch_first), gl.tensor(X, requires_grad=True)
    out = layer(x, need_weights=False)[0].square().sum()
    (by_shader,) = gl.autograd.grad(out, x, retain_graph=True)
    (by_twin,) = gl.autograd.grad(out, x, create_graph=True)
    assert_close(by_twin, by_shader)
    assert gl.autograd.grad(by_twin.square().sum(), x)[0].all().item()


def test_is_causal_needs_no_mask():
    layer = nn.MultiheadAttention(8, 2)
    for need_weights in (True, False):
        assert_close(layer(X, need_weights=need_weights, is_causal=True)[0], layer(X, attn_mask=CAUSAL)[0])


@pytest.mark.parametrize("need_weights", [True, False])
def test_dropout_is_for_training_and_results_lie_in_order(need_weights):
    layer = nn.MultiheadAttention(8, 2, dropout=1.0)
    assert not layer(X, need_weights=need_weights)[0].any().item()
    out, _ = layer.eval()(X, need_weights=need_weights)
    assert out.all().item() and out.is_contiguous()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": MEMORY[:, :2]}, "one batch size"),
        ({"key_padding_mask": PADDING.T}, r"key_padding_mask must have shape \(3, 5\), got \(5, 3\)"),
        ({"attn_mask": CAUSAL[None]}, r"\(5, 5\) or \(6, 5, 5\)"),
        ({"attn_mask": CAUSAL.astype(int)}, "convert this one with bool"),
    ],
)
def test_errors(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        nn.MultiheadAttention(8, 2)(X, **options)
