"""Plans the benchmark's networks for the current device, compiles their pipelines, and prints a line of JSON for each.

python -m tests.drivers.mesa DEVICE -m tests.drivers.compiling [--sample] [--shader TEXT] [NETWORK ...]
"""

import argparse
import contextlib
import hashlib
import json
import re
import time

import numpy as np

import gpulab as gl
from gpulab.ops.attention import layout
from gpulab.runtime import device as runtime
from gpulab.runtime.vulkan.pipelines import compile_glsl
from tests.drivers.mesa import FOLDER
from tests.drivers.networks import greedy, networks, pipelines_of

MOST_SECONDS = 2
# What the drivers call the registers that they spill, and the memory that holds those and any array indexed by data.
SPILLS = {"Spills", "Spilled VGPRs", "Spills to memory", "STP Count"}
SCRATCH = {"Scratch Memory Size", "Scratch size", "SLM size", "Scratch"}
SHAPING = r"#define (THREADS|(?:TILE|THREAD|SUBGROUP)_[MNK]|SLICES|STAGES|PADDED_DIM|CACHED|VECTORS|BLOCK) (\w+)"


def describe(wanted):
    return " ".join([wanted.shader.name, *map("=".join, dict(re.findall(SHAPING, wanted.assembly.source)).items())])


def known_layout(vendor):
    """Nothing executes, so the device cannot be asked. A sum and an operand lie alike on NVIDIA, and on no other."""
    lane, element = np.indices((32, 8))
    places = 16 * (lane // 4 + element // 2 % 2 * 8) + lane % 4 * 2 + element % 2 + element // 4 * 8
    return places, places if vendor == "NVIDIA" else places[::-1]


def measure(wanted):
    """The driver's share of the CPU time, and the spills."""
    compile_glsl(wanted.assembly.source)
    started = time.process_time()
    (pipeline,) = runtime.current().stream.pipelines.get([wanted])
    seconds, counts = time.process_time() - started, pipeline.statistics()
    (spills,) = (counts[name] for name in SPILLS & counts.keys())
    return {"seconds": round(seconds, 2), "spills": spills, "scratch": sum(counts.get(name, 0) for name in SCRATCH)}


def passes(result):
    """A network must not use scratch memory at all. A rare op may keep a small table there."""
    has_table = result["scratch"] <= 512 and result.get("network", "").startswith("op/")
    return not result["spills"] and (has_table or not result["scratch"]) and result["seconds"] <= MOST_SECONDS


def remembered_measure(wanted, info):
    """What has passed with this driver is not compiled again."""
    path = (
        FOLDER / "passed" / hashlib.sha256(f"{info.name} {info.driver} {wanted.assembly.source}".encode()).hexdigest()
    )
    with contextlib.suppress(FileNotFoundError, ValueError):
        return json.loads(path.read_text())
    result = measure(wanted)
    if passes(result):
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(result))
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NETWORK")
    parser.add_argument("--sample", action="store_true", help="only the longest source of each shader and tile")
    parser.add_argument("--shader", default="", help="only those whose description matches")
    arguments, info = parser.parse_args(), gl.device_info()
    runtime.current().stream.pipelines.with_statistics = True
    layout.probe = lambda dtype: known_layout(info.vendor)
    found = {}
    for name in reversed(arguments.names or networks()):  # so that what a network shares with an op is the network's
        try:
            needed = pipelines_of(greedy if name == "greedy" else networks()[name])
        except gl.LimitError as error:
            if not name.startswith("op/"):
                raise
            print(f"{name} is too large for this device: {error}")
            continue
        found |= {each.assembly.source: (name, each) for each in needed if re.search(arguments.shader, describe(each))}
    chosen = [found[source] for source in sorted(found, key=len)]
    if arguments.sample:
        chosen = {describe(wanted): (name, wanted) for name, wanted in chosen}.values()
    for name, wanted in sorted(chosen, key=lambda each: describe(each[1])):
        print(
            json.dumps({"pipeline": describe(wanted), "network": name} | remembered_measure(wanted, info)), flush=True
        )


if __name__ == "__main__":
    main()
