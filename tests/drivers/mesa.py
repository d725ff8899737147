"""Runs Python on Mesa's drivers for GPUs that are not here. They report true limits and compile; they execute nothing.

    python -m tests.drivers.mesa DEVICE ARGUMENT...

The drivers come from Debian's unstable release, with the C library that they need, and stay in the user's cache folder.
Each runs over a "shim", a preloaded library that stands in for the kernel's driver.
"""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import filelock
import platformdirs

from tests.drivers.intel_shim import build_intel_shim
from tools.debian import Archive

FOLDER = platformdirs.user_cache_path("gpulab-drivers")
ROOT = FOLDER / "unpacked"
LIBRARIES = ROOT / "usr/lib/x86_64-linux-gnu"
_SHIM_SOURCES = "bookworm-backports"  # a fixed release, because the Intel shim's files are named one by one

# Mesa's driver, its shim, and the setting that picks the model.
DEVICES = {
    "navi31": ("radeon", "amdgpu", {"AMDGPU_GPU_ID": "navi31"}),
    "gfx1201": ("radeon", "amdgpu", {"AMDGPU_GPU_ID": "gfx1201"}),
    "navi21": ("radeon", "amdgpu", {"AMDGPU_GPU_ID": "navi21"}),
    "renoir": ("radeon", "amdgpu", {"AMDGPU_GPU_ID": "renoir"}),
    "tgl": ("intel", "intel", {"INTEL_STUB_GPU_PLATFORM": "tgl"}),
    "dg2": ("intel", "intel", {"INTEL_STUB_GPU_PLATFORM": "dg2"}),
    "lnl": ("intel", "intel", {"INTEL_STUB_GPU_PLATFORM": "lnl"}),
    "turing": ("nouveau", "nouveau", {"NOUVEAU_CHIPSET": "164"}),
    "adreno": ("freedreno", "freedreno", {"FD_GPU_ID": "750"}),
    "m1": ("asahi", "asahi", {}),
}


@functools.cache
def set_up():
    FOLDER.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(FOLDER / "lock"):
        if (FOLDER / "ready").exists():
            return
        archive = Archive(FOLDER, "sid", sources=_SHIM_SOURCES)
        archive.unpack("mesa-vulkan-drivers", "mesa-drm-shim", "spirv-cross")
        archive.unpack("libdrm-dev", "python3-mako", dependencies=False)
        build_intel_shim(archive.source("mesa"), ROOT, LIBRARIES / "libintel_noop_drm_shim.so")
        for driver, _, _ in DEVICES.values():
            entry = {"library_path": str(LIBRARIES / f"libvulkan_{driver}.so"), "api_version": "1.4.0"}
            (FOLDER / f"{driver}.json").write_text(json.dumps({"file_format_version": "1.0.0", "ICD": entry}))
        (FOLDER / "ready").touch()


def unpacked_command(program, *preloaded):
    """The start of a command that runs a program on the unpacked libraries."""
    set_up()
    preload = ["--preload", " ".join(str(LIBRARIES / name) for name in preloaded)] if preloaded else []
    return [LIBRARIES / "ld-linux-x86-64.so.2", "--library-path", LIBRARIES, *preload, program]


def run_python(device, arguments, **options):
    driver, shim, model = DEVICES[device]
    # Python's environment has older copies of the last four, which would otherwise be found first.
    libraries = f"lib{shim}_noop_drm_shim.so", "libdrm.so.2", "libdrm_amdgpu.so.1", "libstdc++.so.6", "libgcc_s.so.1"
    command = unpacked_command(Path(sys.executable).resolve(), *libraries)
    variables = {
        "VK_DRIVER_FILES": str(FOLDER / f"{driver}.json"),
        "MESA_SHADER_CACHE_DISABLE": "true",
        "GPULAB_SELF_TEST": "0",
        "GPULAB_WITHOUT": "timestamps",  # the driver would wait for ever for one to be written
        "PYTHONHOME": sys.base_prefix,
    }
    return subprocess.run([*command, *arguments], env=os.environ | model | variables, **options)


if __name__ == "__main__":
    sys.exit(run_python(sys.argv[1], sys.argv[2:]).returncode)
