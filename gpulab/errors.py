"""The errors that gpulab raises, beyond Python's own."""


class DeviceError(RuntimeError):
    """No device can be used, or this one no longer can."""


class LimitError(ValueError):
    """An operation needs more than the device allows."""


class OutOfMemoryError(MemoryError):
    """The device has no room for an allocation. The session can go on."""


class ReleasedError(RuntimeError):
    """A tensor was used after its memory was released, or its value was never computed."""


class ShaderError(RuntimeError):
    """A shader does not compile, or was called with the wrong arguments."""


class CaptureError(RuntimeError):
    """A captured function did something that cannot be replayed."""
