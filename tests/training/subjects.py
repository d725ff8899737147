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


def train_with_its_own_loss(steps, **options):
    """A model that holds a loss with class weights, which version 1 left out of its state."""

    class Weighted(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.loss = nn.Linear(4, 3), nn.CrossEntropyLoss(weight=gl.tensor([1.0, 2.0, 3.0]))

        def forward(self, x):
            return self.head(x)

    gl.manual_seed(0)
    rng, model = np.random.default_rng(0), Weighted()
    x, y = rng.standard_normal((32, 4), np.float32), rng.integers(3, size=32)
    gl.fit(model, x, y, loss=model.loss, steps=steps, batch_size=8, **options)
    return model
