"""Lets a view learn that a later cell has changed what it shows."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from IPython import get_ipython


class Subject:
    """What a view shows, by the text that named it. It does not keep that alive."""

    def __init__(self, text: str, value: Any, namespace: dict[str, Any]) -> None:
        self.text, self._namespace = text, namespace
        self.is_variable = namespace.get(text) is value
        self.value = weakref.ref(value)

    def replacement(self) -> str:
        """What has become of the variable, if it no longer stands for the same thing."""
        value = self.value()
        if not self.is_variable or (value is not None and self._namespace.get(self.text) is value):
            return ""
        return f"{self.text} has been {'replaced' if self.text in self._namespace else 'deleted'} since this was drawn."


def change_in_words(name: str, change: str) -> str:
    """For what `Fingerprint.change_since` returns."""
    return change and f"The {change} of {name} have changed since this was drawn."


def after_each_cell(check: Callable[[], bool]) -> None:
    """Calls `check` when any cell has run, until it returns true."""
    events = get_ipython().events

    def listener(_: object) -> None:
        if check():
            events.unregister("post_run_cell", listener)

    events.register("post_run_cell", listener)
