"""Averages of a model's weights over training. The name is PyTorch's, for stochastic weight averaging."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from gpulab import dtypes, errors
from gpulab.graph import no_grad
from gpulab.nn.module import Module
from gpulab.ops.creation import zeros
from gpulab.ops.elementwise.operators import where
from gpulab.tensors.tensor import Tensor

Average = Callable[[Tensor, Tensor, Tensor], Tensor]
MultiAverage = Callable[[list[Tensor], list[Tensor], Tensor], None]


def get_ema_avg_fn(decay: float = 0.999) -> Average:
    """The `avg_fn` of an exponential moving average."""
    if not 0 <= decay <= 1:
        raise ValueError(f"the decay of a moving average must be from 0 to 1, got {decay}")
    return lambda average, now, count: average.lerp(now, 1 - decay)


def get_ema_multi_avg_fn(decay: float = 0.999) -> MultiAverage:
    """The same as a `multi_avg_fn`, which changes a list of averages in place."""
    return _in_place(get_ema_avg_fn(decay))


def _in_place(function: Average) -> MultiAverage:
    def update(averages: list[Tensor], present: list[Tensor], count: Tensor) -> None:
        for average, now in zip(averages, present, strict=True):
            average.copy_(function(average, now, count))

    return update


def _mean(average: Tensor, now: Tensor, count: Tensor) -> Tensor:
    return average + (now - average) / (count + 1)


class AveragedModel(Module):
    """A copy of a model, as `module`, whose weights average those that `update_parameters` has seen.

    By default that is their plain mean. Buffers are copied, or with `use_buffers` averaged if they hold floats.
    """

    def __init__(
        self,
        model: Module,
        device: Any = None,
        avg_fn: Average | None = None,
        multi_avg_fn: MultiAverage | None = None,
        use_buffers: bool = False,
    ) -> None:
        super().__init__()
        if avg_fn and multi_avg_fn:
            raise ValueError("AveragedModel: pass only one of avg_fn and multi_avg_fn")
        self.module, self.use_buffers = copy.deepcopy(model), use_buffers
        self.avg_fn, self.multi_avg_fn = avg_fn, multi_avg_fn
        self.register_buffer("n_averaged", zeros((), dtype=dtypes.int64))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def update_parameters(self, model: Module) -> None:
        """Takes in the model's present weights. It reads no value, so it can be part of a captured step."""
        averaged = [
            (x.detach(), now.detach()) for x, now in zip(self.module.parameters(), model.parameters(), strict=True)
        ]
        with no_grad():
            for x, now in zip(self.module.buffers(), model.buffers(), strict=True):
                if self.use_buffers and x.is_floating_point():
                    averaged.append((x, now))
                else:
                    x.copy_(now)
            update = self.multi_avg_fn or _in_place(self.avg_fn or _mean)
            update([x for x, _ in averaged], [now for _, now in averaged], self.n_averaged)
            for x, now in averaged:
                x.copy_(where(self.n_averaged == 0, now, x))
            self.n_averaged.add_(1)


def update_bn(loader: Iterable[Any], model: Module, device: Any = None) -> None:
    """Gives the batch norms the statistics of one pass over the data, as averaged weights need."""
    momenta = {layer: layer.momentum for layer in model.modules() if "num_batches_tracked" in layer._buffers}
    was_training = model.training
    try:
        for layer in momenta:
            layer.reset_running_stats()
            layer.momentum = None
        model.train()
        with no_grad():
            for batch in loader if momenta else ():
                model(batch[0] if isinstance(batch, (tuple, list)) else batch)
    finally:
        model.train(was_training)
        for layer, momentum in momenta.items():
            layer.momentum = momentum


if not TYPE_CHECKING:
    __getattr__ = errors.missing_names(globals(), {"SWALR": "join a ConstantLR to your schedule with SequentialLR"})
