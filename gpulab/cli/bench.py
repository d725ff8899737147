"""Time gpulab on this device, beside PyTorch if that is installed.

Each result is checked before it is timed. A ratio above 1 means that gpulab is better.
"""

from __future__ import annotations

import argparse
import dataclasses
import importlib.util
import json
import statistics
import sys
from pathlib import Path

from gpulab.inspect.text import ABSENT, device_label
from gpulab.runtime.device import device_info

_NO_PEER = "No peer: PyTorch is not installed, or was left out"
_LINE = "{:<52} {:>10} {:>10} {:<9} {:>6} {:>9}  {}"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="suites or benchmarks (default: training; on a CPU, training/mlp)")
    add("--list", action="store_true", help="print the names")
    add("--no-peer", action="store_true", help="leave PyTorch out")
    add("--json", type=Path, metavar="FILE", help="also write the rows there")


def run(arguments: argparse.Namespace) -> int:
    from gpulab.bench.suites import Benchmark, benchmarks

    known = benchmarks()
    if arguments.list:
        print("\n".join(known))
        return 0
    chosen: dict[str, Benchmark] = {}
    for wanted in arguments.names or ["training/mlp" if device_info().is_software else "training"]:
        matches = {name: each for name, each in known.items() if f"{name}/".startswith(f"{wanted}/")}
        if not matches:
            print(f"gpulab bench: nothing is named {wanted!r}; --list shows the names", file=sys.stderr)
            return 2
        chosen |= matches
    has_peer = not arguments.no_peer and importlib.util.find_spec("torch")
    peer = importlib.import_module("gpulab.bench.torch_peer") if has_peer else None
    setting = {
        "device": device_label(device_info()),
        "driver": device_info().driver,
        "peer": peer.describe() if peer else _NO_PEER,
    }
    print(*setting.values(), sep="\n", end="\n\n")
    print(_LINE.format("", "gpulab", "peer", "", "ratio", "of limit", "").rstrip())

    rows = []
    for benchmark in chosen.values():
        for row in benchmark(peer):
            rows.append(row)
            ratio, share = row.ratio and f"{row.ratio:.2f}", row.limit and f"{row.ours / row.limit:.0%}"
            cells = row.name, _figure(row.ours), _figure(row.peer), row.unit, ratio or ABSENT, share or "", row.note
            print(_LINE.format(*cells).rstrip(), flush=True)
            if arguments.json:
                record = {"version": 1, **setting, "rows": [dataclasses.asdict(each) for each in rows]}
                arguments.json.write_text(json.dumps(record, indent=1), encoding="utf-8")
    if len(ratios := [row.ratio for row in rows if row.headline and row.ratio]) > 1:
        print(f"\nGeometric mean of {len(ratios)} training steps: {statistics.geometric_mean(ratios):.2f}")
    return 0


def _figure(value: float | None) -> str:
    return ABSENT if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
