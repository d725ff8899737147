"""Find the fastest tiles for a network on this device, and remember them.

A network is FILE.py:NAME, where NAME is a module or a function or class that makes one with no arguments. Or it is one
of the benchmark's, such as cnn_mixed; with none given, those are all tuned.
"""

from __future__ import annotations

import argparse
import runpy
import sys
from pathlib import Path
from typing import Any

from gpulab.bench.case import GPULAB
from gpulab.bench.workloads import HEADLINE, WIDE
from gpulab.errors import type_name
from gpulab.kernels.network_tuning import tune
from gpulab.nn.module import Module
from gpulab.ops.random import randint, randn


def shape(text: str) -> tuple[int, ...]:
    return tuple(int(size) for size in text.split(","))


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("networks", nargs="*", metavar="NETWORK")
    add(
        "--input",
        type=shape,
        action="append",
        metavar="SHAPE",
        help="of a whole batch, as 128,3,32,32; one for each input",
    )
    add("--tokens", type=int, metavar="COUNT", help="the inputs are whole numbers below this")
    add("--autocast", action="store_true", help="in mixed precision")
    add("--no-backward", action="store_true", help="for inference: forward alone, in eval() mode")
    add("--seconds", type=float, default=120, help="for each network (default: %(default)s)")


def run(arguments: argparse.Namespace) -> int:
    workloads = {workload.name: workload for workload in HEADLINE + WIDE}
    for name in arguments.networks or [workload.name for workload in HEADLINE]:
        try:
            if workload := workloads.get(name):
                model, inputs, mixed = workload.build(GPULAB), workload.batch()[:1], workload.mixed
            else:
                model, inputs, mixed = _from_file(name, list(workloads)), _inputs(arguments), False
            model.train(not arguments.no_backward)
            options = {"autocast": mixed or arguments.autocast, "backward": not arguments.no_backward}
            print(f"{name}: {tune(model, *inputs, seconds=arguments.seconds, **options)}", flush=True)
        except (ValueError, TypeError, IndexError) as error:
            print(f"gpulab tune: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
            return 2
    return 0


def _from_file(name: str, built_in: list[str]) -> Module:
    file, _, variable = name.rpartition(":")
    if not Path(file).is_file():
        raise ValueError(f"{name} is neither FILE.py:NAME of a file that exists, nor one of {', '.join(built_in)}")
    sys.path.insert(0, str(Path(file).resolve().parent))  # as for a script
    if (found := runpy.run_path(file).get(variable)) is None:
        raise ValueError(f"{file} defines no {variable}")
    if not isinstance(model := found if isinstance(found, Module) or not callable(found) else found(), Module):
        raise TypeError(f"{name} gives a {type_name(model)}, not a module of gpulab")
    return model


def _inputs(arguments: argparse.Namespace) -> Any:
    if not arguments.input:
        raise ValueError("a network from a file needs --input, such as --input 128,3,32,32")
    return [randint(arguments.tokens, each) if arguments.tokens else randn(each) for each in arguments.input]
