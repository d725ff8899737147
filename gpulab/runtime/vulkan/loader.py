"""Where each system keeps Vulkan's loader, and what to install if there is none."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import NamedTuple


class _System(NamedTuple):
    loader: str
    folders: tuple[str, ...]  # that may hold it, and that the system does not search
    help: str


_SYSTEMS = {
    "linux": _System(
        "libvulkan.so.1",
        (),
        "Install your GPU's Vulkan driver, or Mesa's lavapipe to run on the CPU:\n"
        "  Debian, Ubuntu:  apt install libvulkan1 mesa-vulkan-drivers\n"
        "  Fedora:          dnf install vulkan-loader mesa-vulkan-drivers\n"
        "  conda:           conda install -c conda-forge libvulkan-loader mesa-lavapipe",
    ),
    "darwin": _System(
        "libvulkan.1.dylib",
        ("$VULKAN_SDK/lib", "/opt/homebrew/lib", "/usr/local/lib"),
        "Install MoltenVK, which runs Vulkan on Metal, and Vulkan's loader:\n"
        "  Homebrew:  brew install molten-vk vulkan-loader\n"
        "  conda:     conda install -c conda-forge moltenvk libvulkan-loader",
    ),
    "win32": _System(
        "vulkan-1.dll",
        (),
        "Install the newest graphics driver from your GPU's maker (AMD, Intel or NVIDIA). It includes Vulkan.",
    ),
}


def install_help() -> str:
    return _system().help


def prepare_loader() -> str:
    """The library to open. It is pointed at a conda environment's drivers and layers, which it would not find."""
    prefix, system = Path(sys.prefix), _system()
    for variable, folder in [("VK_ADD_DRIVER_FILES", "icd.d"), ("VK_ADD_LAYER_PATH", "explicit_layer.d")]:
        path = prefix / "share" / "vulkan" / folder
        known = [entry for entry in os.environ.get(variable, "").split(os.pathsep) if entry]
        if path.is_dir() and str(path) not in known:
            os.environ[variable] = os.pathsep.join([*known, str(path)])
    folders = [prefix / "lib", *(Path(os.path.expandvars(folder)) for folder in system.folders)]
    places = (folder / system.loader for folder in folders)
    return next((str(place) for place in places if place.is_file()), system.loader)


def _system() -> _System:
    return _SYSTEMS.get(sys.platform, _SYSTEMS["linux"])
