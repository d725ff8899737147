"""Times a training step through each interface, beside PyTorch's, after checking that both learn the same."""

from __future__ import annotations

import contextlib
import gc
import io
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import gpulab as gl
from gpulab.bench.case import GPULAB
from gpulab.bench.timing import Row, check, microseconds
from gpulab.bench.workloads import Workload
from gpulab.nn import functional

_CHECKED_STEPS = 3
_RUN_SECONDS = 0.5


def plain_step(workload: Workload, model: gl.nn.Module) -> Callable[..., gl.Tensor]:
    optimizer = gl.optim.AdamW(model.parameters(), 1e-3)

    def step(x: gl.Tensor, y: gl.Tensor) -> gl.Tensor:
        optimizer.zero_grad()
        with gl.autocast(workload.mixed):
            loss = functional.cross_entropy(model(x).flatten(0, -2), y.flatten())
        loss.backward()
        optimizer.step()
        return loss

    return step


def _fresh_model(workload: Workload) -> gl.nn.Module:
    gl.manual_seed(0)
    return workload.build(GPULAB)


def _unfused_losses(workload: Workload) -> list[float]:
    step, batch = plain_step(workload, _fresh_model(workload)), list(map(gl.tensor, workload.batch()))
    with gl.fusion(False):
        return [step(*batch).item() for _ in range(_CHECKED_STEPS)]


def captured(workload: Workload, peer: Any) -> Iterator[Row]:
    """The step under `gl.capture`, the wait for its first result, and its peak memory."""
    gc.collect()
    gl.reset_peak_memory_stats()
    baseline = gl.memory_stats().live
    model, batch = _fresh_model(workload), list(map(gl.tensor, workload.batch()))
    weights = np.concatenate([parameter.numpy().ravel() for parameter in model.parameters()])
    started = time.perf_counter()
    step = gl.capture(plain_step(workload, model))
    losses = [step(*batch).item()]
    wait = time.perf_counter() - started
    losses += [step(*batch).item() for _ in range(_CHECKED_STEPS - 1)]
    peak = gl.memory_stats().peak - baseline

    peer_time = peer_wait = peer_peak = None
    if peer:
        peer.TORCH.compiler.reset()
        gc.collect()
        peer_baseline = peer.reset_peak_bytes()
        started = time.perf_counter()
        peer_step = peer.training_step(workload, weights, workload.compiles)
        expected = [peer_step().item()]
        peer_wait = time.perf_counter() - started
        peer.reset_peak_bytes()  # compiling takes memory that a step does not need
        expected += [peer_step().item() for _ in range(_CHECKED_STEPS - 1)]
        peer_peak = (peer.peak_bytes() - peer_baseline) / 2**20 if peer.HAS_CUDA else None
        if not workload.mixed:  # AdamW magnifies TF32's rounding until a deep network's third loss is 0.1% off
            with peer.like_for_like():
                exact_step = peer.training_step(workload, weights, False)
                expected = [exact_step().item() for _ in range(_CHECKED_STEPS)]
    else:
        expected = _unfused_losses(workload)
    check(f"{workload.name}'s losses", losses, expected, 1e-2 if workload.mixed else 1e-3)
    if peer:
        peer_time = microseconds(peer.in_graph(peer_step), peer.synchronize)
    yield Row(workload.name, microseconds(lambda: step(*batch)), peer_time, headline=workload.headline)
    yield Row(f"{workload.name}, first step", wait, peer_wait, "s")
    yield Row(f"{workload.name}, peak memory", peak / 2**20, peer_peak, "MiB")


def interfaces(workload: Workload, peer: Any) -> Iterator[Row]:
    """The step without capture beside PyTorch's eager one, and then through `gl.fit` and `%gpulab train`."""
    model, (x, y) = _fresh_model(workload), workload.batch()
    step, batch = plain_step(workload, model), (gl.tensor(x), gl.tensor(y))
    eager = microseconds(peer.training_step(workload, None, False), peer.synchronize) if peer else None
    yield Row(f"{workload.name}, without capture", microseconds(lambda: step(*batch)), eager)

    step = gl.capture(step)
    bare = microseconds(lambda: step(*batch))
    steps, repeats = max(10, int(1e6 * _RUN_SECONDS / bare)), 200
    data = {"net": model, "x": np.concatenate([x] * repeats), "y": np.concatenate([y] * repeats)}

    def through_fit(count: int) -> None:
        gl.fit(model, data["x"], data["y"], steps=count, batch_size=len(x), autocast=workload.mixed)

    def through_magic(count: int) -> None:
        from IPython.core.interactiveshell import InteractiveShell

        shell = InteractiveShell.instance()
        shell.extension_manager.load_extension("gpulab")
        shell.push(data)
        with contextlib.redirect_stdout(io.StringIO()):
            line = f"train net x y --steps {count} --batch-size {len(x)}" + " --autocast" * workload.mixed
            shell.run_line_magic("gpulab", line)

    for name, run in (("gl.fit", through_fit), ("%gpulab train", through_magic)):
        # The difference of a long and a short run leaves out what a run costs once, such as uploading the data.
        _, short, long = (_seconds(run, count) for count in (steps // 5, steps // 5, steps // 5 + steps))
        each = 1e6 * (long - short) / steps
        yield Row(f"{workload.name}, {name}", each, None, note=f"{each / bare:.2f} times gl.capture")


def _seconds(run: Callable[[int], None], steps: int) -> float:
    started = time.perf_counter()
    run(steps)
    return time.perf_counter() - started
