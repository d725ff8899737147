"""The gated delta rule of Gated DeltaNet-2 (arXiv 2605.22791)."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from gpulab import dtypes, graph
from gpulab.graph import needs_gradient, record
from gpulab.ops.creation import as_tensor, zeros
from gpulab.ops.delta.gradients import Trail, allocate_like, key_gradients
from gpulab.ops.delta.scans import LONGEST_BLOCK, Problem, chunks_are_faster, scan
from gpulab.ops.joining import cat
from gpulab.ops.shapes import reshaped
from gpulab.runtime import device as runtime
from gpulab.tensors.launch import fits_binding
from gpulab.tensors.mapping import apply, fill
from gpulab.tensors.tensor import Tensor, allocate, expanded, narrowed, permuted

MOST_KEYS = 256
_LONGEST_CHUNK = 256
_LONGEST_SOFTWARE_SCAN = 2048  # old lavapipe ends a thread's loops after 65,535 iterations


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor,
    w: Tensor,
    initial_state: Tensor | None = None,
    scale: float | None = None,
    mode: str = "auto",
    chunk_size: int = 64,
) -> tuple[Tensor, Tensor]:
    """Gated DeltaNet-2's recurrence. Returns the output, in v's shape, and the final state. For each token:

        P = diag(exp(g)) S        r = w * v - P^T (b * k)        S = P + k r^T        o = scale * S^T q

    q, k, the log decay g (at most 0) and the erase gate b are [batch, heads, tokens, K], with K up to 256. v and the
    write gate w are [batch, value heads, tokens, V]; each key head serves a run of value heads. The state is
    [batch, value heads, K, V] in float32, and starts at zero unless given. `scale` is K^-0.5 by default.

    `mode` is "recurrent" (token by token), "chunk" (blocks of tokens, on tensor cores for half-precision inputs or
    under autocast) or "auto", the faster. Backward keeps one state for every `chunk_size` tokens, which is rounded up
    to a multiple of 16.
    """
    inputs = [as_tensor(x) for x in (q, k, v, g, b, w)]
    state = None if initial_state is None else as_tensor(initial_state)
    _check(inputs, state, mode, chunk_size)
    q, k, v = inputs[:3]
    batch, heads, tokens, keys = q.shape
    dtype = graph.mode.autocast or functools.reduce(dtypes.promote, (q.dtype, k.dtype, v.dtype))
    if not (q.numel() and v.numel()):
        return _nothing_to_scan(inputs, state, dtype)
    chunk = math.ceil(min(chunk_size, tokens) / LONGEST_BLOCK) * LONGEST_BLOCK
    scale = keys**-0.5 if scale is None else float(scale)
    problem = Problem(batch * heads, tokens, keys, v.shape[1] // heads * v.shape[3], scale, chunk, dtype)
    if (axis := _axis_to_halve(problem, inputs, state)) is not None:
        rule = functools.partial(gated_delta_rule, scale=scale, mode=mode, chunk_size=chunk_size)
        return _in_halves(rule, axis, inputs, state)
    return _run(problem, mode == "chunk" or (mode == "auto" and chunks_are_faster(problem)), inputs, state)


def _check(inputs: list[Tensor], state: Tensor | None, mode: str, chunk_size: int) -> None:
    op, named = "gated_delta_rule", dict(zip("qkvgbw", inputs, strict=True))
    if mode not in ("auto", "recurrent", "chunk"):
        raise ValueError(f"{op}: mode must be 'auto', 'recurrent' or 'chunk', not {mode!r}")
    if not isinstance(chunk_size, int) or not 1 <= chunk_size <= _LONGEST_CHUNK:
        raise ValueError(f"{op}: chunk_size must be a whole number from 1 to {_LONGEST_CHUNK}, not {chunk_size!r}")
    for name, x in (named | ({} if state is None else {"initial_state": state})).items():
        if not x.dtype.is_floating_point:
            raise TypeError(f"{op}: {name} must be floating-point, got {x.dtype}; convert with float()")
        if x.ndim != 4:
            raise ValueError(f"{op}: {name} needs four axes, with batch and heads first, got shape {x.shape}")
    for name, like in ("kq", "gq", "bq", "wv"):
        if named[name].shape != named[like].shape:
            raise ValueError(f"{op}: {name} has shape {named[name].shape}, but {like} has {named[like].shape}")
    q, v = named["q"].shape, named["v"].shape
    if (q[0], q[2]) != (v[0], v[2]):
        raise ValueError(f"{op}: q {q} and v {v} differ in batch or tokens; both are [batch, heads, tokens, size]")
    if v[1] % q[1] if q[1] else v[1]:
        raise ValueError(f"{op}: the {v[1]} value heads of v {v} are no multiple of the {q[1]} key heads of q {q}")
    if q[3] > MOST_KEYS:
        raise ValueError(f"{op}: keys may have up to {MOST_KEYS} channels, but q has shape {q}")
    if state is not None and state.shape != (expected := (*v[:2], q[3], v[3])):
        raise ValueError(f"{op}: q {q} and v {v} need an initial_state of shape {expected}, got {state.shape}")


def _nothing_to_scan(inputs: list[Tensor], state: Tensor | None, dtype: dtypes.DType) -> tuple[Tensor, Tensor]:
    """With an empty axis the output is zero and the state stays as it is."""
    q, _, v = inputs[:3]
    shapes = [x.shape for x in inputs]
    out = record("gated_delta_rule", zeros(v.shape, dtype=dtype), inputs, lambda _: [zeros(shape) for shape in shapes])
    return out, zeros((*v.shape[:2], q.shape[3], v.shape[3])) if state is None else state.float().clone()


def _axis_to_halve(problem: Problem, inputs: list[Tensor], state: Tensor | None) -> int | None:
    """Batch, tokens or heads, if the device cannot take the work in one piece."""
    info = runtime.current().info
    heads, tokens, keys, values, _, chunk, _ = problem
    if info.is_software and tokens > _LONGEST_SOFTWARE_SCAN:
        return 2
    widest = max(keys, values, chunk, keys * values // chunk if needs_gradient(*inputs, state) else 0)
    largest = 4 * heads * max(problem.chunks * chunk * widest, keys * values)
    if largest < info.binding_bytes and fits_binding(*inputs, state):
        return None
    batch, heads = inputs[0].shape[:2]
    heads_lie_apart = all(x.strides[1] >= x.strides[2] for x in inputs)
    order = (0, 1, 2) if heads_lie_apart or tokens <= chunk else (0, 2, 1)
    return next((axis for axis in order if (batch, heads, problem.chunks)[axis] > 1), None)


def _in_halves(rule: Callable[..., Any], axis: int, inputs: list[Tensor], state: Tensor | None) -> tuple[Any, Any]:
    whole = inputs[0].shape[axis]

    def halves(x: Tensor) -> tuple[Any, ...]:
        first = x.shape[axis] // whole * (whole // 2)
        return x.split([first, x.shape[axis] - first], axis)

    first, second = zip(*map(halves, inputs), strict=True)
    states = (state, state) if state is None or axis == 2 else halves(state)
    out, final = rule(*first, states[0])
    rest, rest_final = rule(*second, final if axis == 2 else states[1])
    return cat([out, rest], axis), rest_final if axis == 2 else cat([final, rest_final], axis)


def _run(problem: Problem, chunked: bool, inputs: list[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
    q, k, v, g, b, w = inputs
    batch, heads = q.shape[:2]
    state_shape, has_state = (*v.shape[:2], problem.keys, v.shape[3]), state is not None

    def columns(x: Any) -> Any:
        """[batch, value heads, rows, V] as [batch, heads, rows, group, V]."""
        if x is None:
            return None
        return permuted(reshaped(x, (batch, heads, x.shape[1] // heads, *x.shape[2:])), (0, 1, 3, 2, 4))

    out, final = allocate_like(v, problem.dtype), allocate(state_shape, dtypes.float32)
    trail = Trail.allocate(problem, batch) if needs_gradient(*inputs, state) else None
    scan(
        problem,
        chunked,
        False,
        {"q": q, "k": k, "g": g, "b": b},
        source=columns(v),
        gate=columns(w),
        o=columns(out),
        first_state=columns(state),
        last_state=columns(final),
        **(trail._asdict() if trail else {}),
    )

    def backward(out_grad: Tensor | None, final_grad: Tensor | None, *saved: Tensor) -> tuple[Any, ...]:
        q, k, v, g, b, w, *kept = saved
        by_key = {"q": q, "k": k, "g": g, "b": b}
        if out_grad is None:
            out_grad = expanded(fill(allocate((1,), problem.dtype), 0), v.shape)
        reverse = Trail.allocate(problem, batch)
        state_grad = allocate(state_shape, dtypes.float32) if has_state else None
        scan(
            problem,
            chunked,
            True,
            by_key,
            source=columns(out_grad),
            first_state=columns(final_grad),
            last_state=columns(state_grad),
            **reverse._asdict(),
        )
        by_name = functools.cache(lambda: key_gradients(problem, by_key, columns(out_grad), Trail(*kept), reverse))
        dr = reshaped(reverse.written, (batch, heads, problem.chunks * problem.chunk, *columns(v).shape[3:]))

        def gated(own: Tensor, other: Tensor) -> Tensor:
            gradient, rows = allocate_like(own), narrowed(dr, 2, 0, problem.tokens)
            apply("mul", rows, columns(other), dtype=own.dtype, out=columns(gradient), name="delta_gate_grad")
            return gradient

        dq, dk, dg, db = (lambda name=name: by_name()[name] for name in by_key)
        return dq, dk, lambda: gated(v, w), dg, db, lambda: gated(w, v), state_grad

    return record("gated_delta_rule", (out, final), (*inputs, state), backward, (*inputs, *(trail or ())))
