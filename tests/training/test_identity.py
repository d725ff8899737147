"""A checkpoint is taken up by the run that wrote it, and by no other."""

import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import gpulab as gl
import gpulab.nn.functional as F
from gpulab import nn
from gpulab.training.checkpoints import FILE
from tests.helpers import assert_close
from tests.training.subjects import BATCH, classifier, examples, weights

FIXTURES = Path(__file__).parents[1] / "fixtures"
CELLS = """
import types, numpy as np, gpulab as gl, gpulab.nn.functional as F
from gpulab import nn, optim

config = types.SimpleNamespace(temperature=2.0, epochs=EPOCHS)
x = np.random.default_rng(0).standard_normal((160, 8))
y = x[:, :3].argmax(1)
class_weights = gl.tensor([1.0, 2.0, 3.0])

def squash(x):
    return F.relu(x)

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(8, 12, activation="tanh"), nn.Identity()), nn.Linear(12, 3)
        self.gain, self.calls = 1.5, 0

    def forward(self, x):
        return self.scaled(self.head(squash(self.body(x))))

    def scaled(self, x):
        return x * self.gain / config.temperature

    def unused(self):
        return "a"

def batches(epoch):
    yield x[:16], y[:16]

gl.manual_seed(0)
model = Model()
optimizer = optim.SGD(model.parameters(), 0.1)
history = gl.fit(
    model, batches, epochs=config.epochs, optimizer=optimizer, schedule=optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
    loss=lambda out, y: 10 * F.cross_entropy(out, y, class_weights), checkpoint=FOLDER,
)
"""


def run_cells(folder, epochs, old="", new=""):
    assert old in CELLS
    exec(CELLS.replace(old, new), scope := {"__name__": "__main__", "FOLDER": folder, "EPOCHS": epochs})
    return scope["history"], weights(scope["model"])


@pytest.fixture(scope="module")
def after_one_epoch(tmp_path_factory):
    run_cells(folder := tmp_path_factory.mktemp("run"), 1)
    return folder


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("tanh", "sigmoid", "layer body.0: activation was 'tanh' and is now 'sigmoid'"),
        ("nn.Identity()", "nn.ReLU()", "layer body.1 was Identity and is now ReLU"),
        ("F.relu", "F.sigmoid", "squash: its code"),
        ("1.5", "2.5", "gain was 1.5 and is now 2.5"),
        ("temperature=2.0", "temperature=4.0", "temperature was 2.0 and is now 4.0"),
        ("10 *", "20 *", "the loss: its code"),
        ("2.0, 3.0", "2.0, 4.0", "class_weights differs"),
        ("argmax", "argmin", "the data: y differs"),
        ("[:16]", "[16:32]", "the data: its code"),
        ("1, 0.5", "1, 0.25", "the schedule"),
        ("history =", "optimizer.param_groups[0]['weight_decay'] = 0.1\nhistory =", "weight_decay was 0"),
    ],
)
def test_a_changed_cell_is_named(after_one_epoch, tmp_path, old, new, message):
    shutil.copy(after_one_epoch / FILE, tmp_path)
    with pytest.raises(gl.CheckpointError, match=re.escape(message)):
        run_cells(tmp_path, 2, old, new)


@pytest.mark.parametrize(("old", "new"), [("", ""), ("\ndef squash", "\n\n# Moved.\ndef squash"), ('"a"', '"b"')])
def test_the_same_cells_resume_bit_for_bit(after_one_epoch, tmp_path, old, new):
    shutil.copy(after_one_epoch / FILE, tmp_path)
    assert run_cells(tmp_path, 3, old, new) == run_cells(None, 3)


def loader(x, y):
    data = torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y))
    return torch.utils.data.DataLoader(data, BATCH, shuffle=True)


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: {"x": x, "y": y, "batch_size": BATCH},
        lambda x, y: {"x": gl.tensor(x), "y": gl.tensor(y), "batch_size": BATCH},
        lambda x, y: {"x": examples(BATCH), "validation": (x, y), "batch_size": BATCH},
        lambda x, y: {"x": list(zip(np.split(x, 20), np.split(y, 20), strict=True))},
        lambda x, y: {"x": zip(np.split(x, 20), np.split(y, 20), strict=True)},
        lambda x, y: {"x": ((x[i : i + BATCH], y[i : i + BATCH]) for i in range(0, len(x), BATCH))},
        lambda x, y: {"x": loader(x, y)},
    ],
    ids=["arrays", "tensors", "validation", "a list", "zip", "a generator", "a loader"],
)
def test_one_changed_label_is_noticed(tmp_path, form):
    x, y = examples(20 * BATCH)
    first = gl.fit(classifier(), steps=1, checkpoint=tmp_path, **form(x, y))
    assert gl.fit(classifier(), steps=1, checkpoint=tmp_path, **form(x.copy(), y.copy())) == first
    y[301] = (y[301] + 1) % 3
    with pytest.raises(gl.CheckpointError, match="data"):
        gl.fit(classifier(), steps=1, checkpoint=tmp_path, **form(x, y))


def test_later_training_and_a_rate_set_by_hand_are_not_taken_back(tmp_path):
    def train(epochs, **options):
        return gl.fit(model, *examples(BATCH), epochs=epochs, **options)

    model = classifier()
    optimizer = train(1, checkpoint=tmp_path).optimizer
    assert len(train(2, optimizer=optimizer, checkpoint=tmp_path).loss) == 2
    optimizer.param_groups[0]["lr"] = 1e-5
    with pytest.raises(gl.CheckpointError, match=r"lr was 0\.001 and is now 1e-05"):
        train(3, optimizer=optimizer, checkpoint=tmp_path)
    train(1)
    before = weights(model)
    with pytest.raises(gl.CheckpointError, match="trained or changed after"):
        train(2, checkpoint=tmp_path)
    assert weights(model) == before
    model.load_state_dict(gl.load(tmp_path / FILE)["model"])
    assert len(train(3, checkpoint=tmp_path).loss) == 3


def test_what_the_run_itself_changes_does_not_make_it_another(tmp_path):
    class Anneal(gl.Callback):
        def on_validation(self, progress):
            model[1].p = 0.5 / (1 + progress.step)
            progress.optimizer.param_groups[0]["lr"] /= 2

    def train(epochs, **options):
        x, y = examples(BATCH)
        return gl.fit(model, x, y, epochs=epochs, validation=(x, y), callbacks=[Anneal()], **options)

    model = classifier(0.5)
    whole = train(3)
    model = classifier(0.5)
    optimizer = train(1, checkpoint=tmp_path).optimizer
    assert train(3, optimizer=optimizer, checkpoint=tmp_path) == whole


def test_batches_drawn_from_the_global_random_numbers_resume_bit_for_bit(tmp_path):
    def train(seed, steps, **options):
        np.random.seed(seed), random.seed(seed), torch.manual_seed(seed)
        return gl.fit(classifier(), noisy, steps=steps, **options)

    def noisy(epoch):
        for x, y in loader(*examples(3 * BATCH)):
            yield x.numpy() * random.random() + np.random.randn(BATCH, 8), y

    train(0, 4, checkpoint=tmp_path)
    assert train(1, 8, checkpoint=tmp_path) == train(0, 8)


def stored_run(steps, **options):
    """What the fixtures are the first 4 steps of. Neither they nor their `final.safetensors` may ever be made anew."""
    model = nn.Sequential(classifier(), nn.BatchNorm1d(3))
    model[0][0].requires_grad_(False)
    options |= {"batch_size": BATCH, "validation": 0.2, "schedule": lambda step: 0.9**step, "lr": 0.01}
    return model, gl.fit(model, *examples(60), steps=steps, loss=F.cross_entropy, **options)


@pytest.mark.parametrize("version", [1, 2])
def test_stored_checkpoints_resume(tmp_path, version):
    shutil.copytree(FIXTURES / f"version{version}/checkpoint_with_share", tmp_path, dirs_exist_ok=True)
    stored = gl.load(tmp_path / "checkpoint.safetensors", numpy=True)["history"]
    stored_run(6, checkpoint=tmp_path)
    model, history = stored_run(9, checkpoint=tmp_path)
    final = gl.load(tmp_path / "final.safetensors", numpy=True)
    assert_close(history.loss, final["loss"], 2e-4)
    assert history.validation_loss[:2] == stored["validation_loss"]
    # Not against `final`: the bias before the batch norm has only rounding for a gradient, which differs by device.
    if version == 1:  # which held out the last rows
        held_out = gl.evaluate(model, *(column[-12:] for column in examples(60)))
        assert_close(history.validation_loss[-1], held_out.loss)
    assert_close(model[0][2].weight, final["weight"], 2e-4)
