"""The current device: opening it, choosing another and shutting it down."""

from __future__ import annotations

import atexit
import ctypes
import dataclasses
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from gpulab.errors import DeviceError
from gpulab.runtime import self_test
from gpulab.runtime.counters import Counters
from gpulab.runtime.memory.pool import Pool
from gpulab.runtime.stream import Stream
from gpulab.runtime.vulkan import adapters
from gpulab.runtime.vulkan.adapters import DeviceInfo
from gpulab.runtime.vulkan.pipelines import Pipelines
from gpulab.runtime.vulkan.queue import Queue

log = logging.getLogger("gpulab")
if os.environ.get("GPULAB_DEBUG", "0") != "0":
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.DEBUG)

_LIMITS = (
    *("memory_bytes", "allocation_bytes", "binding_bytes", "bindings", "push_bytes", "shared_bytes"),
    *("threads", "groups", "cores", "registers", "subgroup_size", "matrix_shape", "timestamp_bits", "kind"),
)


class Device:
    """An open device, with everything that lives on it."""

    def __init__(self, info: DeviceInfo) -> None:
        native = adapters.open_device(info)
        self.info = info
        self.counters = Counters()
        self.pool = Pool(native, info, self.counters, host=False)
        self.staging = Pool(native, info, self.counters, host=True)
        self.queue = Queue(native, info, self.counters)
        self.stream = Stream(self.queue, Pipelines(native, info, self.counters), self.pool)
        self.lock = self.stream.lock
        self.pool.before_release = self.staging.before_release = self.queue.forget_programs
        self.state: dict[Any, Any] = {}  # of the layers above; see PerDevice
        self.revision = 0  # rises when something changes that every captured function may depend on

    def close(self) -> None:
        with self.lock:
            self.stream.pending.clear()
            try:
                self.queue.forget_programs()
            finally:
                self.state.clear()
                self.stream.forget_plans()
                self.pool.close("its device was shut down")
                self.staging.close("its device was shut down")
                del self.queue.device, self.stream.pipelines


_current: Device | None = None
_opening = threading.RLock()
_opened_in: int | None = None  # the process that first called Vulkan
on_open: list[Callable[[], None]] = []  # called whenever a device has been opened


def current() -> Device:
    """The current device, which is opened on first use."""
    device = _current
    if device is None:
        with _opening:
            return _current or _open(as_used(None))
    if device.queue.lost:
        raise DeviceError(device.queue.lost)
    return device


def current_if_open() -> Device | None:
    return _current


def devices() -> tuple[DeviceInfo, ...]:
    """Every Vulkan device that gpulab can use, best first."""
    global _opened_in
    _opened_in = _opened_in or os.getpid()
    if _opened_in != os.getpid():
        raise DeviceError(
            "Vulkan does not survive fork(), and this process was forked after gpulab had used it. "
            'Start processes with multiprocessing.get_context("spawn").'
        )
    return adapters.devices()


def use_device(name_or_index: str | int | None = None, *, without: Iterable[str] = (), **limits: Any) -> DeviceInfo:
    """Makes a device current, by index or by part of its name. Tensors on the one before are released.

    `without` switches features off and `limits` lowers limits, such as `shared_bytes=16384`, to try code as a weaker
    device would run it. `kind="discrete"` makes lavapipe take a GPU's tiles and code paths.

    The variables GPULAB_DEVICE, GPULAB_WITHOUT and GPULAB_LIMITS set the defaults. Whatever the self-test has found
    faulty on this device and driver is off as well.
    """
    with _opening:
        info = as_used(name_or_index, without, **limits)
        if _current is None or _current.info != info or _current.queue.lost:
            shutdown()
            _open(info)
        return info


def device_info() -> DeviceInfo:
    """What the current device is and can do."""
    return current().info


def synchronize() -> None:
    """Runs all pending work and waits for it."""
    device = current()
    with device.lock:
        device.stream.refuse_in_capture("synchronize")
        device.stream.flush()
        device.queue.wait()


def counters() -> Counters:
    """Cumulative times and counts of the work that has finished; `later - earlier` is the interval."""
    return dataclasses.replace(current().counters)


def empty_cache() -> None:
    """Gives pooled memory that no tensor uses back to the driver."""
    device = current()
    with device.lock:
        synchronize()
        device.pool.trim()
        device.staging.trim()


@contextmanager
def fusion(enabled: bool) -> Iterator[None]:
    """Inside `with gl.fusion(False)` every op is a dispatch of its own."""
    stream = current().stream
    stream.refuse_in_capture("switching fusion")
    stream.flush()
    before, stream.fuse = stream.fuse, enabled
    try:
        yield
        stream.flush()
    finally:
        stream.fuse = before


def renew_captures() -> None:
    """Makes every captured function record itself again."""
    if _current is not None:
        _current.revision += 1


@atexit.register
def shutdown() -> None:
    """Releases the device and every tensor on it. The next op opens a device again."""
    global _current
    with _opening:
        device, _current = _current, None
        if device is not None:
            device.close()


def _open(info: DeviceInfo) -> Device:
    global _current
    _current = Device(info)
    _current.stream.fuse = os.environ.get("GPULAB_FUSION", "1") != "0"
    log.debug("open %s (%s)", info.name, info.driver)
    for hook in on_open:
        hook()
    return _current


def as_offered(wanted: str | int | None) -> DeviceInfo:
    """A device by index or name, before its self-test and any restriction."""
    wanted = os.environ.get("GPULAB_DEVICE") or 0 if wanted is None else wanted
    text = str(wanted).casefold()
    by_index = [info for info in devices() if text == str(info.index)]
    by_name = [] if isinstance(wanted, int) else [info for info in devices() if text in info.name.casefold()]
    if not by_index and not by_name:
        listing = ", ".join(f"{info.index}: {info.name}" for info in devices())
        raise DeviceError(f"no device matches {wanted!r}; there are {listing}")
    return (by_index or by_name)[0]


def as_used(wanted: str | int | None, without: Iterable[str] = (), **limits: Any) -> DeviceInfo:
    """A device as `use_device` would open it."""
    pairs = (entry.partition("=") for entry in _listed("GPULAB_LIMITS"))
    limits = {name: _parse_limit(name, value) for name, _, value in pairs} | limits
    offered = as_offered(wanted)
    info = _restrict(offered, {*without, *_listed("GPULAB_WITHOUT")}, limits)
    if not self_test.is_enabled():
        return info
    faulty = self_test.faulty_features(dataclasses.replace(offered, subgroup_size=info.subgroup_size))
    return dataclasses.replace(info, features=info.features.difference(faulty), missing=info.missing | faulty)


def _listed(variable: str) -> list[str]:
    return os.environ.get(variable, "").replace(",", " ").split()


def _parse_limit(name: str, text: str) -> str | int | tuple[int, ...]:
    try:
        return text if name == "kind" else tuple(map(int, text.split("x"))) if name == "matrix_shape" else int(text)
    except ValueError:
        raise ValueError(f"GPULAB_LIMITS: {name} needs a whole number, or a shape as 16x8x16, not {text!r}") from None


def _restrict(info: DeviceInfo, without: set[str], limits: dict[str, Any]) -> DeviceInfo:
    features = info.features | info.missing.keys()
    if unknown := (without - features) | (limits.keys() - set(_LIMITS)):
        raise ValueError(f"unknown {sorted(unknown)}: the features are {sorted(features)}; the limits, {_LIMITS}")
    if shape := limits.pop("matrix_shape", None):
        if not (shapes := tuple(each for each in info.matrix_shapes if each[1:] == tuple(shape))):
            offered = sorted({each[1:] for each in info.matrix_shapes})
            raise ValueError(f"{info.name} offers matrices of {offered}, not {shape}")
        info = dataclasses.replace(info, matrix_shapes=shapes)
    if "registers" in limits:
        info = dataclasses.replace(info, most_registers=limits.pop("registers"))
    if "subgroup_control" in without:  # which alone makes a subgroup's size certain
        without = without | {"subgroups"}
    for name, value in limits.items():
        if name == "subgroup_size":
            if value not in info.subgroup_sizes:
                raise ValueError(f"{info.name} offers subgroups of {info.subgroup_sizes}, not {value}")
        elif name == "groups":
            limits[name] = tuple(min(value, limit) for limit in info.groups)
        elif name not in ("cores", "kind"):  # these only steer the choice of tiles, so any value is safe
            limits[name] = min(value, getattr(info, name))
    missing = info.missing | dict.fromkeys(without & info.features, "switched off")
    return dataclasses.replace(info, features=info.features - without, missing=missing, **limits)


def _forget_after_fork() -> None:
    global _current, _opening
    if _current is not None:
        # It must outlive even the interpreter: destroying it here would wait on the parent's driver threads.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_current))
        if sys.platform == "linux":  # NVIDIA's exit handler would close the parent's device, so exit before it runs
            libc = ctypes.CDLL(None)
            libc.on_exit(libc._exit, None)
    _current, _opening = None, threading.RLock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_after_fork)
