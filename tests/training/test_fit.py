import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gpulab as gl
import gpulab.nn.functional as F
from gpulab import nn, optim
from gpulab.capturing import capture_if_possible
from gpulab.training import metrics, sources
from tests.helpers import assert_close, recorded_steps, weaker_device
from tests.training.subjects import BATCH, COUNT, StopAfter, classifier, examples, weights


def batches_of(x, y):
    return [(x[i : i + BATCH], y[i : i + BATCH]) for i in range(0, len(x), BATCH)]


@pytest.mark.parametrize("capture", [True, False])
def test_matches_pytorch_step_for_step(capture):
    (x, y), model = examples(), classifier()
    peer = torch.nn.Sequential(torch.nn.Linear(8, 12), torch.nn.ReLU(), torch.nn.Linear(12, 3))
    peer.load_state_dict({name: torch.tensor(value.numpy()) for name, value in model.state_dict().items()})
    optimizer = torch.optim.AdamW(peer.parameters(), 0.02)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    losses, accuracies, held_out = [], [], []
    for _ in range(2):
        for inputs, labels in batches_of(torch.tensor(x), torch.tensor(y)):
            optimizer.zero_grad()
            (loss := torch.nn.functional.cross_entropy(logits := peer(inputs), labels)).backward()
            torch.nn.utils.clip_grad_norm_(peer.parameters(), 0.3)
            optimizer.step(), schedule.step()
            losses.append(loss.item()), accuracies.append((logits.argmax(1) == labels).float().mean().item())
        held_out.append(torch.nn.functional.cross_entropy(peer(torch.tensor(x)), torch.tensor(y)).item())

    history = gl.fit(
        model, x, y, epochs=2, batch_size=BATCH, lr=0.02, shuffle=False, validation=(x, y), max_grad_norm=0.3,
        schedule=lambda step: 1 / (1 + step), capture=capture,
    )  # fmt: skip
    assert_close(history.loss, losses)
    assert_close(history.accuracy, accuracies)
    assert_close(history.validation_loss, held_out)
    assert history.validation_steps == history.epoch_ends == [3, 6]
    assert history.optimizer.param_groups[0]["lr"] == 0.02
    for name, value in model.state_dict().items():
        assert_close(value, peer.state_dict()[name], 2e-4, name)


def test_every_kind_of_data_trains_alike(tmp_path):
    x, y = examples()
    np.save(tmp_path / "x.npy", x.astype(">f8"))
    table = pd.DataFrame(x).assign(label=y)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y)), BATCH)
    kinds = {
        "memory map": ((np.load(tmp_path / "x.npy", mmap_mode="r"), y), {"resident": False}),
        "table": ((table, "label"), {}),
        "tensors": ((gl.tensor(x), gl.tensor(y)), {}),
        "lists": ((x.tolist(), y.tolist()), {}),
        "pair": (((x, y),), {}),
        "batches": ((batches_of(x, y),), {}),
        "batches of tensors": ((batches_of(gl.tensor(x), gl.tensor(y)),), {}),
        "function": ((lambda epoch: iter(batches_of(x, y)),), {}),
        "loader": ((loader,), {}),
    }
    expected = gl.fit(classifier(), x, y, epochs=2, batch_size=BATCH, shuffle=False).loss
    for kind, (data, options) in kinds.items():
        history = gl.fit(classifier(), *data, epochs=2, batch_size=BATCH, shuffle=False, **options)
        assert_close(history.loss, expected, what=kind)


class Teller(nn.Module):
    """Its loss has a bit for each example of the batch."""

    def __init__(self):
        super().__init__()
        self.unused = nn.Parameter(gl.zeros(1))

    def forward(self, x):
        return x.sum() + 0 * self.unused.sum()


def seen_in_each_step(count, **options):
    losses = gl.fit(Teller(), 2.0 ** np.arange(count), **options).loss
    return [{bit for bit in range(count) if int(loss) >> bit & 1} for loss in losses]


@settings(max_examples=12)
@given(st.integers(1, 20), st.sampled_from([1, 4]), st.booleans(), st.booleans())
def test_an_epoch_has_each_example_once(count, batch_size, drop_last, resident):
    seen = seen_in_each_step(count, epochs=2, batch_size=batch_size, drop_last=drop_last, resident=resident)
    expected = count - count % batch_size if drop_last and count > batch_size else count
    for epoch in (seen[: len(seen) // 2], seen[len(seen) // 2 :]):
        assert sum(map(len, epoch)) == len(set().union(*epoch)) == expected


def test_the_order_depends_on_the_seed_and_the_epoch_alone(monkeypatch):
    def order(seed, **options):
        gl.manual_seed(seed)
        return seen_in_each_step(20, epochs=3, batch_size=4, **options)

    first = order(1)
    assert first[:5] != first[5:10] != first[10:]
    assert first != order(2)
    assert first == order(1, resident=False)
    monkeypatch.setattr(sources, "_SHUFFLED_ASIDE", 1)
    assert first == order(1)


def test_data_larger_than_the_device_streams(tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (48, 1 << 18))  # 48 MiB
    x[:, 0] = np.arange(48)
    with weaker_device(memory_bytes=40 << 20):
        model = Teller()
        assert gl.fit(model, x, batch_size=1, shuffle=False).loss == list(range(48))
        assert [float(total) for total in gl.predict(model, x, batch_size=1)] == list(range(48))
        with pytest.raises(gl.OutOfMemoryError):
            gl.fit(model, x, batch_size=1, resident=True)


@pytest.mark.parametrize(("resident", "max_grad_norm"), [(True, None), (False, None), (True, 1.0)])
def test_only_the_check_of_the_gradients_adds_a_level_to_a_bare_step(resident, max_grad_norm):
    (x, y), model = examples(BATCH), classifier()
    optimizer = optim.AdamW(model.parameters())

    @gl.capture
    def bare(x, y):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        if max_grad_norm:
            nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
        optimizer.step()

    with recorded_steps() as alone:
        bare(x, y)
    with recorded_steps() as fitted:
        gl.fit(model, x, y, resident=resident, max_grad_norm=max_grad_norm)
    added = max(step.level for step in fitted) - max(step.level for step in alone) - (not max_grad_norm)
    # After a chain the logits come so late that the accuracy may hold up the check.
    assert added in ({0, 1} if any(step.is_chain for step in fitted) else {0})


def test_validation_does_not_make_it_record_again(monkeypatch):
    model, steps = classifier(0.5), []
    monkeypatch.setattr(
        sources, "capture_if_possible", lambda step: steps.append(capture_if_possible(step)) or steps[-1]
    )
    history = gl.fit(model.eval(), *examples(56), epochs=5, batch_size=BATCH, validation=16 / 56, validate_every=2)
    assert history.validation_steps == [2, 4, 6, 8, 10, 12, 14, 15]
    assert sorted((step.traces, step.replays) for step in steps) == [(1, 7), (2, 13)]  # training has two shapes
    assert not model.training


def test_the_log_is_read_before_it_fills(monkeypatch):
    expected = gl.fit(classifier(), *examples(), steps=11, batch_size=BATCH).loss
    monkeypatch.setattr(metrics, "CAPACITY", 2)
    history = gl.fit(classifier(), *examples(), steps=11, batch_size=BATCH, validation=examples())
    assert history.loss == expected


def test_the_loss_follows_the_targets():
    x, _ = examples(BATCH)
    model = nn.Linear(8, 1)
    output = torch.tensor(model(gl.tensor(x)).numpy()[:, 0])
    regression = gl.fit(model, x, x[:, 0], lr=0)
    assert_close(regression.loss, [((output - torch.tensor(x[:, 0])) ** 2).mean()])
    assert regression.accuracy == []
    binary = torch.nn.functional.binary_cross_entropy_with_logits(output, torch.tensor(x[:, 0] > 0).float())
    assert_close(gl.fit(model, x, x[:, 0] > 0, lr=0).loss, [binary])


def test_a_callback_stops_it():
    history = gl.fit(
        classifier(), *examples(), epochs=9, batch_size=BATCH, validation=examples(), callbacks=[StopAfter(2)]
    )
    assert (len(history.loss), history.epoch_ends) == (6, [3, 6])


def test_a_bad_label_changes_no_weight():
    (x, y), good, bad = examples(), classifier(), classifier()
    gl.fit(good, x, y, steps=1, batch_size=BATCH, shuffle=False)
    y[BATCH + 1] = 7
    with pytest.raises(IndexError, match="7") as caught:
        gl.fit(bad, x, y, epochs=2, batch_size=BATCH, shuffle=False)
    assert "step 2" in caught.value.__notes__[0]
    assert len(caught.value.history.loss) == 1
    assert weights(bad) == weights(good)


X, Y = examples()


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((X, Y[:-1]), {}, "one row for each example"),
        ((X[:0], Y[:0]), {}, "no examples"),
        ((X,), {}, "no targets"),
        ((X, Y.astype(float)), {}, "labels must be integers"),
        ((X, np.array(["cat"] * COUNT)), {}, "classes must be numbered"),
        ((pd.DataFrame(X).assign(town="Köln"), Y), {}, "town"),
        ((pd.DataFrame(X), "label"), {}, "must name a column"),
        (("digits.csv",), {}, "got a str"),
        (([],), {}, "no batches"),
        (([(X, {"y": X})],), {}, "not a dict"),
        ((iter([(X, Y)]),), {"epochs": 2}, "only once"),
        ((X, Y), {"batch_size": 0}, "batch_size"),
        ((X, Y), {"epochs": 1.5}, "epochs"),
        ((X, Y), {"lr": float("nan")}, "lr"),
        ((X, Y), {"validation": 0.001}, "leaves one side"),
        ((X, Y), {"validate_every": 5}, "needs validation"),
        ((X, Y), {"optimizer": "lion"}, "adamw"),
        ((X, Y), {"schedule": "cosin"}, "cosine"),
        ((X, Y), {"loss": "mse"}, "must be a function"),
        ((X, Y), {"loss": lambda output, target: output}, "one number"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(data, options, message):
    model = classifier()
    before = weights(model)
    with pytest.raises((TypeError, ValueError), match=message):
        gl.fit(model, *data, **options)
    assert weights(model) == before
