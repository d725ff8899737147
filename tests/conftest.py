"""Every test is seeded, and runs under the Khronos validation layer: any message of its fails the test."""

import os
import signal
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings

import gpulab as gl

torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background starts with Ctrl-C ignored
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")

VALIDATION = {
    "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
    "VK_VALIDATION_VALIDATE_SYNC": "1",  # lavapipe runs dispatches in order, and so would hide a missing barrier
    "VK_VALIDATION_SYNCVAL_SHADER_ACCESSES_HEURISTIC": "1",
    "VK_VALIDATION_ENABLE_MESSAGE_LIMIT": "0",
    "VK_VALIDATION_REPORT_FLAGS": "error,warn",
}
with mock.patch.dict(os.environ, VALIDATION):
    gl.devices()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    output = "".join(text for name, text in report.sections if name == f"Captured stdout {report.when}")
    if report.passed and ("Validation Error" in output or "Validation Warning" in output):
        report.outcome, report.longrepr = "failed", f"The validation layer spoke:\n{output[:2000]}"
    return report


@pytest.fixture(autouse=True)
def seeded():
    gl.manual_seed(0)
    torch.manual_seed(0)
