"""Changes in the middle of training, and training that goes on in a later call."""

import math

import numpy as np
import pytest

import gpulab as gl
import gpulab.nn.functional as F
from gpulab import optim
from tests.training.subjects import BATCH, StopAfter, classifier, examples, weights

X, Y = examples(BATCH)


class After(gl.Callback):
    """Acts after the first validation, and notes the rate at each."""

    def __init__(self, action=lambda progress: None):
        self.action, self.rates = action, []

    def on_validation(self, progress):
        if len(progress.history.validation_loss) == 1:
            self.action(progress)
        self.rates.append(progress.optimizer.param_groups[0]["lr"])


def test_a_layer_that_is_unfrozen_later_trains_as_with_an_optimiser_of_everything():
    def train(make_optimizer):
        model = classifier()
        before = model[0].requires_grad_(False).weight.numpy()
        callbacks = [After(lambda progress: model.requires_grad_())]
        gl.fit(model, X, Y, epochs=3, validation=(X, Y), optimizer=make_optimizer(model), callbacks=callbacks)
        assert not np.array_equal(model[0].weight.numpy(), before)
        return weights(model)

    assert train(lambda model: None) == train(lambda model: optim.AdamW(model.parameters()))


def test_a_layer_that_stays_frozen_needs_no_state():
    model = classifier()
    model[0].requires_grad_(False)
    assert set(map(id, gl.fit(model, X, Y).optimizer.state)) == set(map(id, model[2].parameters()))


def test_clipping_counts_only_the_gradients_that_this_step_applies():
    def train(prepare):
        model = classifier()
        prepare(model[0])
        optimizer = optim.SGD(model[2].parameters(), 0.1)
        return gl.fit(model, X, Y, epochs=3, optimizer=optimizer, max_grad_norm=0.1).loss

    def stale(layer):
        layer.weight.grad = gl.full(layer.weight.shape, 1e3)
        layer.requires_grad_(False)

    expected = train(lambda layer: layer.requires_grad_(False))
    assert train(stale) == expected
    assert train(lambda layer: None) == pytest.approx(expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda optimizer: optim.lr_scheduler.StepLR(optimizer, 2),
        lambda optimizer: optim.lr_scheduler.LinearLR(optimizer, 0.1, 1.0, 5),
        lambda optimizer: optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 4),
        lambda optimizer: optim.lr_scheduler.SequentialLR(
            optimizer, [optim.lr_scheduler.LinearLR(optimizer), optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)], [2]
        ),
    ],
)
def test_lr_takes_the_place_of_the_rate_that_a_scheduler_starts_from(make):
    def rates(first, **options):
        optimizer = optim.SGD((model := classifier()).parameters(), first)
        options |= {"optimizer": optimizer, "schedule": make(optimizer), "callbacks": [notes := After()]}
        gl.fit(model, X, Y, epochs=4, validation=(X, Y), **options)
        return notes.rates

    assert rates(0.1, lr=1e-3) == pytest.approx(rates(1e-3))


def test_a_schedule_goes_on_from_a_rate_that_is_set_by_hand():
    notes = After(lambda progress: progress.optimizer.param_groups[0].update(lr=0.001))
    gl.fit(classifier(), X, Y, epochs=3, lr=0.1, validation=(X, Y), schedule=lambda step: 0.5**step, callbacks=[notes])
    assert notes.rates == pytest.approx([0.001, 0.0005, 0.00025])


def test_a_plateau_scheduler_follows_the_validation():
    optimizer = optim.SGD((model := classifier()).parameters(), 0.01)
    schedule = optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1, threshold=0.5)
    options = {"optimizer": optimizer, "schedule": schedule, "callbacks": [notes := After()]}
    gl.fit(model, *examples(2 * BATCH), epochs=4, batch_size=BATCH, validation=(X, Y), **options)
    assert notes.rates == [0.01, 0.01, 0.005, 0.005]


def train(model, **options):
    return gl.fit(model, *examples(), batch_size=BATCH, validation=examples(), validate_every=2, **options)


def test_the_same_call_takes_a_stopped_run_to_its_end():
    whole = train(unbroken := classifier(0.3), epochs=3, schedule="cosine")
    stopped = train(model := classifier(0.3), epochs=3, schedule="cosine", callbacks=[StopAfter(2)])
    assert train(model, epochs=3, schedule="cosine", history=stopped) == whole
    assert (weights(model), len(stopped.loss)) == (weights(unbroken), 4)


@pytest.mark.parametrize(("unit", "count"), [("steps", 4), ("epochs", 2)])
def test_after_a_finish_the_same_call_adds_as_much_again(unit, count):
    whole = train(classifier(0.3), **{unit: 2 * count})
    first = train(model := classifier(0.3), **{unit: count})
    assert train(model, **{unit: count}, history=first) == whole


def test_a_schedule_stretches_to_the_new_end_and_another_starts_where_it_is_asked_for():
    def go(history, **options):
        notes = After()
        return gl.fit(model, X, Y, epochs=2, validation=(X, Y), history=history, callbacks=[notes], **options), notes

    model = classifier()
    history, _ = go(None, schedule="cosine", lr=0.1)
    history, notes = go(history, schedule="cosine", lr=0.1)
    assert notes.rates == pytest.approx([0.05 * (1 + math.cos(math.pi * 3 / 4)), 0])
    history, notes = go(history, schedule="linear", lr=0.1)
    assert (notes.rates, history.epoch_ends) == (pytest.approx([0.05, 0]), [1, 2, 3, 4, 5, 6])


def test_the_series_stay_in_line_when_the_loss_changes():
    def by_hand(logits, labels):
        return -F.log_softmax(logits, 1).gather(1, labels[:, None]).mean()

    model, history = classifier(), None
    for loss in by_hand, None, by_hand:
        history = gl.fit(model, X, Y, validation=(X, Y), loss=loss, history=history)
    assert np.isnan(history.accuracy).tolist() == np.isnan(history.validation_accuracy).tolist() == [True, False, True]
