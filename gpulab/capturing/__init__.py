"""Recording a function's dispatches once and replaying them without Python."""

from gpulab.capturing.function import CapturedFunction, capture, capture_if_possible
from gpulab.capturing.hooks import depend_on, guard, on_every_call

__all__ = ["CapturedFunction", "capture", "capture_if_possible", "depend_on", "guard", "on_every_call"]
