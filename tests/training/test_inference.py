import numpy as np
import pytest
import torch

import gpulab as gl
from tests.helpers import assert_close
from tests.training.subjects import BATCH, classifier, examples


def logits_of(model, x):
    first, first_bias, last, last_bias = (value.numpy().astype(float) for value in model.state_dict().values())
    return np.maximum(x @ first.T + first_bias, 0) @ last.T + last_bias


@pytest.mark.parametrize("form", [np.asarray, gl.tensor, lambda x: iter(np.split(x, [16, 16, 32]))])
def test_predict_keeps_the_order_in_eval_mode(form):
    (x, _), model, found = examples(), classifier(0.5), []
    for logits in gl.predict(model, form(x), batch_size=BATCH):
        assert model.training and gl.is_grad_enabled()
        found.append(logits)
    assert_close(np.concatenate(found), logits_of(model, x))


@pytest.mark.parametrize("capture", [True, False])
@pytest.mark.parametrize("form", [np.asarray, gl.tensor])
def test_an_output_may_be_a_view_of_the_batch(form, capture):
    x, _ = examples()
    found = gl.predict(lambda batch: {"left": batch[:, :2]}, form(x), batch_size=BATCH, capture=capture)
    assert np.array_equal(np.concatenate([each["left"] for each in found]), x[:, :2])


def test_predict_runs_a_few_batches_ahead_and_loses_none_to_a_bad_one():
    (x, _), drawn = examples(BATCH), []

    def batches():
        for number in range(6):
            drawn.append(number)
            yield x
        yield x[:, :5]

    results = gl.predict(classifier(), batches())
    next(results)
    assert 1 < len(drawn) < 6
    assert len([next(results) for _ in range(5)]) == 5
    with pytest.raises(ValueError, match="5"):
        next(results)


def test_evaluate_weighs_batches_by_their_labels():
    (x, y), model = examples(), classifier(0.5)
    y[:9] = -100
    logits = logits_of(model, x)
    loss, accuracy = gl.evaluate(model, x, y, batch_size=BATCH)
    assert_close(loss, torch.nn.functional.cross_entropy(torch.tensor(logits), torch.tensor(y)))
    assert accuracy == (logits.argmax(1) == y).sum() / 31
