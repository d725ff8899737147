"""Sorts the Python state that a step has touched into what a replay must guard, carry over, or cannot repeat."""

from __future__ import annotations

from dataclasses import dataclass, field
from types import CellType

from gpulab.capturing import slots
from gpulab.capturing.guards import MISSING, Contents, Entry, Guards, Probe, has_changed, look_up, same
from gpulab.capturing.slots import Held, Slot
from gpulab.capturing.snapshot import Seen
from gpulab.runtime.memory.pool import Buffer
from gpulab.runtime.stream import Trace
from gpulab.tensors.tensor import Tensor


@dataclass
class StepState:
    entries: list[Entry] = field(default_factory=list)
    contents: list[Contents] = field(default_factory=list)
    probes: list[Probe] = field(default_factory=list)
    taken: list[Held] = field(default_factory=list)
    left: list[Held] = field(default_factory=list)
    trouble: str | None = None  # why the step cannot be replayed

    @classmethod
    def of(cls, trace: Trace, survivors: list[Seen]) -> StepState:
        state = cls()
        for seen in survivors:
            state._add(seen, trace.volatile)
        for x, found, was_read in trace.gradients.values():
            if x.storage.buffer.address is not None:  # or it is the step's own tensor
                state._add_gradient(trace, x, found, was_read)
        state.probes += [Probe(read, value, "an optimiser or a layer") for read, value in trace.guards.values()]
        state._check_slots()
        return state

    def guards(self) -> Guards:
        return Guards(self.entries, self.contents, self.probes)

    def _refuse(self, trouble: str | None) -> None:
        self.trouble = self.trouble or trouble

    def _add(self, seen: Seen, volatile: set[tuple[int, str]]) -> None:
        self._refuse(seen.trouble)
        for entry in seen.as_entries():
            now = look_up(entry.owner, entry.key)
            can_assign = type(seen.target) in (dict, CellType)
            if (id(seen.target), entry.key) in volatile:
                self._refuse(f"it reads `{entry.label}`, which it also moves on")
            elif same(entry.value, now):
                if entry.value is not MISSING or seen.length is None:  # a new key changes the length
                    self.entries.append(entry)
            elif can_assign and slots.can_hold(entry.value) and slots.can_hold(now):
                slot = Slot(seen.target, entry.key, entry.label)
                self.taken.append(slots.held(slot, entry.value, {}))
                self.left.append(slots.held(slot, now, {}))
            else:
                self._refuse(f"it changes `{entry.label}`")
        if contents := seen.as_contents():
            self._refuse(f"it changes `{contents.label}`" if has_changed(contents) else None)
            self.contents.append(contents)
        if (probe := seen.as_probe()) and probe.read() != probe.value:
            drawn = f"it draws random numbers on the host, by `{probe.label}`"
            self._refuse(drawn if seen.is_generator else f"it changes `{probe.label}`")
        elif probe and not seen.is_generator:
            self.probes.append(probe)

    def _add_gradient(self, trace: Trace, x: Tensor, found: Tensor | None, was_read: bool) -> None:
        slot = Slot(x, "_grad", f"the gradient of a tensor of shape {x.shape}")
        if was_read and found is None:
            self.entries.append(Entry(x, slot.key, None, slot.label))
        elif was_read:
            self.taken.append(slots.held(slot, found, trace.moved))
        if not was_read or x._grad is not found or (found is not None and found.storage in trace.moved):
            self.left.append(slots.held(slot, x._grad, {}))

    def _check_slots(self) -> None:
        """A replay can swap a slot's memory only if the step reaches that memory in no other way."""
        named = [entry.value for entry in self.entries] + [x for each in self.contents for x in each.items or ()]
        pinned = _buffers_in(named) if self.taken else set()
        for each in self.taken:
            if any(leaf and leaf[0] in pinned for leaf in each.leaves):
                self._refuse(f"it also reaches `{each.slot.label}` under another name")
        for each in self.left:
            if any(leaf and leaf[0].address is not None for leaf in each.leaves):
                self._refuse(f"it changes `{each.slot.label}`")


def _buffers_in(values: list[object] | tuple[object, ...]) -> set[Buffer]:
    found = {x.storage.buffer for x in values if isinstance(x, Tensor)}
    return found.union(*(_buffers_in(each) for each in values if isinstance(each, tuple)))
