import numpy as np
import pytest
import torch

import gpulab as gl
from gpulab import nn
from gpulab.bench.cases.attention import rope_by_formula
from tests.helpers import TOLERANCE, assert_close, poison_free_memory, recorded_steps, weaker_device


def by_formula(layer, x, lengths=None):
    """The output, the attention weights and the parameters, in PyTorch."""
    own = {name: torch.tensor(p.numpy()).double().requires_grad_() for name, p in layer.named_parameters()}
    qkv = torch.nn.functional.linear(x, own["qkv.weight"], own.get("qkv.bias"))
    heads = [layer.num_heads, layer.num_kv_heads, layer.num_kv_heads]
    q, k, v = qkv.unflatten(-1, (-1, layer.head_dim)).transpose(1, 2).split(heads, 1)
    if layer.rope:
        q, k = rope_by_formula(torch, q), rope_by_formula(torch, k)
    k, v = (each.repeat_interleave(heads[0] // heads[1], 1) for each in (k, v))
    places = torch.arange(x.shape[1])
    seen = (places <= places[:, None]) | (not layer.causal)
    if lengths is not None:
        seen = seen & (places < torch.tensor(lengths).reshape(-1, 1, 1, 1))
    weights = (q @ k.mT * layer.head_dim**-0.5).masked_fill(~seen, -torch.inf).softmax(-1)
    mixed = (weights @ v).transpose(1, 2).flatten(2)
    return torch.nn.functional.linear(mixed, own["out.weight"], own.get("out.bias")), weights, own


def compare(layer, tokens, lengths=None, dtype=gl.float32):
    x = (2 * torch.randn(2, tokens, layer.embed_dim).double()).requires_grad_()
    ours, g = gl.tensor(x, requires_grad=True), torch.randn(x.shape)
    expected, _, parameters = by_formula(layer, x, lengths)
    expected.backward(g.double())
    poison_free_memory()
    with recorded_steps() as steps:
        with gl.autocast(dtype is gl.float16, gl.float16):
            y = layer(ours, lengths=lengths)
        y.backward(gl.tensor(g, dtype))
    assert_close(y, expected, TOLERANCE[dtype])
    assert_close(ours.grad, x.grad, TOLERANCE[dtype])
    for name, parameter in layer.named_parameters():
        assert_close(parameter.grad, parameters[name].grad, TOLERANCE[dtype], name)
    return [step.name for step in steps if step.name.startswith(("attention", "rope"))]


def test_grouped_causal_heads_with_rope():
    compare(nn.SelfAttention(32, 4, 2), 41)


def test_padding_and_biases_in_an_encoder():
    compare(nn.SelfAttention(16, 2, bias=True, causal=False, rope=False), 41, lengths=[41, 7])


def test_rope_on_heads_that_are_no_multiple_of_eight():
    compare(nn.SelfAttention(12, 2), 9)


@pytest.mark.parametrize("dtype", [gl.float32, gl.float16], ids=repr)
def test_small_problems_on_a_gpu_fold_rope_into_one_dispatch_each_way(dtype):
    with weaker_device(kind="discrete"):
        names = compare(nn.SelfAttention(32, 2, 1), 41 if dtype is gl.float32 else 64, dtype=dtype)
    assert [name for name in names if name != "rope_angles"] == ["attention", "attention_grad"]


def test_lengths_change_with_no_new_recording():
    layer, x = nn.SelfAttention(16, 2, causal=False), torch.randn(2, 9, 16).double()
    run = gl.capture(lambda x, lengths: layer(x, lengths=lengths))
    for lengths in ([9, 3], [1, 8]):
        assert_close(run(x.numpy(), np.array(lengths)), by_formula(layer, x, lengths)[0])
    assert run.traces == 1


@gl.no_grad()
def test_a_cache_continues_padded_sequences_and_weights_come_on_request():
    layer, x = nn.SelfAttention(32, 4, 2), torch.randn(2, 12, 32).double()
    expected, weights, _ = by_formula(layer, x)
    assert_close(layer(x, need_weights=True)[1], weights)
    cache = layer.new_cache(2, 12)
    cache.keys.fill_(np.nan), cache.values.fill_(np.nan)

    def pieces(whole, starts, count):
        return torch.stack([whole[row, start : start + count] for row, start in enumerate(starts)])

    assert_close(layer(x[:, :6], cache, lengths=[6, 2])[:, :2], expected[:, :2])
    assert_close(layer(pieces(x, (6, 2), 5), cache), pieces(expected, (6, 2), 5))
    y, last_weights = layer(pieces(x, (11, 7), 1), cache, need_weights=True)
    assert_close(y, pieces(expected, (11, 7), 1))
    assert_close(last_weights[:, :, 0], torch.stack([weights[0, :, 11], weights[1, :, 7]]))
    assert cache.filled.tolist() == [12, 8]

    with pytest.raises(IndexError, match="KeyValueCache: index 12 is out of range for size 12"):
        layer(x[:, :1], cache).numpy()
    cache.reset()
    assert_close(layer(x[:, :1], cache), expected[:, :1])


def test_training_through_a_cache_is_refused():
    layer = nn.SelfAttention(32, 4, 2)
    with pytest.raises(RuntimeError, match="gradients do not flow through a key/value cache"):
        layer(gl.ones(2, 1, 32), layer.new_cache(2, 12)).sum().backward()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.SelfAttention(10, 4), "cannot be split"),
        (lambda: nn.SelfAttention(12, 4, 3), "cannot be shared"),
        (lambda: nn.SelfAttention(12, 4), "must be even"),
        (lambda: nn.SelfAttention(8, 2)(gl.empty(3, 8)), "needs .batch, tokens, 8"),
        (lambda: nn.SelfAttention(8, 2)(gl.empty(1, 3, 8), lengths=[4]), "between 0 and 3"),
        (lambda: nn.SelfAttention(8, 2)(gl.empty(1, 3, 8), nn.SelfAttention(8, 2).new_cache(2, 8)), "do not fit"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=f"SelfAttention: .*{message}"):
        call()
