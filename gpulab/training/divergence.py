"""Halts training, on the device, at the first loss or gradient that is NaN or infinite."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from gpulab.autograd.scaling import SMALLEST_SCALE, loss_scale
from gpulab.runtime import device as runtime
from gpulab.runtime import origin
from gpulab.tensors import fault, packing
from gpulab.tensors.launch import launch
from gpulab.tensors.tensor import Tensor, narrowed
from gpulab.training.metrics import StepLog

_VECTORS_A_THREAD = 8


class NonFiniteError(FloatingPointError):
    """Training stopped before the update of `step`, counted from 1, whose loss or gradient was NaN or infinite."""

    step: int | None = None

    def explain(self, step: int, epoch: int, batch: int, bad_value: str | None) -> None:
        cause = (
            f"That batch has {bad_value}."
            if bad_value
            else "If the loss had been rising, lower lr or set max_grad_norm. To find the op that made the value, "
            "train on from here under gl.detect_anomaly(), or run the cell again under %%gpulab debug."
        )
        self.step = step
        self.args = (
            f"{self} in step {step:,} (epoch {epoch:,}, batch {batch:,}). {cause} "
            "The model and the optimiser are as they were before that step, and can train on.",
        )


def _error(loss_bits: int, _: int) -> NonFiniteError:
    loss = np.int32(loss_bits).view(np.float32)
    if np.isfinite(loss):
        return NonFiniteError("a gradient is NaN or overflows, although the loss is finite")
    return NonFiniteError(f"the loss is {'NaN' if np.isnan(loss) else 'infinite'}")


_SITE = fault.add_site(_error)


def halt_unless_finite(log: StepLog, groups: Sequence[Sequence[Tensor]], norm: Tensor | None) -> None:
    """Looks at the loss that was logged last, and at the gradients of `groups`, or their `norm` if that is known."""
    scaled = any(x.grad is not None and x.grad.loss_scaled for group in groups for x in group)
    threads = min(256, runtime.current().info.threads)
    with origin.phase("optimizer"):
        pieces: list[Tensor | None] = [norm] if norm is not None else list(_packed_gradients(groups))
        for gradients in pieces or [None]:
            count = 0 if gradients is None else gradients.numel()
            workgroups = count // (4 * _VECTORS_A_THREAD * threads) + 1
            launch(
                "training/check_finite",
                "check_finite",
                (workgroups,),
                count,
                count=count,
                groups=workgroups,
                site=_SITE,
                smallest_scale=SMALLEST_SCALE,
                gradients=gradients,
                used=log.used,
                lines=log.lines,
                capacity=len(log.lines),
                scale=loss_scale().scale if scaled else None,
                fault=fault.word(),
                THREADS=threads,
            )


def _packed_gradients(groups: Sequence[Sequence[Tensor]]) -> Iterator[Tensor]:
    """Packed as the optimiser wants them anyway, in pieces that a binding holds."""
    longest = runtime.current().info.binding_bytes // 4 - 2 * packing.CHUNK
    for group in groups:
        for parameters in packing.batches([x for x in group if x.grad is not None]):
            flat = packing.unpadded(packing.pack_gradients(parameters), parameters)
            for first in range(0, flat.numel(), longest):
                yield narrowed(flat, 0, first, min(longest, flat.numel() - first))
