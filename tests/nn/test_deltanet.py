"""nn.GatedDeltaNet2 against its formulas, as a decoder, and as a learner."""

import numpy as np
import pytest
import torch
from torch.nn import functional as reference

import gpulab as gl
import gpulab.nn.functional as F
from gpulab import nn, optim
from gpulab.bench.cases.delta import token_by_token
from tests.helpers import TOLERANCE, assert_close

BATCH, TOKENS, WIDTH = 2, 21, 12


@pytest.fixture
def layer():
    layer = nn.GatedDeltaNet2(WIDTH, 2, head_dim=10, num_value_heads=4, value_dim=7)
    with gl.no_grad():
        layer.norm.weight.uniform_(0.5, 1.5)
    return layer


@pytest.fixture
def x():
    return np.random.default_rng(0).standard_normal((BATCH, TOKENS, WIDTH), np.float32)


def formulas(layer, x, frozen_tokens=0):
    """The output, the final state and the weights, in float64. No gradient passes back into the frozen tokens."""
    weights = {
        name: torch.tensor(w.numpy(), dtype=torch.float64, requires_grad=True) for name, w in layer.state_dict().items()
    }

    def project(x, *names):
        for name in names:
            x = reference.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))
        return x

    def heads(x, size):
        return x.unflatten(2, (-1, size)).transpose(1, 2)

    def convolved(name, size):
        inputs, taps = project(x, f"{name}_proj").transpose(1, 2), weights[f"{name}_conv"]
        inputs = torch.cat([inputs[..., :frozen_tokens].detach(), inputs[..., frozen_tokens:]], 2)
        out = reference.conv1d(reference.pad(inputs, (layer.conv_size - 1, 0)), taps[:, None], groups=len(taps))
        return heads(reference.silu(out).transpose(1, 2), size)

    keys, values = layer.head_dim, layer.value_dim
    q, k = (each / (each.square().sum(-1, keepdim=True) + 1e-6).sqrt() for each in (convolved(n, keys) for n in "qk"))
    time_step = reference.softplus(project(x, "decay_down", "decay_up") + weights["dt_bias"])
    g = -weights["A_log"].exp()[:, None, None] * heads(time_step, keys)
    b, w = heads(project(x, "erase_gate").sigmoid(), keys), heads(project(x, "write_gate").sigmoid(), values)
    inputs = q, k, convolved("v", values), g, b, w
    start = [token_by_token(torch, *(t[:, :, :frozen_tokens] for t in inputs))[1].detach()] if frozen_tokens else []
    o, state = token_by_token(torch, *(t[:, :, frozen_tokens:] for t in inputs), *start)
    o = reference.rms_norm(o, (values,), weights["norm.weight"], 1e-5).transpose(1, 2).flatten(2)
    return project(o * reference.silu(project(x[:, frozen_tokens:], "gate_down", "gate_up")), "out"), state, weights


def expected_for(layer, x):
    return formulas(layer, torch.tensor(x).double())[:2]


@pytest.mark.parametrize("cached_tokens", [0, 8])
def test_values_and_gradients(layer, x, cached_tokens):
    exact = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    expected, _, weights = formulas(layer, exact, cached_tokens)
    seed = torch.randn_like(expected)
    expected.backward(seed)

    cache = layer.new_cache(BATCH) if cached_tokens else None
    if cached_tokens:
        layer(x[:, :cached_tokens], cache)
    rest = gl.tensor(x[:, cached_tokens:], requires_grad=True)
    out = layer(rest, cache)
    out.backward(gl.tensor(seed))
    assert_close(out, expected)
    assert_close(rest.grad, exact.grad[:, cached_tokens:])
    for name, parameter in layer.named_parameters():
        assert_close(parameter.grad, weights[name].grad, what=name)


def test_autocast(layer, x):
    with gl.autocast(dtype=gl.bfloat16), gl.no_grad():
        out = layer(x)
    assert out.dtype is gl.bfloat16
    assert_close(out, expected_for(layer, x)[0], TOLERANCE[gl.bfloat16])


def test_one_captured_step_decodes_every_position_in_constant_memory(layer, x):
    expected, state = expected_for(layer, x)
    cache = layer.new_cache(BATCH, max_tokens=1)

    @gl.capture
    @gl.no_grad()
    def step(token):
        return layer(token, cache)

    for _ in range(2):
        cache.reset()
        with gl.no_grad():
            outputs, live = [layer(x[:, :8], cache).numpy()], []
        for t in range(8, TOKENS):
            outputs.append(step(gl.tensor(x[:, t : t + 1])).numpy())
            live.append(gl.memory_stats().live)
        assert_close(np.concatenate(outputs, 1), expected)
        assert_close(cache.state, state)
        assert live[-1] <= live[3]
    assert step.traces == 1


def test_padding_leaves_the_cache_alone(layer, x):
    cache, lengths = layer.new_cache(BATCH), [2, 7]
    prompts = x[:, :8].copy()
    for row, length in enumerate(lengths):
        prompts[row, length:] = np.nan
    with gl.no_grad():
        layer(prompts, cache, lengths)
        out = layer(np.stack([x[row, length : length + 8] for row, length in enumerate(lengths)]), cache)
    expected = expected_for(layer, x)[0]
    for row, length in enumerate(lengths):
        assert_close(out.numpy()[row], expected[row, length : length + 8])


def test_takes_the_place_of_attention_in_a_language_model(layer):
    model = gl.models.Llama(50, WIDTH, layers=1, heads=2, mixer=lambda index: layer, tie_embeddings=False)
    with gl.no_grad():
        layer.out.weight.normal_()  # so that the next token depends on more than the last
    prompts = [[3, 1, 4, 1, 5], [9, 2]]
    for prompt, row in zip(prompts, model.generate(prompts, max_new_tokens=8), strict=True):
        tokens = row.tolist()
        with gl.no_grad():
            likeliest = model(gl.tensor([tokens])).numpy()[0].argmax(1)
        assert tokens == [*prompt, *likeliest[len(prompt) - 1 : -1]]
        assert len(set(tokens[len(prompt) :])) > 2


def test_initial_decays():
    layer = nn.GatedDeltaNet2(64, 64, head_dim=4)
    rates, steps = np.exp(layer.A_log.numpy()), np.log1p(np.exp(layer.dt_bias.numpy().astype(np.float64)))
    assert 1 <= rates.min() < 3 and 14 < rates.max() <= 16
    assert steps.min() > 0.00099 and steps.max() < 0.101
    assert 0.005 < np.median(steps) < 0.02  # log-uniform


@pytest.mark.parametrize("shape", [(0, 5, WIDTH), (2, 0, WIDTH)])
def test_empty_inputs(layer, shape):
    assert layer(gl.zeros(shape), layer.new_cache(shape[0])).numpy().shape == shape


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda layer: nn.GatedDeltaNet2(10, 3), "3 heads do not divide a hidden_size of 10"),
        (lambda layer: nn.GatedDeltaNet2(8, 2, num_value_heads=3), "3 value heads are no multiple of 2"),
        (lambda layer: nn.GatedDeltaNet2(1024, 2), "head_dim at most 256.*head_dim=512"),
        (lambda layer: layer(gl.zeros(4, WIDTH)), r"needs \[batch, tokens, 12\], got shape \(4, 12\)"),
        (lambda layer: layer(gl.zeros(2, 4, WIDTH), layer.new_cache(3)), r"new_cache\(2\)"),
        (lambda layer: layer(gl.zeros(2, 4, WIDTH), lengths=[4]), "lengths must be 2 whole numbers"),
        (lambda layer: layer(gl.zeros(2, 4, WIDTH), lengths=[4, 5]), "lengths must be between 0 and 4"),
    ],
)
def test_errors(layer, call, message):
    with pytest.raises(ValueError, match=f"GatedDeltaNet2: .*{message}"):
        call(layer)


def recall_problems(rng, count, pairs=4, symbols=8):
    """Key, value, key, value, ..., then the keys again in another order. Each must recall its value."""
    keys = rng.permuted(np.tile(np.arange(symbols), (count, 1)), axis=1)[:, :pairs]
    values = rng.integers(symbols, size=(count, pairs))
    order = rng.permuted(np.tile(np.arange(pairs), (count, 1)), axis=1)
    shown = np.stack([keys, symbols + values], 2).reshape(count, -1)
    return np.concatenate([shown, np.take_along_axis(keys, order, 1)], 1), np.take_along_axis(values, order, 1)


def test_learns_associative_recall():
    rng = np.random.default_rng(0)
    model = nn.Sequential(nn.Embedding(16, 32), nn.GatedDeltaNet2(32, 2), nn.Linear(32, 8))
    optimizer = optim.AdamW(model.parameters(), lr=1e-2)

    @gl.capture
    def step(tokens, answers):
        optimizer.zero_grad()
        logits = model(tokens)[:, -answers.shape[1] :]
        F.cross_entropy(logits.transpose(1, 2), answers).backward()
        optimizer.step()
        return logits

    # Every batch is new, so each step's answers are given before the model has learned from them.
    accuracy = []
    for _ in range(170):
        tokens, answers = recall_problems(rng, 32)
        accuracy.append(np.mean(step(gl.tensor(tokens), gl.tensor(answers)).numpy().argmax(-1) == answers))
    assert np.mean(accuracy[:5]) < 0.3
    assert np.mean(accuracy[-20:]) > 0.95
