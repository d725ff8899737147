"""L-BFGS. It decides on the host, from values that it reads, so its step cannot be captured."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from gpulab.graph import autocast, enable_grad, mode, no_grad
from gpulab.nn.utils import parameters_to_vector, vector_to_parameters
from gpulab.optim.line_search import Point, strong_wolfe
from gpulab.optim.optimizer import Group, Optimizer
from gpulab.tensors.tensor import Tensor

_LEAST_CURVATURE = 1e-10


class LBFGS(Optimizer):
    """A quasi-Newton method for small, smooth problems with no noise. `step(closure)` takes up to `max_iter` steps.

    The closure clears the gradients, computes the loss, calls `backward()` and returns the loss.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        if line_search_fn not in (None, "strong_wolfe"):
            raise ValueError(f"LBFGS: line_search_fn must be None or 'strong_wolfe', got {line_search_fn!r}")
        options = {"lr": lr, "max_iter": max_iter, "max_eval": max_iter * 5 // 4 if max_eval is None else max_eval}
        options |= {"tolerance_grad": tolerance_grad, "tolerance_change": tolerance_change}
        super().__init__(params, options | {"history_size": history_size, "line_search_fn": line_search_fn})

    def _prepare(self, group: Group) -> None:
        if self.param_groups:
            raise ValueError("LBFGS: takes only one parameter group")

    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor:
        """Returns the loss before the first of its steps."""
        if closure is None:
            raise TypeError("LBFGS.step: needs a closure that computes the loss, so write the training loop yourself")
        (group,) = self.param_groups
        params, half = group["params"], mode.autocast
        state = self.state[params[0]]
        for name, first in {
            "func_evals": 0,
            "n_iter": 0,
            "old_dirs": [],
            "old_stps": [],
            "ro": [],
            "H_diag": 1,
        }.items():
            state.setdefault(name, first)

        def evaluate() -> tuple[Tensor, Tensor]:
            state["func_evals"] += 1
            with enable_grad(), autocast(enabled=half is not None, dtype=half):
                loss = closure()
            return loss, parameters_to_vector(
                x.new_zeros(x.shape) if x.grad is None else x.grad for x in params
            ).float()

        def at(origin: Tensor, direction: Tensor, t: float) -> Point:
            vector_to_parameters(origin + t * direction, params)
            loss, gradient = evaluate()
            return Point(t, float(loss), float(gradient @ direction), gradient)

        with no_grad(), autocast(enabled=False):
            last_evaluation = state["func_evals"] + group["max_eval"]
            first_loss, gradient = evaluate()
            loss = float(first_loss)
            for left in reversed(range(group["max_iter"])):
                if gradient.abs().max() <= group["tolerance_grad"]:
                    break
                direction = _direction(state, gradient, group["history_size"])
                t = group["lr"] * (1 if state["n_iter"] else min(1, 1 / float(gradient.abs().sum())))
                state.update(n_iter=state["n_iter"] + 1, d=direction, t=t, prev_flat_grad=gradient, prev_loss=loss)
                start, largest = Point(0, loss, float(gradient @ direction), gradient), float(direction.abs().max())
                if start.slope > -group["tolerance_change"]:
                    break
                along = functools.partial(at, origin := parameters_to_vector(params).float(), direction)
                if group["line_search_fn"]:
                    t, loss, _, gradient = strong_wolfe(along, start, t, largest, last_evaluation - state["func_evals"])
                elif left:
                    t, loss, _, gradient = along(t)
                state["t"] = t
                vector_to_parameters(origin + t * direction, params)
                has_settled = min(abs(t) * largest, abs(loss - start.loss)) <= group["tolerance_change"]
                if has_settled or state["func_evals"] >= last_evaluation:
                    break
        return first_loss


def _direction(state: dict[str, Any], gradient: Tensor, history_size: int) -> Tensor:
    """The two-loop recursion: minus the gradient times the inverse Hessian that past steps s and changes y imply."""
    ys, ss, rhos = state["old_dirs"], state["old_stps"], state["ro"]  # PyTorch's names, for its state dicts
    if state["n_iter"]:
        y, s = gradient - state["prev_flat_grad"], state["d"] * state["t"]
        if (curvature := y @ s) > _LEAST_CURVATURE:
            for history, new in (ys, y), (ss, s), (rhos, 1 / curvature):
                history[:] = [*history, new][-history_size:]
            state["H_diag"] = curvature / (y @ y)
    direction, alphas = -gradient, []
    for y, s, rho in reversed(list(zip(ys, ss, rhos, strict=True))):
        alphas.append(rho * (s @ direction))
        direction = direction - alphas[-1] * y
    direction = direction * state["H_diag"]
    for y, s, rho in zip(ys, ss, rhos, strict=True):
        direction = direction + (alphas.pop() - rho * (y @ direction)) * s
    return direction
