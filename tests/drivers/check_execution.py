"""The op table on a second implementation of Vulkan, at other subgroup sizes, and as a GPU with few registers."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gpulab as gl

# Debian's Chromium brings SwiftShader.
SWIFTSHADER = Path(shutil.which("chromium") or "").parents[1] / "lib/chromium/vk_swiftshader_icd.json"
INFO = gl.device_info()
# The variables, and the name and subgroup size that they must give. Above 16, lavapipe's own shuffles are wrong.
WAYS = {
    "SwiftShader": ({"VK_DRIVER_FILES": str(SWIFTSHADER), "GPULAB_DEVICE": "SwiftShader"}, 4),
    "subgroups_of_4": ({"LP_NATIVE_VECTOR_WIDTH": "128", "GPULAB_DEVICE": "llvmpipe"}, 4),
    "subgroups_of_16": ({"LP_NATIVE_VECTOR_WIDTH": "512", "GPULAB_DEVICE": "llvmpipe"}, 16),
    "few_registers": ({"GPULAB_LIMITS": "kind=integrated,cores=6,registers=51"}, INFO.subgroup_size),
    **{
        f"own_subgroups_of_{size}": ({"GPULAB_LIMITS": f"subgroup_size={size}"}, size)
        for size in INFO.subgroup_sizes
        if size != INFO.subgroup_size
    },
}
REPORT = "import gpulab as gl; info = gl.device_info(); print(info.subgroup_size, 'subgroups' in info.features)"


@pytest.mark.parametrize("way", WAYS)
def test_the_op_table(way):
    variables, size = WAYS[way]
    options = {"env": os.environ | variables, "text": True}
    assert subprocess.check_output([sys.executable, "-c", REPORT], **options).split() == [str(size), "True"]
    rows = "test_fused or (test_half and not bfloat16)"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=line", "tests/ops/test_table.py", "-k", rows]
    ended = subprocess.run(command, capture_output=True, **options)
    print(way, ended.stdout.splitlines()[-1])
    assert ended.returncode == 0, ended.stdout[-5000:] + ended.stderr[:2000]
