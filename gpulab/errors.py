"""The errors that gpulab raises, beyond Python's own."""


class DeviceError(RuntimeError):
    """No device can be used, or this one no longer can."""


class LimitError(ValueError):
    """An operation needs more than the device allows."""


class NeedsFloatsError(TypeError):
    """An op that takes only floating-point tensors was given whole numbers."""

    def __init__(self, op: str, dtype: object) -> None:
        super().__init__(op, dtype)

    def __str__(self) -> str:
        return "{}: needs floating-point tensors, got {}; convert with float()".format(*self.args)


class OutOfMemoryError(MemoryError):
    """The device has no room for an allocation. The session can go on."""


class ReleasedError(RuntimeError):
    """A tensor was used after its memory was released, or its value was never computed."""


class ShaderError(RuntimeError):
    """A shader does not compile, or was called with the wrong arguments."""


class CaptureError(RuntimeError):
    """A captured function did something that cannot be replayed."""
