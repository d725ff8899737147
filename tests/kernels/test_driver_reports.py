"""What lavapipe can show. `tests/drivers/check_reports.py` asks the drivers of real GPUs."""

from types import SimpleNamespace

import gpulab as gl
from gpulab.notebook.views.driver_view import driver_html
from gpulab.notebook.views.kernel_views import kernel_panel
from gpulab.runtime import device as runtime
from gpulab.runtime.vulkan.executables import DriverReport
from tests.kernels.sources import TRANSPOSE


def test_a_kernel_and_its_dispatch_have_a_report_or_say_that_there_is_none():
    kernel, x = gl.Kernel(TRANSPOSE, "transpose"), gl.ones(8, 8)
    with gl.profile() as profile:
        kernel(x)
    (row,) = [each for each in profile.rows if each.name == "transpose"]
    built = runtime.current().stream.pipelines.counters.pipelines
    for report in (kernel.driver_report(), row.driver_report()):
        assert bool(report.statistics) == ("pipeline_statistics" in gl.device_info().features)
        assert report.statistics or "reports no registers, spills or assembly" in repr(report)
    assert driver_html(kernel.driver_report()) in kernel_panel(kernel)
    assert runtime.current().stream.pipelines.counters.pipelines == built


def test_registers_come_first_and_the_drivers_words_stay_text():
    numbers = [("Code size", "<b>", 4096), ("VGPRs", "", 24), ("Pre-Sched VGPRs", "", 30), ("Occupancy", "", 0.5)]
    texts = [("NIR Shader(s)", "", b"nir"), ("Assembly", "", b"v_mov <v0>\n" * 3000)]
    report = DriverReport.of("GPU", SimpleNamespace(executables=lambda: [("CS", 64, numbers, texts)]))
    assert (report["VGPRs"], repr(report).split()[:2]) == (24, ["VGPRs", "24"])
    assert [each.name for each in report.statistics if each.is_key] == ["VGPRs"]
    html = driver_html(report)
    assert (html.count("v_mov &lt;v0&gt;"), "&lt;b&gt;" in html, "3,000 lines" in html) == (2000, True, True)
    bare = DriverReport.of("GPU", SimpleNamespace(executables=lambda: [("CS", 64, numbers, [])]))
    assert "offers no assembly" in driver_html(bare)
