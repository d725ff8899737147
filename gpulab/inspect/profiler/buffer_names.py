"""What a dispatch's buffers are to the user: `weight` or `input gradient`, where the GLSL has `b` or `blocks_2`."""

from __future__ import annotations

import re

from gpulab.runtime.compiler.accessors import Binding
from gpulab.runtime.compiler.dispatch import ELEMENTWISE
from gpulab.runtime.compiler.plan import Step

# The shaders' short names for their operands. Those that are missing here are words already.
_OPERANDS = {
    **dict.fromkeys(("g", "dy", "out_grad", "blocks", "pixels"), "output gradient"),
    **dict.fromkeys(("a", "w", "u", "table"), "weight"),
    **{"x": "input", "y": "output", "dx": "input gradient", "row_sums": "bias gradient", "rstds": "inverse deviations"},
    **{"q": "queries", "k": "keys", "v": "values", "fault": "fault word", "faults": "fault word"},
    **{"q_grad": "query gradient", "k_grad": "key gradient", "v_grad": "value gradient"},
    **dict.fromkeys(("part_counts", "part_firsts", "part_seconds"), "partial sums for a norm"),
}
_RESULTS = ("y", "c", "o", "result", "blocks", "pixels", "vectors")
# The left and the right factor of a matmul, by the end of the dispatch's name.
_FACTORS = {
    "linear": ("input", "weight"),
    "linear_grad_input": ("output gradient", "weight"),
    "linear_grad_weight": ("output gradient", "input"),
    "conv": ("weight", "input"),
    "conv_grad_input": ("weight", "output gradient"),
    "conv_grad_weight": ("output gradient", "input"),
    "matmul_grad_a": ("output gradient", "right matrix"),
    "matmul_grad_b": ("left matrix", "output gradient"),
}
_GRADIENT_OF = re.compile(r"_grad_(weight|bias|input)")


def role(step: Step, binding: Binding) -> str | None:
    """The part that a buffer plays in the dispatch's own op. None for one that is read, if that does not show."""
    operand = _operand(binding)
    siblings = [other for other in step.assembly.bindings if _operand(other) == operand]
    if binding.writes:
        is_last = binding is [other for other in siblings if other.writes][-1]
        return _written(step, operand) if is_last else "intermediate result"
    if any(other.writes for other in siblings):  # an operand of the epilogue, where a bias comes first
        return "bias" if binding is siblings[0] and "bias" in step.fused and step.shader != ELEMENTWISE else None
    return _read(step, operand) if len(siblings) == 1 and not is_general(step) else None


def is_general(step: Step) -> bool:
    """Whether its shader serves any op, and so may do only a piece of a layer's work."""
    return step.shader == ELEMENTWISE or step.shader.startswith("reduce/")


def _operand(binding: Binding) -> str:
    return re.sub(r"_\d+$", "", binding.name)


def _written(step: Step, operand: str) -> str:
    if operand not in _RESULTS:
        return _in_words(operand)
    if of := _GRADIENT_OF.search(step.name):
        return f"{of[1]} gradient"
    return "gradient" if "_grad" in step.name or step.name == "accumulate" else "output"


def _read(step: Step, operand: str) -> str | None:
    op = re.sub(r"^conv\dd", "conv", step.name)
    if step.shader.startswith("conv/") and operand in ("a", "x"):
        return _FACTORS[op][operand == "x"] if op in _FACTORS else None
    if step.shader.startswith("matmul/") and operand in ("a", "b"):
        factors, transposed = _FACTORS.get(op, ("left matrix", "right matrix")), _is_transposed(step)
        return None if transposed is None else factors[(operand == "b") != transposed]
    return _in_words(operand)


def _is_transposed(step: Step) -> bool | None:
    """Whether a matmul with few columns runs as its transpose, so that its factors change places. None if unknown."""
    if step.shader != "matmul/gemv":
        return False
    epilogue = [binding for binding in step.assembly.bindings if _operand(binding) == "c"]
    first, result = epilogue[0], epilogue[-1]
    if 1 not in result.sizes[-2:]:
        return result.view.dims[-1][1] != 1
    # A single row lies as a single column does, but its bias has more than one value.
    return not first.view.is_contiguous if "bias" in step.fused and result.view.count > 1 else None


def _in_words(operand: str) -> str:
    return _OPERANDS.get(operand, operand.replace("_", " "))
