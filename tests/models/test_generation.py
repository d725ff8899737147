import copy
import gc
import weakref

import numpy as np
import pytest

import gpulab as gl
import gpulab.nn.functional as F
from gpulab import nn
from gpulab.models import decoding

PROMPT = [3, 1, 4, 1, 5]


@pytest.fixture(scope="module")
def model():
    gl.manual_seed(0)
    model = gl.models.Llama(40, 32, 2, 4, 2, hidden=48, max_tokens=64)
    model.load_state_dict(
        {name: np.random.default_rng(len(name)).normal(0, 0.4, p.shape) for name, p in model.state_dict().items()}
    )
    return model


def assert_greedy(model, tokens, prompt):
    """Each new token is the best one when the whole sequence is read at once, with no cache."""
    tokens = tokens.tolist()
    with gl.no_grad():
        best = model([np.pad(tokens, (0, 64 - len(tokens)))]).numpy()[0].argmax(-1)
    assert tokens == [*prompt, *best[len(prompt) - 1 : len(tokens) - 1]]


def test_one_captured_step_serves_every_position_prompt_and_setting(model):
    first = model.generate(PROMPT, 20)
    assert first.shape == (25,) and first.dtype is gl.int32 and len(set(first.tolist())) > 8
    assert_greedy(model, first, PROMPT)
    assert_greedy(model, model.generate([7], 9), [7])
    assert model.generate(PROMPT, 20, temperature=3.0, top_k=1).tolist() == first.tolist()
    assert model.generate(PROMPT, 20, temperature=3.0, top_p=0.9).tolist() != first.tolist()
    assert model._decoder[1].step.traces == 1
    assert model.training and all(layer.training for layer in model.modules())


def test_a_long_prompt_is_read_in_pieces(model, monkeypatch):
    monkeypatch.setattr(decoding, "_LONGEST_PIECE", 16)
    prompt = list(range(37))
    assert_greedy(model, model.generate(gl.tensor([prompt]), 27)[0], prompt)


def test_streams_may_interleave_and_be_dropped(model):
    expected = [model.generate(prompt, 6).tolist()[-6:] for prompt in (PROMPT, [9, 2])]
    pairs = zip(model.stream(PROMPT, 6), model.stream([9, 2], 6), strict=True)
    assert np.transpose(list(pairs)).tolist() == expected
    assert next(model.stream(PROMPT, 6)) == expected[0][0]
    assert model.generate(PROMPT, 6).tolist()[-6:] == expected[0] and model.training


def test_nan_is_reported_and_the_model_goes_on(model):
    expected, weight = model.generate(PROMPT, 3).tolist(), model.norm.weight.detach()
    kept = weight.clone()
    weight.fill_(np.nan)
    with pytest.raises(FloatingPointError, match="new token 1 are NaN"):
        model.generate(PROMPT, 3)
    weight.copy_(kept)
    assert model.generate(PROMPT, 3).tolist() == expected


def test_a_ragged_batch_stops_each_row_by_itself(model):
    prompts = [PROMPT, [8]]
    rows = model.generate(prompts, 8)
    for row, prompt in zip(rows, prompts, strict=True):
        assert_greedy(model, row, prompt)
    first, second = (row.tolist()[-8:] for row in rows)
    stops = [first[0], next(token for token in second[2:] if token not in (first[0], *second[:2]))]
    count = 1 + min(second.index(stop) for stop in stops if stop in second)
    stopped = [row.tolist() for row in model.generate(prompts, 8, stop_tokens=stops)]
    assert 1 < count < 8 and stopped == [PROMPT + first[:1] * count, [8, *second[:count]]]


def test_a_copy_shares_nothing_and_keeps_its_tied_head(model):
    twin = copy.deepcopy(model)
    assert twin.head.weight is twin.embed.weight is not model.embed.weight and "_decoder" not in vars(twin)


def test_a_model_that_has_generated_is_freed_as_soon_as_it_is_dropped(model):
    twin = copy.deepcopy(model)
    twin.generate(PROMPT, 2)
    watched = [weakref.ref(x) for x in (twin.embed.weight, twin._decoder[1].cache.blocks[0].keys)]
    gc.disable()
    try:
        del twin
        assert [reference() for reference in watched] == [None, None]
    finally:
        gc.enable()


def test_a_network_of_layers_learns_a_text_and_continues_it_in_a_sliding_window():
    text = np.tile([0, 1, 0, 2, 0, 3], 8)  # what follows a 0 depends on the token before it
    net = nn.Sequential(nn.Embedding(4, 32), nn.Residual(nn.SelfAttention(32, 4, 2)), nn.Linear(32, 4, bias=False))
    windows = gl.tensor(np.stack([text[start : start + 10] for start in range(6)]))
    optimizer = gl.optim.AdamW(net.parameters(), 1e-2)
    for _ in range(50):
        optimizer.zero_grad()
        F.cross_entropy(net(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten()).backward()
        optimizer.step()
    assert gl.models.generate(net, text[:3], 20, context=9).tolist() == text[:23].tolist()
    with pytest.raises(ValueError, match="Sequential has no cache; pass context="):
        gl.models.generate(net, text[:3], 20)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "at least one token"),
        ([1.5], {}, "whole numbers"),
        ([1, 40], {}, "token 40"),
        ("text", {}, "no tokenizer"),
        ([1], {"max_new_tokens": -1}, "negative"),
        ([1], {"max_new_tokens": 64}, "more than the model's 64"),
        ([1], {"top_p": 2}, "top_p"),
    ],
)
def test_bad_arguments_are_refused_before_anything_streams(model, prompt, options, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=f"generate: .*{message}"):
        model.stream(prompt, **options)
