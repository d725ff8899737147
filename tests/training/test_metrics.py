import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gpulab as gl
import gpulab.nn.functional as F
from gpulab import nn
from tests.helpers import assert_close

RANDOM = np.random.default_rng(0)
LOGITS = RANDOM.standard_normal((10, 4, 4), np.float32)  # as many classes as places
LABELS = RANDOM.integers(0, 4, (10, 4))


@settings(max_examples=10)
@given(st.booleans(), st.sampled_from([0, -100]), st.sampled_from(["mean", "sum"]), st.sampled_from([1, -1]))
def test_evaluate_gives_the_loss_of_all_the_data_at_once(weighted, ignored, reduction, axis):
    labels, weight = LABELS.copy(), np.array([1, 5, 0.5, 2], np.float32)
    labels[:4], labels[5, 1:] = ignored, ignored  # a whole batch, and part of one
    options = {"ignore_index": ignored, "reduction": reduction}
    criterion = nn.CrossEntropyLoss(gl.tensor(weight) if weighted else None, **options)
    peer = torch.nn.CrossEntropyLoss(torch.tensor(weight) if weighted else None, **options)
    found = gl.evaluate(nn.Identity(), LOGITS, labels, batch_size=4, loss=lambda x, y: criterion(x.movedim(axis, 1), y))
    assert_close(found.loss, peer(torch.tensor(LOGITS).movedim(axis, 1), torch.tensor(labels)))
    assert found.accuracy == (LOGITS.argmax(axis) == labels)[labels != ignored].mean()


def test_whole_numbers_are_no_labels_unless_the_loss_takes_them_so():
    x, counts = LOGITS[:, 0], LABELS[:, 0] * 3
    found = gl.evaluate(nn.Identity(), x, counts, batch_size=4, loss=lambda out, y: (out[:, 0] - y).square().mean())
    assert found == (pytest.approx(((x[:, 0] - counts) ** 2).mean()), None)


def test_sequences_of_different_lengths_count_by_their_elements():
    batches = [(LOGITS[0, :, :1], LOGITS[1, :, :1]), (LOGITS[2], LOGITS[3])]
    errors = np.concatenate([(x - y).ravel() for x, y in batches])
    assert gl.evaluate(nn.Identity(), batches).loss == pytest.approx((errors**2).mean())


def test_the_accuracy_is_the_main_heads_and_may_come_from_inside_the_model():
    x, y = LOGITS[:, 0], LOGITS[:, 0].argmax(1)
    two_heads = gl.evaluate(lambda x: (x, -x), x, y, loss=lambda out, y: sum(F.cross_entropy(z, y) for z in out[::-1]))
    assert two_heads.accuracy == 1
    halves = gl.evaluate(lambda x: x, x, y, loss=lambda z, y: F.cross_entropy(z * 2, y) + F.cross_entropy(-z, y))
    assert halves.accuracy == 0.5
    assert gl.evaluate(lambda x: F.cross_entropy(x, x.argmax(1)), x).accuracy == 1


class Transposed(nn.Linear):
    def forward(self, x):
        return super().forward(x).transpose(1, 2)


@pytest.mark.parametrize(("make", "axis"), [(nn.Linear, 2), (lambda *sizes: nn.Conv1d(*sizes, 1), 1), (Transposed, 1)])
def test_the_default_loss_takes_the_classes_from_the_layer_that_made_them(make, axis):
    model = nn.Sequential(nn.Tanh(), make(4, 4))
    logits = torch.tensor(model(gl.tensor(LOGITS)).numpy()).movedim(axis, 1)
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(LABELS))
    assert_close(gl.fit(model, LOGITS, LABELS, lr=0).loss, [expected])
    assert_close(gl.evaluate(model, LOGITS, LABELS).loss, expected)


def test_a_class_axis_that_nothing_tells_is_not_guessed():
    with pytest.raises(ValueError, match=r"second axis or the last.*loss=F\.cross_entropy"):
        gl.evaluate(nn.Tanh(), LOGITS, LABELS)
