"""`%gpulab devices`."""

from __future__ import annotations

import argparse
from typing import Any

from gpulab.inspect.devices import COLUMNS, device_report
from gpulab.notebook.html import theme
from gpulab.notebook.magics.commands import Command
from gpulab.notebook.views.layer_table import layer_table


def show_devices(arguments: argparse.Namespace, cell: str | None, shell: Any) -> None:
    report = device_report()
    rows = [[theme.dot(theme.GREEN, "in use") if mark else "", *rest] for mark, *rest in report.rows]
    paths = [[work, theme.dot(theme.ORANGE if lack else theme.GREEN, path), lack] for work, path, lack in report.paths]
    view = theme.panel(
        theme.heading("Devices", "best first; gl.use_device(name_or_index) chooses another"),
        layer_table(COLUMNS, rows, (), [name for _, _, name, *_ in report.rows]),
        theme.heading("Limits", report.current.name),
        theme.tiles(report.limits),
        theme.heading("Kernel paths"),
        layer_table(("work", "path", "a better one needs"), paths, (), [path.lacking for path in report.paths]),
        theme.note(f"Features: {', '.join(sorted(report.current.features))}"),
        *(theme.note(f"Missing {line}", kind="warning") for line in report.missing()),
    )
    theme.show(view, text=str(report))


COMMANDS = [Command("devices", "the devices, their limits, and the kernel paths in use", show_devices)]
