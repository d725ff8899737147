"""Folds an RMS norm into the product that reads it, which saves two of a decoding block's seven barriers.

A shader with the define TAKES_NORM has the slots `norm_weight` and `norm_eps`, and then normalises the rows of `a`
itself. The norm's own dispatch stays, beside the product, only if something else needs one of its results.
"""

from __future__ import annotations

from gpulab.runtime.compiler.dispatch import Node, Store
from gpulab.runtime.compiler.expressions import Apply, Result, as_kind, loads, scalar
from gpulab.runtime.compiler.hazards import Hazards
from gpulab.runtime.compiler.views import View, regroup


def fold_norm(node: Node, hazards: Hazards, on_host: set[int], max_views: int) -> None:
    if ("TAKES_NORM", True) not in node.call.values or not node.call.shader.built_in:
        return
    own = {port.slot.name: port for port in node.ports}
    view = own["a"].load
    if not isinstance(view, View) or not (writers := hazards.writers(view)):
        return
    norm = writers[-1].node
    settings, theirs = dict(norm.call.values), {port.slot.name: port for port in norm.ports}
    is_built_in = norm.call.shader.name == "norm/norm" and norm.call.shader.built_in
    if not is_built_in or settings["CENTRED"] or settings["size"] != own["a"].sizes[-1]:
        return
    if writers[-1].port is not theirs["y"] or writers[-1].store != Store(view, Result("float")):
        return
    x, residual, weight = (theirs[name].load for name in ("x", "residual", "weight"))
    assert x is not None and weight is not None
    x = x if residual is None else Apply("add", (as_kind(x, "float"), as_kind(residual, "float")), "float")
    for load in (inputs := loads([x, weight])):
        changed = any(write.position >= norm.sources[0] for write in hazards.writers(load))
        if changed or load.buffer in on_host or any(load.overlaps(write) for write in node.writes()):
            return
    reachable = all(regroup(load.dims, own["a"].sizes) is not None for load in loads([x]))
    if reachable and len({*inputs, *node.reads(), *node.writes()}) <= max_views:
        own["a"].load, own["norm_weight"].load, own["norm_eps"].load = x, weight, scalar(settings["eps"], "float")
        node.sources += [source for source in norm.sources if source not in node.sources]
