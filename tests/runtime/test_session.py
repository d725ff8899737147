"""A long session: threads, processes, release, and memory that stays flat."""

import gc
import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import gpulab as gl
from gpulab import nn, optim
from gpulab.nn import functional as F
from gpulab.runtime import _native
from gpulab.runtime import device as runtime
from gpulab.runtime.vulkan.queue import Queue


def python(code, **variables):
    command = [sys.executable, "-c", f"import gpulab as gl\n{code}"]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=60)


def training_step():
    gl.manual_seed(0)
    model, x, y = nn.Linear(4, 3), gl.randn(8, 4), gl.arange(8) % 3
    optimizer = optim.AdamW(model.parameters(), 0.01)

    @gl.capture
    def step():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return step, optimizer


def test_importing_loads_no_notebook_library_and_the_exit_is_clean():
    done = python(
        "import sys; x = gl.ones(9) * 2; x.sum().item(); y = x + 1; print({'IPython', 'plotly'} & set(sys.modules))"
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "set()\n", "")


def test_without_a_driver_the_error_says_what_to_install():
    done = python("gl.ones(1)", VK_DRIVER_FILES="/nowhere.json")
    assert "No Vulkan driver was found" in done.stderr
    assert "apt install libvulkan1 mesa-vulkan-drivers" in done.stderr


def test_a_forked_child_gets_an_error_and_the_parent_goes_on():
    done = python(
        "import os, sys\nx = gl.ones(3); x.tolist()\n"
        "if not os.fork():\n    x + 1\n    sys.exit()\n"
        "print(os.waitstatus_to_exitcode(os.wait()[1]), (x + 1).tolist())"
    )
    assert done.stdout == "1 [2.0, 2.0, 2.0]\n"
    assert 'get_context("spawn")' in done.stderr


def test_a_cache_folder_that_is_corrupt_or_no_folder_does_no_harm(tmp_path):
    def total(cache):
        return python("print(gl.arange(5).float().softmax(0).sum().round().item())", XDG_CACHE_HOME=str(cache)).stdout

    assert total(tmp_path) == "1.0\n"
    for file in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        file.write_bytes(bytes(reversed(file.read_bytes())))
    (tmp_path / "file").touch()
    assert (total(tmp_path), total(tmp_path / "file")) == ("1.0\n", "1.0\n")


def test_the_debug_log_has_a_line_for_each_compile_allocation_and_dispatch(caplog):
    gl.shutdown()
    with caplog.at_level(logging.DEBUG, "gpulab"):
        (gl.ones(3) * 2).numpy()
    assert {"open", "compile", "allocate", "dispatch"} == {message.split()[0] for message in caplog.messages}
    assert any("test_session.py" in message and "mul" in message for message in caplog.messages)


def test_what_was_released_cannot_be_used():
    x, survivor = gl.ones(1 << 18), gl.ones(3)
    view, baseline = x[:5], gl.memory_stats()
    x.free()
    assert (gl.memory_stats() - baseline).live == -(1 << 20)
    with pytest.raises(gl.ReleasedError, match=r"free\(\)"):
        view + 1
    gl.shutdown()
    with pytest.raises(gl.ReleasedError, match="shut down"):
        survivor.numpy()
    assert gl.ones(2).tolist() == [1, 1]


def test_a_lost_device_names_the_last_dispatches(monkeypatch):
    def lose(*arguments):
        raise _native.VulkanError("ErrorDeviceLost")

    monkeypatch.setattr(_native.Program, "wait", lose)
    with pytest.raises(gl.DeviceError, match=r"was lost.*softmax"):
        gl.randn(4, 4).softmax(-1).numpy()
    monkeypatch.undo()
    with pytest.raises(gl.DeviceError, match=r"gl\.shutdown\(\)"):
        gl.ones(1)
    gl.shutdown()
    assert gl.ones(2).tolist() == [1, 1]


def test_threads_use_the_device_during_training():
    def train():
        step, _ = training_step()
        return [step().item() for _ in range(100)]

    def look(seed):
        array = np.random.default_rng(seed).integers(100, size=(5, 7))
        return all((gl.tensor(array) + i).sum(0).tolist() == (array + i).sum(0).tolist() for i in range(60))

    alone = train()
    with ThreadPoolExecutor(3) as pool:
        looks = [pool.submit(look, seed) for seed in range(3)]
        assert train() == alone
    assert [each.result() for each in looks] == [True] * 3


def test_steps_submitted_in_batches_keep_their_own_settings_and_results(monkeypatch):
    def train(batch):
        monkeypatch.setattr(runtime.current().queue, "_batch", batch)
        step, optimizer = training_step()
        losses = []
        for i in range(41):
            optimizer.param_groups[0]["lr"] = 0.01 * (i % 5)
            losses.append(step())
        return [loss.item() for loss in losses]

    sizes, start = [], Queue._start_held
    monkeypatch.setattr("gpulab.runtime.vulkan.queue._SHORT_US", 1e9)
    monkeypatch.setattr(Queue, "_start_held", lambda queue: (sizes.append(len(queue._held)), start(queue)))
    assert train(1) == train(4)
    assert max(sizes) == 4


def growth(work, warm_up, repeats):
    """The bytes that the device and the process gain over the repeats."""
    marks = []
    for first, count in ((0, warm_up), (warm_up, repeats)):
        for i in range(first, first + count):
            work(i)
        gl.synchronize()
        gc.collect()
        stats = gl.memory_stats()
        marks.append(np.array([stats.live, stats.live + stats.pooled, psutil.Process().memory_info().rss]))
    return (marks[1] - marks[0]).tolist()


@pytest.mark.slow
def test_memory_is_flat_over_100_000_steps():
    weight = nn.Parameter(gl.ones(4))
    weight.grad = gl.ones(4)
    step = gl.capture(optim.SGD([weight], 2**-10).step)
    live, reserved, host = growth(lambda _: step(), 1000, 100_000)
    assert (live, reserved) == (0, 0)
    assert host < 4 << 20
    assert weight.tolist() == [1 - 101_000 / 1024] * 4


@pytest.mark.slow
def test_memory_is_flat_over_1000_shapes():
    live, reserved, host = growth(lambda i: (gl.ones(100 + i, 8) * 2).sum(1).numpy(), 1400, 1000)
    assert (live, reserved) == (0, 0)
    assert host < 40 << 20  # the caches of calls fill up to their limits


def test_memory_is_flat_over_200_rebuilds():
    live, reserved, host = growth(lambda _: training_step()[0]().item(), 20, 200)
    assert (live, reserved) == (0, 0)
    assert host < 16 << 20
