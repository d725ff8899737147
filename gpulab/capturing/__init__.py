"""Recording a function's dispatches once and replaying them without Python."""

from gpulab.capturing.function import CapturedFunction, capture, capture_if_possible
from gpulab.capturing.hooks import guard, on_every_call

__all__ = ["CapturedFunction", "capture", "capture_if_possible", "guard", "on_every_call"]
