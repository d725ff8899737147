"""Mesa's drivers tell a kernel's registers, spills, shared memory and assembly, and the views show them."""

import json

import pytest

import gpulab as gl
from gpulab.notebook.views.kernel_views import kernel_panel
from tests.drivers import mesa
from tests.kernels.sources import TRANSPOSE

# For each device, its driver's names for registers and for shared memory, and whether it offers assembly.
EXPECTED = {
    "navi31": ("VGPRs", "LDS size", True),
    "dg2": ("Max live registers", "Workgroup Memory Size", True),
    "turing": ("Number of GPRs", None, True),
    "adreno": ("Registers used", None, True),
    "m1": ("GPRs", None, False),
}


@pytest.mark.parametrize("device", EXPECTED)
def test_a_kernels_panel_has_what_the_driver_reports(device):
    ended = mesa.run_python(device, ["-m", "tests.drivers.check_reports"], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr[-3000:]
    key, panel = json.loads(ended.stdout.splitlines()[-1])
    registers, shared, has_assembly = EXPECTED[device]
    assert f"{registers} <b>{key[registers]}</b>" in panel
    assert key[registers] > 0
    assert shared is None or key[shared] == 32 * 32 * 4
    assert ("Assembly, " if has_assembly else "offers no assembly") in panel


if __name__ == "__main__":
    kernel = gl.Kernel(TRANSPOSE)
    key = {each.name: each.value for each in kernel.driver_report().statistics if each.is_key}
    print(json.dumps([key, kernel_panel(kernel)]))
