"""A view that changes while its cell runs, and leaves plain outputs behind."""

from __future__ import annotations

import base64
import functools
import json

import anywidget
import numpy as np
import plotly.offline
import traitlets
from IPython.display import display

from gpulab.notebook import theme
from gpulab.notebook.plots import Plot, as_figure


class _Screen(anywidget.AnyWidget):
    """Draws frames. Unlike a FigureWidget it sends nothing back, so a busy kernel gathers no backlog."""

    _esm = theme.asset("live.js")
    library = traitlets.Bytes().tag(sync=True)
    frame = traitlets.Unicode().tag(sync=True)


class LiveView:
    """HTML, a figure and more HTML. With nobody watching, as under nbclient, only the final state is drawn."""

    def __init__(self) -> None:
        self._screen = _Screen(library=_plotly_script()) if theme.has_audience() else None
        self._places = []
        if self._screen is not None:  # all three now, so that what the cell prints comes after them
            empty = theme.bundle("")
            self._places = [display(self._screen, display_id=True)]
            self._places += [display(empty, raw=True, display_id=True) for _ in range(2)]

    @property
    def is_live(self) -> bool:
        return self._screen is not None

    def update(self, above: str, plot: Plot, below: str) -> None:
        if (screen := self._screen) is not None:
            layout = plot["layout"] | {"template": theme.TEMPLATE, "uirevision": "keep the user's zoom"}
            drawing = {"data": plot["data"], "layout": layout, "config": theme.CONFIG | {"responsive": True}}
            screen.frame = json.dumps({"above": above, "plot": drawing, "below": below}, default=_typed_array)

    def finish(self, above: str, plot: Plot, below: str, text: str) -> None:
        """Replaces the widget by outputs that need no kernel."""
        try:
            views = above, as_figure(plot), below
            if not self._places:
                theme.show(*views, text=text)
            for place, output in zip(self._places, theme.bundles(*views, text=text), strict=False):
                place.update(output, raw=True)
        finally:
            self.close()

    def close(self) -> None:
        screen, self._screen = self._screen, None
        if screen is not None:
            screen.layout.close()
            screen.close()


@functools.cache
def _plotly_script() -> bytes:
    return plotly.offline.get_plotlyjs().encode()


def _typed_array(values: np.ndarray) -> dict[str, str]:
    return {"dtype": "f8", "bdata": base64.b64encode(values.astype("<f8").tobytes()).decode()}
