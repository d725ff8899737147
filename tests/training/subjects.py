"""Small models and data. They all have the same shapes, so that their shaders are compiled once."""

import numpy as np

import gpulab as gl
from gpulab import nn

COUNT, BATCH = 40, 16  # so that the last batch is ragged


def examples(count=COUNT):
    x = np.random.default_rng(0).standard_normal((count, 8), np.float32)
    return x, x[:, :3].argmax(1)


def classifier(dropout=0.0, width=12):
    gl.manual_seed(0)
    return nn.Sequential(nn.Linear(8, width, activation="relu"), nn.Dropout(dropout), nn.Linear(width, 3))


def weights(model):
    return {name: x.numpy().tobytes() for name, x in model.state_dict().items()}


def train_everything(model, steps=400, **options):
    """A run that needs every part of a checkpoint."""
    settings = {"batch_size": BATCH, "lr": 1e-2, "schedule": "cosine", "validation": examples()}
    return gl.fit(model, *examples(), steps=steps, **settings | options)


class StopAfter(gl.Callback):
    def __init__(self, validations):
        self.validations = validations

    def on_validation(self, progress):
        if len(progress.history.validation_loss) >= self.validations:
            progress.stop()
