"""What gpulab makes of devices that are not here, from the answers that their drivers give."""

import os
import subprocess
import sys

import pytest

import gpulab as gl
from gpulab.runtime.vulkan import adapters, hardware
from gpulab.runtime.vulkan import structures as vk
from tests.helpers import weaker_device

VENDORS = {name: number for number, name in hardware.VENDORS.items()}
MOLTENVK, MESA_INTEL, RADV, TURNIP = 14, 6, 3, 18


class Impostor:
    """The device at hand, with another's name and subgroups."""

    def __init__(self, vendor, driver, default, sizes, can_set):
        self.real, self.facts = gl.device_info().adapter, {"vendor": VENDORS[vendor], "type": 1}
        self.answers = {
            vk.DRIVER.type: [driver],
            vk.SUBGROUPS.type: [default],
            vk.SUBGROUP_SIZES.type: [*sizes, 32, 0x20 * can_set],
        }

    def describe(self):
        return self.real.describe() | self.facts

    def properties(self, structure):
        first = self.answers.get(structure, [])
        return first + self.real.properties(structure)[len(first) :]

    def __getattr__(self, name):
        return getattr(self.real, name)


@pytest.mark.parametrize(
    ("device", "size"),
    [
        (("Intel", MESA_INTEL, 32, (8, 32), True), 8),
        (("Intel", MESA_INTEL, 32, (16, 32), True), 16),
        (("AMD", RADV, 64, (32, 64), True), 32),
        (("AMD", RADV, 64, (64, 64), False), 64),
        (("Qualcomm", TURNIP, 128, (64, 128), True), 64),
        (("Apple", MOLTENVK, 32, (4, 32), False), 32),
        (("AMD", MOLTENVK, 64, (64, 64), False), None),
        (("Intel", MESA_INTEL, 32, (8, 32), False), None),
    ],
)
def test_subgroups_are_used_where_their_size_is_certain(device, size):
    info = adapters._describe(0, Impostor(*device))
    assert (info.subgroup_size if "subgroups" in info.features else None) == size
    assert info.sets_subgroup_size == device[-1]
    assert ("inner_timestamps" in info.features) == (device[1] != MOLTENVK)


@pytest.mark.parametrize(
    ("vendor", "model", "name", "cores"),
    [
        ("Intel", 0x9A49, "Intel(R) Iris(R) Xe Graphics", 6),
        ("Intel", 0x4680, "Intel(R) UHD Graphics 770", 2),
        ("Intel", 0x5917, "Intel(R) UHD Graphics 620", 3),
        ("Intel", 0x56A1, "Intel(R) Arc(TM) A750 Graphics", 28),
        ("Intel", 0x64A0, "Intel(R) Arc(TM) 140V GPU", 8),
        ("Intel", 0xE20B, "Intel(R) Arc(TM) B580 Graphics", 20),
        ("Intel", 0x0001, "Intel(R) Graphics", None),
        ("Apple", 0, "Apple M2 Max", 32),
        ("", 0, "Apple M1 (G13G A0)", 8),
        ("Qualcomm", 0, "Turnip Adreno (TM) 750", 6),
        ("Qualcomm", 0, "Qualcomm(R) Adreno(TM) X1-85 GPU", 6),
        ("Qualcomm", 0, "Adreno (TM) 618", 2),
    ],
)
def test_cores_follow_the_model(vendor, model, name, cores):
    assert hardware.cores_of_model(vendor, model, name) == cores


def test_matrices_with_a_side_below_eight_are_not_used():
    info = gl.device_info()
    features = info.features | {"cooperative_matrix", "subgroups", "memory_model", "float16", "storage16"}
    shapes = ("float16", 4, 16, 16), ("float16", 8, 8, 16), ("float16", 64, 64, 16)
    for offered, used in [(shapes, (8, 8, 16)), (shapes[::2], None)]:
        device = adapters.DeviceInfo(**vars(info) | {"features": features, "matrix_shapes": offered})
        assert device.matrix_shape("float16") == used


def test_a_matrix_shape_that_is_not_offered_is_named():
    with (
        pytest.raises(ValueError, match=r"offers matrices of .* not \(3, 3, 3\)"),
        weaker_device(matrix_shape=(3, 3, 3)),
    ):
        pass


def test_lavapipe_with_subgroups_of_16_multiplies_halves_and_long_integers():
    code = "import gpulab as gl; a = gl.ones(20, 24, dtype=gl.float16); print((a @ a.T).max().item())"
    code += "; from gpulab.doctor import wide; wide._integers(); assert gl.arange(9).tolist() == list(range(9))"
    variables = os.environ | {"LP_NATIVE_VECTOR_WIDTH": "512", "GPULAB_SELF_TEST": "0"}
    assert float(subprocess.check_output([sys.executable, "-c", code], env=variables)) == 24
