"""A tensor's repr, as text and as HTML."""

from __future__ import annotations

import html
import sys
import textwrap
from typing import Any, NamedTuple

import numpy as np

from gpulab import dtypes
from gpulab.capturing.hooks import current_trace
from gpulab.errors import DeviceError, OutOfMemoryError, ReleasedError
from gpulab.inspect.values.badges import statistics_html
from gpulab.inspect.values.statistics import Statistics, describe, looking
from gpulab.runtime import device as runtime
from gpulab.runtime.memory.pool import format_bytes
from gpulab.tensors.tensor import Tensor
from gpulab.tensors.transfer import download

_IMPLIED = dtypes.float32, dtypes.int64, dtypes.bool  # by how a number is written
_MOST_VALUES = 100
_FEWEST_FOR_STATISTICS = 11  # fewer values are taken in at a glance


class _Look(NamedTuple):
    heading: str
    statistics: Statistics | None = None
    values: str = ""

    def text(self) -> str:
        lines = [str(self.statistics or ""), self.values]
        return "\n".join([self.heading, *(textwrap.indent(line, "  ") for line in lines if line)])

    def html(self) -> str:
        font = "font-family:var(--jp-code-font-family,monospace);font-size:var(--jp-code-font-size,13px)"
        lines = [statistics_html(self.statistics) if self.statistics else "", html.escape(self.values)]
        body = "".join(f'<div style="margin-left:2ch;white-space:pre-wrap">{line}</div>' for line in lines if line)
        return f'<div style="{font};line-height:1.5"><div>{html.escape(self.heading)}</div>{body}</div>'


def _look(x: Tensor) -> _Look:
    history = [f"grad_fn={x.node.name}"] if x.node else ["requires_grad=True"] * x._requires_grad
    kind = "tensor" if type(x) is Tensor else type(x).__name__

    def heading(*first: str) -> str:
        return f"{kind}({', '.join([*first, *history])})"

    layout = [f"shape={x.shape}", f"dtype={x.dtype.name}"]
    absent = x.storage.buffer.error
    if x.storage.device is not runtime.current_if_open():
        absent = "its device was shut down"
    elif current_trace() is not None:
        absent = absent or "a captured function is being recorded"
    if absent:
        return _Look(f"{heading(*layout)} has no values to show: {absent}")
    try:
        if x.numel() > _MOST_VALUES:
            return _Look(heading(*layout, format_bytes(x.nbytes)), describe(x))
        if not x.shape:
            return _Look(heading(_values(x), *layout[1:] * (x.dtype not in _IMPLIED)))
        statistics = describe(x) if x.numel() >= _FEWEST_FOR_STATISTICS else None
        return _Look(heading(*layout), statistics, _values(x) if x.numel() else "")
    except (ReleasedError, DeviceError, OutOfMemoryError) as error:
        return _Look(f"{heading(*layout)} has no values to show: {error}")


def _values(x: Tensor) -> str:
    with looking("showing a tensor"):
        values = download(x)
    values = values.astype(np.float32) if x.dtype is dtypes.bfloat16 else values
    if not x.shape:
        return str(values[()])
    return np.array2string(values, max_line_width=110, precision=4, separator=", ", threshold=sys.maxsize)


def as_text(x: Tensor) -> str:
    return _look(x).text()


def as_html(x: Tensor) -> str:
    return _look(x).html()


def as_bundle(x: Tensor, **_: Any) -> dict[str, str]:
    """Both forms from one reduction."""
    look = _look(x)
    return {"text/plain": look.text(), "text/html": look.html()}
