"""Train the first tutorial's digit classifier in the terminal, and time its dispatches."""

from __future__ import annotations

import argparse

import gpulab as gl
from gpulab.inspect.profiler.dispatches import rows_table
from gpulab.inspect.text import device_label

BLOCKS = {
    "features": 'Conv2d(16, 3, padding=1, activation="relu")\nMaxPool2d(2)',
    "head": 'Flatten()\nLinear(64, activation="relu")\nLinear(10)',
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--epochs", type=positive, default=10, metavar="N", help="default: %(default)s")
    parser.add_argument("--device", help="an index, or part of a name (default: the best one)")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def run(arguments: argparse.Namespace) -> None:
    print(f"Device: {device_label(gl.use_device(arguments.device))}", flush=True)
    # Late, because every subcommand's module is imported for `gpulab --help`.
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    from gpulab.inspect.progress_bar import ProgressBar

    data = load_digits()
    images = data.images[:, None] / 16
    x, x_test, y, y_test = train_test_split(images, data.target, test_size=0.2, stratify=data.target, random_state=0)
    print(f"Data: {len(x):,} handwritten digits to learn from and {len(x_test)} held out (UCI; Alpaydin and Kaynak)")

    gl.manual_seed(0)
    net = gl.Net(images.shape[1:])
    for name, layers in BLOCKS.items():
        net.block(name, layers)
    print(f"\n{gl.summary(net, timed=False)}\n", flush=True)

    options = {"epochs": arguments.epochs, "lr": 0.01, "schedule": "cosine", "drop_last": True}
    with gl.watch() as watched:
        history = gl.fit(net, x, y, validation=(x_test, y_test), callbacks=[ProgressBar()], **options)
    timings = watched.latest
    print(f"\nThe step: {timings.step}\n{rows_table(timings.step_rows, None, without=('line', 'calls'))}")
    print(f"\n{history.validation_accuracy[-1]:.1%} of the held-out digits are read correctly.")
