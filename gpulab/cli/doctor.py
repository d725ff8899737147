"""Check a device and its driver against NumPy, and print a report to paste into a bug report.

A fast path that fails is switched off for this device and driver, until a later run finds that it passes.
The exit status is 1 if a check fails whatever is switched off.
"""

from __future__ import annotations

import argparse
import sys

from gpulab.doctor.report import outcome, report
from gpulab.inspect.devices import device_report
from gpulab.runtime import device as runtime
from gpulab.runtime import self_test


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("device", nargs="?", help="check this one: an index, or part of a name")
    parser.add_argument("--quick", action="store_true", help="only repeat the self-test, which takes about a second")


def run(arguments: argparse.Namespace) -> int:
    def show_progress(finding: self_test.Finding) -> None:
        if sys.stderr.isatty():
            print(f"{finding.check}: {outcome(finding)}", file=sys.stderr)

    # The device stays closed in this process, so the report comes even if the driver crashes.
    findings = self_test.examine(runtime.as_offered(arguments.device), not arguments.quick, show_progress)
    print(report(device_report(runtime.as_used(arguments.device)), findings))
    return int(any(each.error and not each.mended_by for each in findings))
