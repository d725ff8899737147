"""`gl.differentiable`: a forward kernel and its backward kernels as one op."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gpulab.errors import ShaderError
from gpulab.graph import needs_gradient, record
from gpulab.kernels.arguments import describe
from gpulab.kernels.kernel import Kernel, Launch
from gpulab.kernels.layers import KernelLayer, layer_class
from gpulab.ops.creation import zeros
from gpulab.tensors.tensor import Shape, Tensor

GRAD = "grad_"


class KernelOp:
    """Called like its forward kernel, and has gradients. See `differentiable`."""

    def __init__(self, forward: Kernel, backwards: tuple[Kernel, ...]) -> None:
        self.name = self.__name__ = forward.name
        self.forward, self.backwards = forward, backwards
        self._snapshots: list[Kernel] = []
        self.paired()

    @property
    def inputs(self) -> list[str]:
        return [name for name in self.forward.roles if name not in self.outputs]

    @property
    def outputs(self) -> list[str]:
        return self.forward.written

    @property
    def differentiated(self) -> list[str]:
        """The inputs that have gradients."""
        return [name for name in self.inputs if any(GRAD + name in kernel.written for kernel in self.backwards)]

    def paired(self) -> list[Kernel]:
        """Its kernels as they are now, forward first. Raises if edits have left them unfit for each other."""
        kernels = [self.forward, *self.backwards]
        if [id(each.declared) for each in kernels] != [id(each.declared) for each in self._snapshots]:
            self._refuse_unfit()
            self._snapshots = [kernel.snapshot() for kernel in kernels]
        return self._snapshots

    def specialise(self, **constants: Any) -> KernelOp:
        """The same op with other values for some of its forward kernel's `constants`."""
        return KernelOp(self.forward.specialise(**constants), self.backwards)

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        forward, *backwards = self.paired()  # snapshots, so that an edit before backward cannot mix two versions
        given = forward.bind(positional, named)
        if taken := given.keys() & set(self.outputs):
            raise ShaderError(f"{self.name}: makes {taken.pop()} itself, so it cannot be given")
        launch = forward.prepare(given)
        tensors, names = launch.tensors, self.inputs
        wanted = {GRAD + name for name in names if needs_gradient(tensors[name])}
        if missing := sorted(wanted - {GRAD + name for name in self.differentiated}):
            raise ShaderError(
                f"{self.name}: {missing[0].removeprefix(GRAD)} requires a gradient, but no backward kernel has the "
                f"output {missing[0]}; add it, or detach() the input"
            )
        launch.run()
        needed = {each: self.handed_on(given, launch, each) for each in backwards if wanted.intersection(each.written)}
        kept = [name for name in tensors if any(name in kernel.roles for kernel in needed)]
        layouts = {name: (x.shape, x.dtype) for name, x in tensors.items()}
        outputs = self.outputs

        def backward(*arrived: Any) -> list[Tensor | None]:
            known = dict(zip(kept, arrived[len(outputs) :], strict=True))
            for name, gradient in zip(outputs, arrived, strict=False):
                known[GRAD + name] = zeros(layouts[name][0], dtype=layouts[name][1]) if gradient is None else gradient
            found: dict[str, Tensor] = {}
            for kernel, numbers in needed.items():
                run = kernel.prepare(self.arguments_for(kernel, known, numbers))
                run.run()
                found |= {name: run.tensors[name] for name in kernel.written}
            return [
                self._fitted(name, found[GRAD + name], layouts[name][0]) if GRAD + name in wanted else None
                for name in names
            ]

        results = forward.results(launch, given)
        record(self.name, results, [tensors[name] for name in names], backward, [tensors[name] for name in kept])
        return results[0] if len(results) == 1 else tuple(results)

    def layer(self, **parameters: Any) -> type[KernelLayer]:
        """A layer class for this op, which `%%gpulab block` cells can use: `Snake = snake.layer(alpha=1.0)`.

        Each keyword names an input that the layer learns, with its first value: a number, or a function of its shape
        such as `gl.randn`. The class takes its input's width, if their shapes depend on it, then any other of their
        sizes, and the kernel's constants by name.
        """
        return layer_class(self, parameters)

    def handed_on(self, given: Mapping[str, Any], launch: Launch, kernel: Kernel) -> dict[str, Any]:
        """The sizes and constants that a backward kernel gets of a forward call."""
        # A #define may be part of the formula. Only those that were tuned, or size the workgroup, are forward's own.
        asked = [name for name in [*given, *self.forward.fixed] if not name.startswith("local_size")]
        names = [*kernel.pushed, *(name for name in asked if name in kernel.constants)]
        return {name: launch.values[name] for name in names if name in launch.values}

    @staticmethod
    def arguments_for(kernel: Kernel, tensors: Mapping[str, Tensor], numbers: dict[str, Any]) -> dict[str, Any]:
        """A backward kernel's arguments: those of the tensors that it reads, zeros to add to, and the numbers."""
        given = {name: x for name, x in tensors.items() if kernel.roles.get(name) == "input"}
        for name, role in kernel.roles.items():
            if role == "inout":
                operand = kernel.declared.operands[name]
                given[name] = zeros([dim(kernel.constants | numbers) for dim in operand.dims], dtype=operand.dtype)
        return given | numbers

    def as_code(self) -> str:
        """An expression that makes this op again."""
        return f"gl.differentiable({', '.join(kernel.as_code() for kernel in self.paired())})"

    def _refuse_unfit(self) -> None:
        forward, backwards = self.forward, self.backwards
        for kernel in (forward, *backwards):
            if undeclared := [name for name in kernel.roles if name not in kernel.declared.operands]:
                raise ShaderError(
                    f"{kernel.name}: to be paired it must declare {undeclared[0]} with its shape, as in `input float "
                    f"{undeclared[0]}[n];`. For plain GLSL, write a gl.autograd.Function"
                )
        if forward.written != forward.allocated:
            raise ShaderError(f"{forward.name}: a forward kernel cannot have an inout, since backward needs its inputs")
        readable = [*forward.roles, *(GRAD + name for name in forward.written)]
        writable = [GRAD + name for name in self.inputs]
        for kernel in backwards:
            for name, role in kernel.roles.items():
                verb, allowed = ("read", readable) if role == "input" else ("write", writable)
                if name not in allowed:
                    raise ShaderError(
                        f"{kernel.name}: {verb}s {name}, but as the backward of {forward.name} "
                        f"it can {verb} only {', '.join(allowed)}"
                    )
            constants = set(kernel.required) - kernel.roles.keys() - kernel.declared.defaults.keys()
            if unknown := sorted(constants - set(forward.pushed)):
                raise ShaderError(f"{kernel.name}: needs the constant {unknown[0]}, which {forward.name} does not have")
        written = [name for kernel in backwards for name in kernel.written]
        if twice := [name for name in written if written.count(name) > 1]:
            raise ShaderError(f"{forward.name}: two backward kernels write {twice[0]}")

    def _fitted(self, name: str, gradient: Tensor, shape: Shape) -> Tensor:
        """The gradient in its input's shape, or with more axes in front, which autograd sums."""
        spare = gradient.ndim - len(shape)
        if spare >= 0 and all(size in (1, own) for size, own in zip(shape, gradient.shape[spare:], strict=True)):
            return gradient
        try:
            return gradient.reshape(shape)
        except (ValueError, RuntimeError):
            raise ShaderError(f"{self.name}: {GRAD}{name} has shape {gradient.shape}, but {name} has {shape}") from None

    def __deepcopy__(self, memo: dict[int, Any]) -> KernelOp:
        return self

    def __repr__(self) -> str:
        forward, backwards = self.forward, self.backwards
        return (
            f"{self.name}({', '.join(forward.required)}) -> {', '.join(self.outputs)}, with gradients for "
            f"{', '.join(self.differentiated)} from {', '.join(kernel.name for kernel in backwards)}"
        )


def forward_of(function: Any) -> Any:
    """An op's forward kernel. Anything else stands for itself."""
    return function.forward if isinstance(function, KernelOp) else function


def refuse_stale(*functions: Any) -> None:
    """Raises if one of these is a kernel, or an op of kernels, whose last edit did not take."""
    for function in functions:
        kernels = [function.forward, *function.backwards] if isinstance(function, KernelOp) else [function]
        for kernel in kernels:
            if isinstance(kernel, Kernel):
                kernel.refuse_stale()


def differentiable(forward: Kernel | KernelOp, *backward: Kernel) -> KernelOp:
    """An op that runs `forward`, and whose gradients come from the `backward` kernels.

        square = gl.differentiable(
            gl.Kernel("input float x[n]; output float y[n]; y[i] = x[i] * x[i];"),
            gl.Kernel("input float x[n], grad_y[n]; output float grad_x[n]; grad_x[i] = 2 * x[i] * grad_y[i];"),
        )

    Names tie them together. A backward kernel may read any input, output, size or constant of the forward one, and
    `grad_y` for each output `y`. It writes `grad_x` for an input `x`. If that has extra axes in front, as when every
    row has its share of a weight's gradient, they are summed. Only the kernels whose gradients are needed run.
    """
    first = forward_of(forward)  # so that `op = gl.differentiable(op, ...)` can be run again
    for kernel in (first, *backward):
        if not isinstance(kernel, Kernel):
            raise TypeError(
                f"differentiable: takes kernels, not {describe(kernel)}; gl.autograd.Function takes any code"
            )
    if not backward:
        raise TypeError("differentiable: needs a backward kernel after the forward one")
    return KernelOp(first, backward)
