"""What differs between the programs that show notebooks. JupyterLab, Notebook 7 and VS Code draw figures themselves."""

from __future__ import annotations

import base64
import functools
import hashlib
import sys

import plotly.offline
from IPython import get_ipython


def is_colab() -> bool:
    return "google.colab" in sys.modules  # its kernel lives there


def running_cell() -> str:
    """The running cell's id, if the front end gives one."""
    about = get_ipython().kernel.get_parent().get("metadata", {})
    return about.get("cellId") or about.get("colab", {}).get("cell_id", "")


@functools.cache
def plotly_script() -> bytes:
    return plotly.offline.get_plotlyjs().encode()


@functools.cache
def published_plotly_script() -> dict[str, str]:
    """Where a browser can fetch that script. Colab shows each cell in a page of its own, and each would need a copy."""
    return {
        "src": f"https://cdn.plot.ly/plotly-{plotly.offline.get_plotlyjs_version()}.min.js",
        "integrity": f"sha256-{base64.b64encode(hashlib.sha256(plotly_script()).digest()).decode()}",
        "crossOrigin": "anonymous",
    }
