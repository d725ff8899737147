"""What `fit`, `evaluate` and `predict` raise for something that they were given and cannot use."""

from __future__ import annotations


class ArgumentError(Exception):
    """`op` is the function that was called. Whoever calls it on the user's behalf can tell the `reason` as its own."""

    def __init__(self, op: str, reason: str) -> None:
        super().__init__(op, reason)
        self.op, self.reason = op, reason

    def __str__(self) -> str:
        return f"{self.op}: {self.reason}"


class ArgumentValueError(ArgumentError, ValueError):
    pass


class ArgumentTypeError(ArgumentError, TypeError):
    pass
