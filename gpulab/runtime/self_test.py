"""Finds the fast paths that a driver gets wrong, at the first use of each device and driver, and remembers them.

The checks are in `gpulab.doctor`, and run in a process of their own, since a driver may crash or hang in them. When one
fails, it runs again without each feature that it suspects, and the first that mends it stays off.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from gpulab.errors import DeviceError
from gpulab.filesystem import once_free, replacing
from gpulab.runtime.vulkan.adapters import DeviceInfo

log = logging.getLogger("gpulab")

VERSION = 1  # of the stored findings. It also rises with the quick checks, so that every device takes the new ones.
TAG = "gpulab self-test: "  # starts the lines that the checks print, among a driver's own
_LOCK_SECONDS = 120
_STOPPED = {-2, -9, -15}  # by a user or the system, which says nothing of the driver


class Finding(NamedTuple):
    check: str
    seconds: float
    error: str | None = None
    mended_by: str | None = None  # the feature without which it passes


def is_enabled() -> bool:
    return os.environ.get("GPULAB_SELF_TEST", "1") != "0"


@functools.cache
def faulty_features(info: DeviceInfo) -> dict[str, str]:
    """Those to switch off, each with the reason. The first process to ask runs the checks, and the others wait."""
    path = _path(info)
    if (findings := _load(path)) is None:
        with _locked(path):
            if (findings := _load(path)) is None:
                findings = _first_test(info)
    for each in findings:
        if each.error and not each.mended_by:
            log.warning("gpulab: %s gets %s wrong (%s). Run `gpulab doctor`.", info.name, each.check, each.error)
    return {each.mended_by: f"it failed the self-test of {each.check}" for each in findings if each.mended_by}


def examine(info: DeviceInfo, wide: bool, on_finding: Callable[[Finding], None] = lambda _: None) -> list[Finding]:
    """Runs the checks afresh and stores what they find. Raises DeviceError if they cannot be run."""
    findings: list[Finding] = []
    failed: Finding | None = None
    suspects: list[str] = []  # of the failed check; the first is off on trial
    while True:
        job = {"index": info.index, "name": info.name, "subgroup_size": info.subgroup_size, "wide": wide}
        job |= {"done": [each.check for each in findings], "retried": failed and failed.check}
        job["without"] = [each.mended_by for each in findings if each.mended_by] + suspects[:1]
        for finding, its_suspects in _run(job):
            if finding.error is None:
                finding = failed._replace(mended_by=suspects[0]) if failed else finding
            else:
                failed, suspects = (failed, suspects[1:]) if failed else (finding, its_suspects)
                if suspects:
                    break
                finding = failed
            findings.append(finding)
            on_finding(finding)
            failed, suspects = None, []
            if finding.error and not finding.mended_by:
                break
        else:
            checked = {each.check for each in findings}
            _save(_path(info), findings + [each for each in _load(_path(info)) or () if each.check not in checked])
            faulty_features.cache_clear()
            return findings


def _first_test(info: DeviceInfo) -> list[Finding]:
    try:
        findings = examine(info, wide=False)
    except DeviceError as error:
        log.warning("gpulab: %s", error)
        return []
    for each in findings:
        if each.mended_by:
            message = "gpulab: %s failed the self-test of %s (%s), so %s is switched off. `gpulab doctor` says more."
            log.warning(message, info.name, each.check, each.error, each.mended_by)
    return findings


def _run(job: dict[str, Any]) -> Iterable[tuple[Finding, list[str]]]:
    """Each check's result and suspects, up to the first failure."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("GPULAB_")}
    variables |= {"GPULAB_SELF_TEST": "0", "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    command = [sys.executable, "-P", "-m", "gpulab.doctor", json.dumps(job)]
    streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    try:
        process = subprocess.Popen(command, env=variables, encoding="utf-8", errors="replace", **streams)
    except OSError as error:
        raise DeviceError(f"the self-test could not start: {error.strerror}") from None
    message: dict[str, Any] = {}
    with process:
        assert process.stdout is not None
        try:
            for line in process.stdout:
                if TAG in line and "seconds" in (message := json.loads(line.partition(TAG)[2])):
                    yield Finding(message["check"], message["seconds"], message["error"]), message["suspects"]
            status = process.wait()
        finally:
            process.kill()
    if "check" in message and "seconds" not in message and status not in _STOPPED:
        cause = f"crashed ({signal.Signals(-status).name})" if status < 0 else f"hung or crashed (status {status:#x})"
        yield Finding(message["check"], 0, f"the driver {cause}"), message["suspects"]
    elif "finished" not in message:
        raise DeviceError(f"the self-test could not run: {message.get('obstacle', f'it ended with status {status}')}")


def _path(info: DeviceInfo) -> Path:
    identity = VERSION, info.name, info.driver, info.adapter.describe()["driver_version"], info.subgroup_size
    digest = hashlib.sha256(repr([identity, sorted(info.features)]).encode()).hexdigest()
    return platformdirs.user_cache_path("gpulab") / "self-test" / f"{digest[:32]}.json"


def _load(path: Path) -> list[Finding] | None:
    """None if the file is missing or damaged."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        return [Finding(**each) for each in json.loads(once_free(path.read_bytes))["findings"]]
    return None


def _save(path: Path, findings: list[Finding]) -> None:
    text = json.dumps({"version": VERSION, "findings": [each._asdict() for each in findings]}, indent=1)
    with contextlib.suppress(OSError), replacing(path) as partial:  # with no cache folder, each process tests anew
        partial.write_text(text, encoding="utf-8")


def _locked(path: Path) -> contextlib.ExitStack:
    """The lock only saves repeating the work, so a process that cannot have it goes ahead."""
    import filelock  # slow to import, and seldom needed

    stack = contextlib.ExitStack()
    with contextlib.suppress(OSError, NotImplementedError):
        stack.enter_context(filelock.FileLock(path.with_suffix(".lock"), timeout=_LOCK_SECONDS))
    return stack
