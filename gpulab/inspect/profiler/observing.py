"""Joins and leaves a queue's observers, from any thread and in any order."""

from __future__ import annotations

import threading

from gpulab.runtime.vulkan.queue import Observer, Queue

_changing = threading.Lock()  # not the device's lock, which a training loop hardly ever lets go of


def attach(queue: Queue, observer: Observer) -> None:
    with _changing:
        if observer not in queue.observers:
            queue.observers += (observer,)


def detach(queue: Queue, observer: Observer) -> None:
    with _changing:
        queue.observers = tuple(other for other in queue.observers if other is not observer)
