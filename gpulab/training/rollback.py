"""Takes back the steps from a fault on, which the host hears of late and only the optimiser's shader obeys at once."""

from __future__ import annotations

from copy import deepcopy
from typing import Any

from gpulab import dtypes
from gpulab.autograd.scaling import loss_scale
from gpulab.graph import UnrecordedPhase, mode
from gpulab.nn.module import Module
from gpulab.ops.elementwise.operators import where
from gpulab.optim.optimizer import Optimizer
from gpulab.tensors import fault, packing
from gpulab.tensors.mapping import copy
from gpulab.tensors.tensor import Tensor

_SMALL = 1 << 14  # elements of a buffer that is packed with others, so that one dispatch copies them all


class _Backup:
    """A copy of `live`, which covers the `members`."""

    def __init__(self, members: list[Tensor], live: Tensor) -> None:
        self.members, self.live, self.good = members, live, copy(live)
        self.is_written_by_steps = False
        self._writes = self._count_writes()

    def _count_writes(self) -> list[tuple[int, int]]:
        return [(x.storage.serial, x.storage.changes) for x in self.members]

    def was_written(self) -> bool:
        """Since the last time that this was asked, other than by a replay."""
        before, self._writes = self._writes, self._count_writes()
        return before != self._writes


class Rollback:
    """Keeps what a step changes whatever the fault word says, such as running statistics and the schedule.

    A tensor that no step writes costs no time.
    """

    def __init__(self, model: Module, optimizer: Any, schedule: Any) -> None:
        self.optimizer, self.schedule = optimizer, schedule
        self._places = [(vars(module), name) for module in model.modules() for name in module._buffers]
        buffers = list({x.storage: x for x in model.buffers() if x.numel()}.values())
        small = [x for x in buffers if x.numel() <= _SMALL and x.dtype.itemsize > 1 and packing.owns_storage(x)]
        packed = set(map(id, small))
        alone = [x for x in buffers if id(x) not in packed]
        if mode.autocast is dtypes.float16 or any(x.dtype is dtypes.float16 for x in model.parameters()):
            alone += [loss_scale().scale, loss_scale().good_steps]
        if type(optimizer).step is not Optimizer.step:
            alone += [x for group in optimizer.param_groups for x in group["params"] if x.requires_grad]
        with UnrecordedPhase("optimizer"):
            self._backups = [_Backup(group, packing.pack(group)) for group in packing.batches(small)]
            self._backups += [_Backup([x], x) for x in alone]
        self.mark()

    def mark(self) -> None:
        """Notes the present, when every step so far is known to be good and callbacks have had their turn."""
        for backup in self._backups:
            if backup.was_written():
                copy(backup.live, out=backup.good)
        self._buffers = [attributes.get(name) for attributes, name in self._places]
        self._groups = [dict(group) for group in self.optimizer.param_groups]
        self._schedule_state = deepcopy(self.schedule.state_dict()) if hasattr(self.schedule, "state_dict") else None

    def end_step(self) -> None:
        """Copies what the step wrote, unless there is a fault. That runs beside the optimiser."""
        for backup in self._backups:
            if backup.was_written():
                backup.is_written_by_steps = True
                with UnrecordedPhase("optimizer"):
                    copy(where(fault.word()[0] != 0, backup.good, backup.live), out=backup.good)

    def restore(self, good_steps: int) -> None:
        """Goes back to the end of the last of the `good_steps` since the mark."""
        for backup in self._backups:
            if backup.was_written() or backup.is_written_by_steps:
                copy(backup.good, out=backup.live)
        for (attributes, name), buffer in zip(self._places, self._buffers, strict=True):
            attributes[name] = buffer  # one that the steps replaced can only go back to the mark
        if self._schedule_state is not None:
            self.schedule.load_state_dict(self._schedule_state)
            for group, marked in zip(self.optimizer.param_groups, self._groups, strict=False):
                group.update(marked)
            for _ in range(good_steps):
                self.schedule.step()
