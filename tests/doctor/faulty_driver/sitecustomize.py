"""With this folder on PYTHONPATH, every process has a driver with the faults that PLANTED names."""

import faulthandler
import os
import re
import signal
import sys
import time

from gpulab.doctor import quick, wide
from gpulab.runtime import _native

PLANTED = os.environ["PLANTED"].split()
# What a fault needs in a shader to strike, and what it then rewrites.
MISCOMPILED = {
    "nan": ("#define HAS_PRESERVE_NAN 1", r"(bool is_nan\(float x\) {)", r"\1 return false;"),
    "truncation": (
        "",
        r"f16vec2\(v\)",
        "f16vec2(uintBitsToFloat(floatBitsToUint(clamp(v, -65504, 65504)) & ~0x1FFFu))",
    ),
    "shuffles": ("", r"subgroupShuffleXor\((\w+), gap\)", r"subgroupShuffleXor(\1, gap & 3)"),
    "matrices": (
        "",
        r"coopMatMulAdd\((\S+), (\S+), accumulators\[i\]\[j\]\)",
        r"coopMatMulAdd(\1, \2, MatrixSum(0.0))",
    ),
    "stores": ("", r"= uint16_t\(", "= uint16_t(1 + "),
}
compile_glsl, dump_traceback_later = _native.compile_glsl, faulthandler.dump_traceback_later


def compile_faultily(source, lines=False):
    if "#define COOPERATIVE_MATRIX 1" in source:
        if "crash" in PLANTED:
            os.kill(os.getpid(), signal.SIGSEGV)
        if "killed" in PLANTED:
            os.kill(os.getpid(), signal.SIGKILL)
        if "hang" in PLANTED:
            dump_traceback_later(0.01, exit=True)  # in place of the long wait that the check has set
            time.sleep(60)
    if "refusal" in PLANTED and '"sort/runs.comp"' in source:
        raise ValueError(f"cannot write '{os.environ['XDG_CACHE_HOME']}/a shader'")
    for needed, pattern, replacement in (MISCOMPILED[name] for name in PLANTED if name in MISCOMPILED):
        source = re.sub(pattern, replacement, source) if needed in source else source
    return compile_glsl(source, lines)


_native.compile_glsl = compile_faultily
sys.modules["torch"] = None
wide.WIDE[:] = [check for check in wide.WIDE if check.name in ("16-bit stores", "sorting and indexing")]
if "ONLY_CHECK" in os.environ:
    quick.QUICK[:] = [check for check in quick.QUICK if check.name == os.environ["ONLY_CHECK"]]
if "gpulab.doctor" in sys.orig_argv:
    with open(os.environ["STARTS"], "a") as starts:
        starts.write("x")
