"""The doctor's report, as text for a bug report. It names no file, folder, user or machine."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import re
from collections.abc import Sequence

import numpy as np

from gpulab.inspect.devices import DeviceReport
from gpulab.inspect.text import counted, text_table
from gpulab.runtime.self_test import Finding

_SETTINGS = ("GPULAB_DEVICE", "GPULAB_WITHOUT", "GPULAB_LIMITS", "GPULAB_FUSION", "GPULAB_SELF_TEST")
_DRIVER_VARIABLE = re.compile("(VK|MESA|MVK|RADV|ANV|INTEL|NVK|LP|__NV)_")
_PATH = re.compile(r"(?<![\w.])(?:[A-Za-z]:|~)?[\\/][^\s'\"][^'\"\n]*")  # up to a quote, since names may hold spaces
_LONGEST_ERROR = 300


def report(device: DeviceReport, findings: Sequence[Finding]) -> str:
    info, facts = device.current, device.current.adapter.describe()
    # The values of drivers' variables are often paths.
    variables = [f"{name}={_without_paths(os.environ[name])}" for name in _SETTINGS if name in os.environ]
    variables += sorted(filter(_DRIVER_VARIABLE.match, os.environ))
    system = [
        f"gpulab {importlib.metadata.version('gpulab')}, Python {platform.python_version()}, NumPy {np.__version__}",
        f"{platform.system()} {platform.release()}, {platform.machine()}",
        f"PCI {facts['vendor']:04x}:{facts['model']:04x}, driver version {facts['driver_version']:#x}",
        f"Matrix shapes: {', '.join('{} {}x{}x{}'.format(*shape) for shape in info.matrix_shapes) or 'none'}",
        f"Variables: {', '.join(variables) or 'none'}",
    ]
    rows = [(each.check, outcome(each), f"{each.seconds:.1f} s") for each in findings]
    errors = [f"{each.check}: {_without_paths(each.error)[:_LONGEST_ERROR]}" for each in findings if each.error]
    sections = ["\n".join(system), str(device), text_table(("check", "result", "took"), rows), "\n".join(errors)]
    return "\n\n".join(filter(None, [*sections, _summary(findings)]))


def outcome(finding: Finding) -> str:
    if finding.mended_by:
        return f"FAILED, and passes without {finding.mended_by}"
    return "FAILED" if finding.error else "passed"


def _summary(findings: Sequence[Finding]) -> str:
    off = [each.mended_by for each in findings if each.mended_by]
    unmended = sum(bool(each.error) for each in findings) - len(off)
    sentences = [f"Switched off for this device and driver: {', '.join(off)}."] * bool(off)
    sentences += [f"{counted(unmended, 'check')} failed whatever was off, so results may be wrong."] * bool(unmended)
    return " ".join(sentences) or f"All {len(findings)} checks passed."


def _without_paths(text: str) -> str:
    return " ".join(_PATH.sub("<path>", text).split())
