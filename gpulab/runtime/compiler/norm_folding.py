"""Folds an RMS norm into the matmul that reads it, which saves two of a decoding block's seven barriers.

A shader says `#pragma fusion norm(...)` if it is one, and `#pragma fusion takes_rms_norm(...)` if it can normalise the
rows of an input itself. The norm's own dispatch stays, beside the matmul, only if something else needs its results.
"""

from __future__ import annotations

from gpulab.runtime.compiler.dispatch import Node, Store
from gpulab.runtime.compiler.expressions import Apply, Result, as_kind, loads, scalar
from gpulab.runtime.compiler.hazards import Hazards
from gpulab.runtime.compiler.views import View, regroup


def fold_norm(node: Node, hazards: Hazards, on_host: set[int], max_views: int) -> None:
    own = node.players("takes_rms_norm")
    if not own.get("enabled"):
        return
    view = own["input"].load
    if not isinstance(view, View) or not (writers := hazards.writers(view)):
        return
    norm = writers[-1].node
    theirs = norm.players("norm")
    if not theirs or theirs["centred"] or theirs["result"].sizes[-1] != own["input"].sizes[-1]:
        return
    if writers[-1].port is not theirs["result"] or writers[-1].store != Store(view, Result("float")):
        return
    x, residual, weight = (theirs[role].load for role in ("input", "residual", "weight"))
    assert x is not None and weight is not None
    x = x if residual is None else Apply("add", (as_kind(x, "float"), as_kind(residual, "float")), "float")
    for load in (inputs := loads([x, weight])):
        changed = any(write.position >= norm.sources[0] for write in hazards.writers(load))
        if changed or load.buffer in on_host or any(load.overlaps(write) for write in node.writes()):
            return
    reachable = all(regroup(load.dims, own["input"].sizes) is not None for load in loads([x]))
    if reachable and len({*inputs, *node.reads(), *node.writes()}) <= max_views:
        own["input"].load, own["weight"].load, own["eps"].load = x, weight, scalar(theirs["eps"], "float")
        node.sources += [source for source in norm.sources if source not in node.sources]
