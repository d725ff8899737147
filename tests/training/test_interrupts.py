import signal
import threading

import pytest

import gpulab as gl
from tests.training.subjects import BATCH, classifier, examples, weights


def train(model, steps, **options):
    return gl.fit(model, *examples(), steps=steps, batch_size=BATCH, **options)


class Timed(gl.Callback):
    """Presses Ctrl-C from another thread, at whatever point of a step the training is."""

    timer = None

    def on_progress(self, progress):
        if self.timer is None:
            self.timer = threading.Timer(0.02, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT])
            self.timer.start()


@pytest.mark.parametrize("capture", [True, False])
def test_it_stops_between_two_steps_and_can_go_on(tmp_path, capture):
    model, unbroken = classifier(0.3), None
    with pytest.raises(KeyboardInterrupt) as caught:
        train(model, 10**9, callbacks=[Timed()], checkpoint=tmp_path, capture=capture)
    steps = len(caught.value.history.loss)
    train(unbroken := classifier(0.3), steps, capture=capture)
    assert weights(model) == weights(unbroken)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

    train(model, steps + 4, checkpoint=tmp_path, capture=capture)
    train(unbroken := classifier(0.3), steps + 4, capture=capture)
    assert weights(model) == weights(unbroken)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_no_step_starts_after_the_signal(number):
    def factor(step):
        if step == 5:  # as the fifth step ends
            signal.raise_signal(number)
        return 1.0

    before = signal.signal(number, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            train(classifier(), 50, schedule=factor)
    finally:
        signal.signal(number, before)
    assert len(caught.value.history.loss) == 5


def test_waiting_for_data_is_interrupted_at_once(tmp_path):
    def batches():
        yield examples(BATCH)
        signal.raise_signal(signal.SIGINT)
        pytest.fail("the interrupt was held")

    with pytest.raises(KeyboardInterrupt):
        gl.fit(classifier(), batches(), checkpoint=tmp_path)
    assert gl.load(tmp_path / "checkpoint.safetensors", numpy=True)["position"]["step"] == 1


def test_it_trains_on_any_thread():
    found = []
    thread = threading.Thread(target=lambda: found.append(train(classifier(), 4)))
    thread.start(), thread.join()
    assert found == [train(classifier(), 4)]
