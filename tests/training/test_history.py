import numpy as np
import pytest

import gpulab as gl
from tests.training.subjects import BATCH, classifier, examples


def test_a_last_batch_of_one_row_does_not_decide_the_headline():
    (x, _), model = examples(2 * BATCH + 1), classifier()
    y = np.random.default_rng(1).integers(0, 3, len(x))
    history = gl.fit(model, x, y, batch_size=BATCH, lr=0)
    loss, accuracy = gl.evaluate(model, x, y, batch_size=BATCH)
    assert history.latest() == pytest.approx({"loss": loss, "accuracy": accuracy})


def test_recent_figures_are_of_the_last_twentieth_or_the_last_short_epoch():
    assert gl.History().recent_loss() is gl.History(loss=[1.0]).recent_accuracy() is None
    assert gl.History(loss=[9.0] * 380 + [1.0, 3.0] * 10).recent_loss() == 2
    assert gl.History(loss=[9.0, 9.0, 1.0, 5.0], loss_weights=[3, 1, 3, 1], epoch_ends=[2, 4]).recent_loss() == 2
    assert gl.History(loss=[2.0, float("nan")], loss_weights=[4, 0]).recent_loss() == 2
