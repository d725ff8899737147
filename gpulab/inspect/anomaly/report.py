"""What `detect_anomaly` found, as plain data that holds no tensor."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpulab import dtypes
from gpulab.inspect.anomaly.operands import Operand
from gpulab.inspect.anomaly.owners import all_owners, owner_at
from gpulab.inspect.anomaly.provenance import Link, provenance_of
from gpulab.inspect.anomaly.shaping import Work, earlier_in_known_shape, for_one_weight, in_known_shape
from gpulab.inspect.text import code_at, place_label
from gpulab.inspect.values.heatmaps import element, worst_index
from gpulab.inspect.values.statistics import number
from gpulab.runtime import device as runtime
from gpulab.runtime.compiler import shaders
from gpulab.runtime.compiler.codegen import assemble
from gpulab.runtime.compiler.dispatch import Call, make_node
from gpulab.runtime.compiler.expressions import Scalar, number_of
from gpulab.runtime.origin import Origin
from gpulab.tensors.tensor import Tensor

_HINTS = {
    ("log", "log1p"): "A logarithm is -inf at zero and NaN below. Clamp its argument, or use log_softmax or softplus.",
    ("sqrt", "rsqrt"): "A root needs an argument above zero. Clamp it to a small epsilon, or add one.",
    ("sqrt_grad", "rsqrt_grad"): "A root's slope is infinite at zero. Add a small epsilon inside the root.",
    ("div", "reciprocal", "divisor_grad", "log_grad"): "A divisor is zero, or nearly. Add a small epsilon to it.",
    ("exp", "expm1"): "exp overflows above 88.7, and above 11.1 in float16. Subtract the largest value first.",
    ("pow", "base_grad"): "A fractional power needs a base above zero.",
}
_PARTS = {"forward": "forward pass", "backward": "backward pass", "optimizer": "update", "transfer": "batch's loading"}
_HUGE = 1e15


@dataclass(frozen=True)
class Anomaly:
    """The first dispatch that made a NaN or an infinity.

    `op` is what the user called, of which it may be one part.
    `step` counts from 1, and `start` is the first that was watched. `glsl` is the code that computed the value, and
    `source` the complete shader. `example` is one bad element with its arguments, for an element-wise op. `trail`
    leads back from the inputs to what they were computed from.
    """

    name: str
    op: str
    step: int
    start: int
    origin: Origin
    code: str
    inputs: tuple[Operand, ...]
    output: Operand
    trail: tuple[Link, ...]
    example: str
    glsl: str
    source: str

    @property
    def phase(self) -> str:
        return self.origin.phase

    @property
    def layer(self) -> str:
        return self.origin.layer

    @property
    def line(self) -> str:
        return place_label(self.origin.file, self.origin.line)

    @property
    def label(self) -> str:
        return self.name if self.name.startswith(self.op) else f"{self.name} in {self.op}"

    @property
    def headline(self) -> str:
        made = " and ".join(self.output.statistics.alarms())
        verb = "passed on" if any(operand.statistics.nans for operand in self.inputs) else "made"
        where = f" of layer {self.layer}" if self.layer else ""
        return f"{self.label} {verb} {made} at step {self.step:,}, in the {_PARTS.get(self.phase, self.phase)}{where}"

    @property
    def hint(self) -> str:
        """The likely cause in plain words, if one stands out."""
        for operand in self.inputs:
            if operand.statistics.non_finite:
                kinds, place = " and ".join(operand.statistics.alarms()), operand.made_at
                held = f"Its operand {operand.label} already held {kinds}, first at {list(operand.worst.index)}"
                late = f" It may have been made before step {self.start:,}, where watching began: start earlier."
                return (
                    f"{held}{f'; that tensor comes from {place}' * bool(place)}.{late * (self.step == self.start > 1)}"
                )
        if hint := next((hint for names, hint in _HINTS.items() if self.name in names), None):
            return hint
        if self.output.statistics.dtype is dtypes.float16 and not self.output.statistics.nans:
            return "float16 ends at 65,504; bfloat16 reaches as far as float32."
        if any(max(-operand.statistics.minimum, operand.statistics.maximum) > _HUGE for operand in self.inputs):
            return "Its inputs had grown huge, as when training diverges. Lower the learning rate or clip gradients."
        return ""

    def __str__(self) -> str:
        lines = [self.headline, f"  {self.line}  {self.code}".rstrip()]
        lines += [f"  for example  {self.example}"] * bool(self.example)
        lines += [f"  in   {operand}" for operand in self.inputs] + [f"  out  {self.output}"]
        lines += [f"  from {link}" for link in self.trail]
        return "\n".join(lines + [f"  {self.hint}"] * bool(self.hint))

    __repr__ = __str__


class AnomalyError(FloatingPointError):
    """A dispatch made a NaN or an infinity under `detect_anomaly`. `report` is the `Anomaly`."""

    def __init__(self, report: Anomaly) -> None:
        super().__init__(report)
        self.report = report


def make_report(
    works: Sequence[Work], work: Work, step: int, start: int, inputs: dict[int, Tensor], position: int
) -> Anomaly:
    """`inputs` are by their position among the call's operands. The result that went wrong is at `position`."""
    call, buffers, origin = work.dispatch
    node = make_node(0, call, tuple(range(len(buffers))))
    *read, written = _operands(works, work, inputs, position)
    return Anomaly(
        call.name,
        "" if work.users_op is None else work.users_op.name,
        step,
        start,
        origin,
        code_at(*origin[:2]),
        tuple(read),
        written,
        provenance_of(works, work),
        _example(call, inputs, work.tensor(position)),
        _glsl(call),
        assemble(node, runtime.current().info, False).source,
    )


def _operands(works: Sequence[Work], work: Work, inputs: dict[int, Tensor], position: int) -> list[Operand]:
    """The inputs, and lastly the result."""
    owners, positions = all_owners(), [*inputs, position]
    tensors = [
        in_known_shape(works, work, i)
        if x.storage.buffer is work.tensor(i).storage.buffer
        else earlier_in_known_shape(works, work, i, x)
        for i, x in inputs.items()
    ]
    tensors.append(in_known_shape(works, work, position))
    found = [owner_at(owners, x) for x in tensors]
    names = [each.name if each and each.tensor.shape == x.shape else "" for each, x in zip(found, tensors, strict=True)]
    if work.dispatch.origin.phase == "optimizer" and (cut := for_one_weight(tensors, tensors[-1], owners)):
        parts, owner = cut
        weight = owner.name.removesuffix(".grad")  # the optimiser's state goes by its weight's name
        found = [owner_at(owners, part) for part in parts]
        names = [(own.name if own else weight) * (a is not b) for own, a, b in zip(found, parts, tensors, strict=True)]
        tensors = parts
    return [Operand.of(work.dispatch, *each) for each in zip(positions, tensors, names, strict=True)]


def _example(call: Call, inputs: dict[int, Tensor], output: Tensor) -> str:
    """The operands of an element-wise call all visit their elements in step, whatever their strides."""
    if call.function is None:
        return ""
    index = worst_index(output)
    visit = np.ravel_multi_index(index, output.shape) if index else 0
    arguments = []
    for position, argument in enumerate(call.operands[1:], 1):
        if (x := inputs.get(position)) is not None:
            arguments.append(number(element(x, tuple(map(int, np.unravel_index(visit, x.shape)))).value, 7))
        else:
            arguments.append(number(number_of(argument), 7) if isinstance(argument, Scalar) else "index")
    return f"{call.name}({', '.join(arguments)}) = {number(element(output, index).value)}"


def _glsl(call: Call) -> str:
    if call.function in shaders.function_files():
        text = shaders.read(shaders.function_files()[call.function])
        definition = rf"^(?://.*\n)*\w+ op_{call.function}\((?:.*\{{.*\}}.*$|(?s:.*?)^\}})"
        return "\n".join(re.findall(definition, text, re.MULTILINE))
    built_in = call.shader.has_accessors and call.shader.name in shaders.names()
    return shaders.read(f"{call.shader.name}.comp") if built_in else call.shader.text
