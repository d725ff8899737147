"""Builds the one shim that Debian does not package, from as little of Mesa's source as it needs."""

import os
import subprocess
import sys

_SOURCES = {
    "intel/tools": "intel_noop_drm_shim",
    "intel/dev": "intel_device_info i915/intel_device_info intel_hwconfig",
    "drm-shim": "device drm_shim",
    "util": "anon_file bitscan futex hash_table os_misc ralloc set simple_mtx u_call_once u_debug vma",
    "c11/impl": "threads_posix time",
}
_HAS = (
    "ENDIAN_H FUNC_ATTRIBUTE_PACKED FUNC_ATTRIBUTE_VISIBILITY LINUX_FUTEX_H MEMFD_CREATE "
    "PROGRAM_INVOCATION_NAME PTHREAD SECURE_GETENV STRUCT_TIMESPEC"
)
_DEFINES = ["NDEBUG", "_GNU_SOURCE", "MAJOR_IN_SYSMACROS", "USE_GCC_ATOMIC_BUILTINS", 'PACKAGE_VERSION=""']
# The rest of Mesa, as far as those files refer to it.
_ABSENT = """
unsigned long intel_debug;
unsigned long intel_simd;
void mesa_log(void) {}
_Bool intel_device_info_from_json(void) { return 0; }
"""


def build_intel_shim(mesa, root, target):
    """`root` holds libdrm's headers and the Mako templates that Mesa's generators use."""
    devices = mesa / "src/intel/dev"
    generators = os.environ | {"PYTHONPATH": str(root / "usr/lib/python3/dist-packages")}
    for script in [
        ["gen_wa_helpers.py", "mesa_defs.json", "intel_wa.h", "intel_wa.c"],
        ["intel_device_info_gen_h.py", "intel_device_info_gen.h"],
    ]:
        subprocess.run([sys.executable, *script], cwd=devices, env=generators, check=True)
    (devices / "git_sha1.h").write_text('#define MESA_GIT_SHA1 ""\n')
    (devices / "absent.c").write_text(_ABSENT)
    # Newer drivers probe the kernel with an empty buffer, which this shim's heap refuses.
    heap = mesa / "src/drm-shim/device.c"
    heap.write_text(heap.read_text().replace("mem_heap, size,", "mem_heap, size + !size * shim_page_size,"))

    files = [mesa / "src" / folder / f"{name}.c" for folder, names in _SOURCES.items() for name in names.split()]
    folders = [
        mesa / "include",
        mesa / "src",
        devices.parent,
        devices,
        root / "usr/include",
        root / "usr/include/libdrm",
    ]
    options = ["-w", "-shared", "-fPIC", "-fvisibility=hidden", "-ffunction-sections", "-Wl,--gc-sections"]
    options += [f"-D{name}" for name in _DEFINES] + [f"-DHAVE_{name}" for name in _HAS.split()]
    options += [f"-I{folder}" for folder in folders]
    files += [devices / "intel_wa.c", devices / "absent.c"]
    subprocess.run(["gcc", *options, *files, "-ldl", "-lpthread", "-lm", "-o", target], check=True)
