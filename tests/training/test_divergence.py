import numpy as np
import pytest

import gpulab as gl
import gpulab.nn.functional as F
from gpulab import nn, optim
from gpulab.autograd.scaling import SMALLEST_SCALE, loss_scale
from gpulab.training.checkpoints import FILE
from tests.training.subjects import BATCH, classifier, examples, weights

X, Y = examples(BATCH)


def stream(bad_step=None, value=np.nan):
    """Three batches an epoch."""
    bad = X.copy()
    bad[5, 2] = value
    return lambda epoch: [(bad if 3 * epoch + batch + 1 == bad_step else X, Y) for batch in range(3)]


def normalised():
    return nn.Sequential(classifier(0.3), nn.BatchNorm1d(3))


def optimizer_state(optimizer):
    state = optimizer.state_dict()
    tensors = {i: {name: x.tolist() for name, x in own.items()} for i, own in state["state"].items()}
    return tensors, state["param_groups"]


@pytest.mark.parametrize("options", [{}, {"capture": False}, {"max_grad_norm": 1.0}], ids=str)
def test_everything_is_as_after_the_last_good_step_and_trains_on(options):
    def start():
        optimizer = optim.AdamW((model := normalised()).parameters(), 0.01)
        return model, {"optimizer": optimizer, "schedule": optim.lr_scheduler.ExponentialLR(optimizer, 0.9), **options}

    def state(model, settings):
        schedule = settings["schedule"].state_dict()
        return weights(model), optimizer_state(settings["optimizer"]), schedule, gl.get_rng_state()

    good, settings = start()
    gl.fit(good, stream(), steps=4, **settings)
    after_four = state(good, settings)
    unbroken, settings = start()
    whole = gl.fit(unbroken, stream(), steps=9, **settings)

    model, settings = start()
    with pytest.raises(FloatingPointError, match=r"step 5 \(epoch 2, batch 2\).*NaN\) in column 2, row 5 of x") as stop:
        gl.fit(model, stream(5), steps=9, **settings)
    assert state(model, settings) == after_four
    assert all(x.grad is None for x in model.parameters())
    assert gl.fit(model, stream(), steps=9, history=stop.value.history, **settings) == whole
    assert weights(model) == weights(unbroken)


def test_a_gradient_that_is_not_finite_under_a_finite_loss():
    model = classifier()
    before = weights(model)
    with pytest.raises(FloatingPointError, match=r"a gradient .* step 1 .*detect_anomaly"):
        gl.fit(model, X, Y, loss=lambda out, y: (out * 0).sqrt().sum())
    assert weights(model) == before


def test_a_gradient_whose_square_overflows_never_reaches_adam():
    with pytest.raises(FloatingPointError, match="overflows") as stop:
        gl.fit(classifier(), X, Y, steps=3, loss=lambda out, y: 1e25 * F.cross_entropy(out, y))
    assert not any(x.numpy().any() for state in stop.value.history.optimizer.state.values() for x in state.values())


def test_a_run_that_diverges_keeps_its_checkpoint(tmp_path):
    def train(epochs):
        return gl.fit(model, stream(5, np.inf), epochs=epochs, checkpoint=tmp_path)

    model = classifier()
    train(1)
    stored = (tmp_path / FILE).read_bytes()
    for _ in range(2):  # the second time it goes back to the checkpoint, as the weights are still this run's
        with pytest.raises(FloatingPointError, match=r"step 5 .* an infinite value in column 2"):
            train(3)
    assert (tmp_path / FILE).read_bytes() == stored


def test_the_row_of_shuffled_data_is_named_and_its_batch_kept(tmp_path):
    class Keep(gl.Callback):
        def on_end(self, progress):
            self.inputs = progress.last_batch[0].numpy()

    x, y = examples()
    x[27, 6] = np.nan
    np.save(tmp_path / "x.npy", x)
    data = np.load(tmp_path / "x.npy", mmap_mode="r")
    for options in {"resident": True}, {"resident": False, "validation": 0.025}:
        with pytest.raises(FloatingPointError, match="column 6, row 27 of x"):
            gl.fit(classifier(), data, y, epochs=5, batch_size=BATCH, callbacks=[keep := Keep()], **options)
        assert np.isnan(keep.inputs).sum() == 1


def test_a_batch_with_no_label_that_counts_is_no_fault():
    history = gl.fit(classifier(), [(X, Y), (X, np.full_like(Y, -100)), (X, Y)], lr=0)
    assert history.loss_weights == [BATCH, 0, BATCH]
    assert history.latest() == pytest.approx({"loss": history.loss[0], "accuracy": history.accuracy[0]})


def test_float16_overflow_is_no_fault_while_a_smaller_scale_may_cure_it():
    def train(loss, steps, data=((X, Y),)):
        return gl.fit(classifier(), data, steps=steps, loss=loss, autocast=gl.float16)

    scale, before = loss_scale().scale, loss_scale().scale.item()
    try:
        scale.fill_(2.0**24)
        assert len(train(F.cross_entropy, 8).loss) == 8
        assert (cured := scale.item()) < 2.0**24
        with pytest.raises(FloatingPointError, match="step 1 "):
            train(F.cross_entropy, 8, [(X * np.inf, Y)])
        assert scale.item() == cured
        scale.fill_(4 * SMALLEST_SCALE)
        with pytest.raises(FloatingPointError, match=r"a gradient .* step 3 "):
            train(lambda out, y: (out * 0).sqrt().sum(), 8)
    finally:
        scale.fill_(before)


def test_an_optimiser_of_ones_own_is_taken_back_too():
    class Descent:
        def __init__(self, parameters):
            self.parameters = parameters
            self.param_groups = [{"params": parameters}]

        def zero_grad(self):
            for x in self.parameters:
                x.grad = None

        def step(self):
            with gl.no_grad():
                for x in self.parameters:
                    x.sub_(0.1 * x.grad)

    gl.fit(good := classifier(), stream(), steps=2, optimizer=Descent)
    with pytest.raises(FloatingPointError):
        gl.fit(model := classifier(), stream(3), steps=6, optimizer=Descent)
    assert weights(model) == weights(good)


def test_training_on_under_detect_anomaly_names_the_op():
    def train(**options):
        gl.fit(model, stream(4, 1e4), epochs=3, loss=lambda out, y: out.exp().sum() + (-out).exp().sum(), **options)

    model = classifier()
    with pytest.raises(FloatingPointError, match="the loss is infinite in step 4") as stop:
        train()
    with pytest.raises(gl.AnomalyError) as caught, gl.detect_anomaly():
        train(history=stop.value.history)
    assert (caught.value.report.name, len(caught.value.history.loss)) == ("exp", 3)
