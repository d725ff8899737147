"""The process in which checks run. `gpulab.runtime.self_test` starts it, and reads what it prints."""

from __future__ import annotations

import faulthandler
import json
import sys
import time
from typing import Any

import gpulab as gl
from gpulab.doctor.quick import QUICK
from gpulab.doctor.wide import WIDE
from gpulab.runtime.self_test import TAG

_HUNG_SECONDS = 90


def say(**message: Any) -> None:
    print(TAG + json.dumps(message), flush=True)
    faulthandler.dump_traceback_later(_HUNG_SECONDS, exit=True)  # it needs no help from a thread that is stuck


def main(job: dict[str, Any]) -> None:
    say()
    try:
        info = gl.use_device(job["index"], without=job["without"], subgroup_size=job["subgroup_size"])
    except gl.DeviceError as error:
        return say(obstacle=str(error))
    if info.name != job["name"]:
        return say(obstacle=f"a new process finds {info.name} in its place")
    for check in QUICK + WIDE * job["wide"]:
        suspects = [feature for feature in check.suspects if feature in info.features]
        if check.name in job["done"] or not (job["wide"] or suspects or check.name == job["retried"]):
            continue
        say(check=check.name, suspects=suspects)
        started, error_text = time.perf_counter(), None
        try:
            check.run()
        except gl.OutOfMemoryError as error:
            return say(obstacle=str(error))
        except Exception as error:
            error_text = str(error) if isinstance(error, AssertionError) else f"{type(error).__name__}: {error}"
        say(check=check.name, suspects=suspects, seconds=time.perf_counter() - started, error=error_text)
        if error_text is not None:
            return None  # the device may be lost
    return say(finished=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
