"""List the Vulkan devices, with the limits and kernel paths of the current one."""

from __future__ import annotations

import argparse

from gpulab.inspect.devices import device_report
from gpulab.runtime.device import use_device


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("device", nargs="?", help="describe this one instead: an index, or part of a name")


def run(arguments: argparse.Namespace) -> None:
    use_device(arguments.device)
    print(device_report())
