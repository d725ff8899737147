import dataclasses

import gpulab as gl
from gpulab.inspect import devices
from tests.helpers import weaker_device


def test_the_report_shows_the_paths_that_a_weaker_device_takes():
    with weaker_device(without=["subgroups"], shared_bytes=16384):
        report = gl.device_report()
    paths = {path.work: path for path in report.paths}
    assert paths["reductions"][1:] == ("shared memory", "subgroups (switched off)")
    assert paths["float16 matmuls"].path == "register tiles, in float32"
    assert report.limits["shared memory"] == "16.0 KiB"
    assert "subgroups: switched off" in str(report)


def test_the_report_tells_a_compilers_lack_from_a_devices(monkeypatch):
    info = gl.device_info()
    missing = {"cooperative_matrix": "this build's glslang lacks it", "float16": "the device lacks it"}
    weak = dataclasses.replace(info, features=info.features - missing.keys(), missing=missing)
    monkeypatch.setattr(devices.runtime, "device_info", lambda: weak)
    assert "cooperative_matrix (this build's glslang lacks it); float16 (the device lacks it)" in str(
        gl.device_report()
    )
