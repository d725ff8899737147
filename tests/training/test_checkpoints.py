import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import gpulab as gl
from gpulab import nn, optim
from gpulab.training.checkpoints import FILE, Checkpoint
from tests.helpers import assert_close
from tests.training.subjects import (
    BATCH,
    StopAfter,
    classifier,
    examples,
    train_everything,
    train_with_its_own_loss,
    weights,
)

ROOT = Path(__file__).parents[2]
VICTIM = """
import os, signal, sys
import safetensors.numpy
from tests.training.subjects import classifier, train_everything, train_with_its_own_loss

def die_halfway(arrays, path, metadata, save_file=safetensors.numpy.save_file):
    save_file(arrays, path, metadata)
    os.truncate(path, os.path.getsize(path) // 2)
    os.kill(os.getpid(), signal.SIGKILL)

if sys.argv[2] == "within a save":
    safetensors.numpy.save_file = die_halfway
train_everything(classifier(0.3), checkpoint=sys.argv[1], checkpoint_seconds=0)
"""


def saved_step(folder):
    return gl.load(folder / FILE, numpy=True)["position"]["step"] if (folder / FILE).exists() else 0


@pytest.mark.slow
def test_a_process_killed_at_random_moments_ends_with_the_same_weights(tmp_path):
    expected = train_everything(unbroken := classifier(0.3))
    chance = random.Random(0)
    for moment in ["within a save", "any", "any", "within a save", "any", "any"]:
        before = saved_step(tmp_path)
        with subprocess.Popen([sys.executable, "-c", VICTIM, tmp_path, moment], cwd=ROOT) as victim:
            while victim.poll() is None and saved_step(tmp_path) == before:
                time.sleep(0.01)
            time.sleep(chance.uniform(0, 0.06))
            victim.kill()
        assert victim.returncode == -signal.SIGKILL
        if moment == "within a save":
            assert saved_step(tmp_path) == before
            assert len(list(tmp_path.glob(".*.partial"))) == 1
    assert 0 < saved_step(tmp_path) < 400

    resumed = classifier(0.3)
    gl.manual_seed(99)
    assert train_everything(resumed, checkpoint=tmp_path) == expected
    assert weights(resumed) == weights(unbroken)
    assert not list(tmp_path.glob(".*.partial"))


def noisy_batches(epoch):
    x, y = examples(BATCH)
    for _ in range(3):
        yield gl.tensor(x) + gl.rand(BATCH, 8), y


def with_scheduler(model):
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)
    return {"optimizer": optimizer, "schedule": optim.lr_scheduler.StepLR(optimizer, 2, 0.5)}


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (examples(), lambda model: {"resident": False, "capture": False}),
        (examples(), with_scheduler),
        (examples(BATCH), lambda model: {"autocast": gl.float16}),
        ((noisy_batches,), lambda model: {}),
    ],
    ids=["streamed and plain", "a scheduler", "loss scaling", "an iterable that draws random numbers"],
)
def test_resumes_at_any_step(tmp_path, data, options):
    def train(steps, **more):
        model = classifier(0.3)
        return gl.fit(model, *data, steps=steps, batch_size=BATCH, **options(model), **more), weights(model)

    expected = train(8)
    for steps in (1, 3, 5, 8, 8):
        found = train(steps, checkpoint=tmp_path)
    assert found == expected


def test_running_statistics_are_kept(tmp_path):
    def train(**options):
        model = nn.Sequential(classifier(), nn.BatchNorm1d(3))
        gl.fit(model, *examples(BATCH), epochs=4, validation=examples(BATCH), **options)
        return weights(model)

    assert train(checkpoint=tmp_path, callbacks=[StopAfter(2)]) != train(checkpoint=tmp_path) == train()


def truncate(path):
    os.truncate(path, path.stat().st_size - 5)


@pytest.mark.parametrize(
    ("damage", "width", "options", "message"),
    [
        (truncate, 12, {}, "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:-4] + b"oops"), 12, {}, "checksum"),
        (lambda path: gl.save({"x": np.zeros(1)}, path), 12, {}, "no checkpoint"),
        (lambda path: gl.save({"checkpoint_version": 3}, path), 12, {}, "format 3"),
        (None, 13, {}, r"0\.weight was float32 \(12, 8\) and is now float32 \(13, 8\)"),
        (None, 12, {"batch_size": 8}, "batch_size was 16 and is now 8"),
        (None, 12, {"lr": 0.5}, "lr was 0.01 and is now 0.5"),
        (None, 12, {"optimizer": "sgd"}, "optimizer was AdamW and is now SGD"),
        (None, 12, {"validation": 0.5}, "data was"),
    ],
)
def test_a_wrong_checkpoint_is_refused_by_name(tmp_path, damage, width, options, message):
    shutil.copy(ROOT / "tests/fixtures/version1/checkpoint" / FILE, path := tmp_path / FILE)
    if damage:
        damage(path)
    model = classifier(width=width)
    before, stored = weights(model), path.read_bytes()
    with pytest.raises(gl.CheckpointError, match=message) as caught:
        train_everything(model, 12, checkpoint=tmp_path, **options)
    assert str(path) in str(caught.value)
    assert (weights(model), path.read_bytes()) == (before, stored)


def test_two_runs_cannot_share_a_folder(tmp_path):
    with Checkpoint(tmp_path), pytest.raises(gl.CheckpointError, match="another run"):
        train_everything(classifier(), checkpoint=tmp_path)


def test_a_checkpoint_of_version_1_resumes(tmp_path):
    """The fixture is the first half of this run, and `final.safetensors` its end. Neither may ever be made anew."""
    shutil.copytree(ROOT / "tests/fixtures/version1/checkpoint", tmp_path, dirs_exist_ok=True)
    assert saved_step(tmp_path) == 6
    history = train_everything(model := classifier(), 12, checkpoint=tmp_path)
    assert history.validation_steps == [3, 6, 9, 12]
    for name, expected in gl.load(tmp_path / "final.safetensors", numpy=True).items():
        assert_close(model.state_dict()[name], expected, 2e-4, name)


def test_version_1_opens_without_a_losss_class_weights(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/version1/checkpoint_with_loss", tmp_path, dirs_exist_ok=True)
    saved = gl.load(tmp_path / FILE)["model"]
    resumed, whole = train_with_its_own_loss(8, checkpoint=tmp_path), train_with_its_own_loss(8)
    assert_close(resumed.head.weight, whole.head.weight.numpy())
    whole.load_state_dict(saved)
    assert "loss.weight" not in saved and whole.state_dict()["loss.weight"].tolist() == [1, 2, 3]
