"""A view that changes while its cell runs, and leaves plain outputs behind."""

from __future__ import annotations

import base64
import json
import time
from collections import deque
from typing import Any

import anywidget
import numpy as np
import traitlets
from IPython import get_ipython
from IPython.display import display

from gpulab.notebook.html import hosts, theme
from gpulab.notebook.html.plots import Plot, as_figure
from gpulab.notebook.widgets.screen import Screen

_LONGEST_SILENCE = 10.0  # seconds between beacons, each of which costs the page a little memory
_MOST_ENDED = 16
_ended: deque[_Screen] = deque()  # a page that is loaded later may still ask for these


class _Screen(Screen):
    """Draws frames. Unlike a FigureWidget it answers none of them, so a busy kernel gathers no backlog.

    A page that was reloaded gets none of a running cell's outputs, but it asks for the widgets. So the widget knows
    its `request`, and keeps the `final` outputs; a page says when they were `delivered`.
    """

    _esm = "".join(map(theme.asset, ["reloading.js", "plotly_loader.js", "live.js"]))
    library = traitlets.Union([traitlets.Bytes(), traitlets.Dict()]).tag(sync=True)
    frame = traitlets.Unicode().tag(sync=True)
    request = traitlets.Dict().tag(sync=True)
    final = traitlets.Unicode().tag(sync=True)
    delivered = traitlets.Bool().tag(sync=True)


class _Beacon(anywidget.AnyWidget):
    """Tells a reloaded page of a view, by being opened: a busy kernel cannot answer when the page asks for widgets."""

    _esm = theme.asset("reloading.js") + "export default { initialize };"
    layout = None  # it is never shown
    request = traitlets.Dict().tag(sync=True)


class LiveView:
    """HTML, a figure and more HTML. With nobody watching, as under nbclient, only the final state is drawn."""

    def __init__(self) -> None:
        self._screen: _Screen | None = None
        self._beacon: _Beacon | None = None
        self._started = self._announced = time.monotonic()
        self._places = []
        if theme.has_audience():  # all three places now, so that what the cell prints comes after them
            request = _running_request()
            library = hosts.published_plotly_script() if hosts.is_colab() else hosts.plotly_script()
            self._screen = _Screen(model_id=request["view"], library=library, request=request)
            marked = {"display_id": True, "metadata": {"gpulab": request}}
            self._places = [self._screen.show(gpulab=request)]
            self._places += [display(theme.bundle(""), raw=True, **marked) for _ in range(2)]

    @property
    def is_live(self) -> bool:
        return self._screen is not None

    def update(self, above: str, plot: Plot, below: str) -> None:
        if (screen := self._screen) is not None:
            layout = plot["layout"] | {"template": theme.TEMPLATE, "uirevision": "keep the user's zoom"}
            drawing = {"data": plot["data"], "layout": layout, "config": theme.CONFIG}
            screen.frame = json.dumps({"above": above, "plot": drawing, "below": below}, default=_typed_array)
            self._announce(screen)

    def _announce(self, screen: _Screen) -> None:
        now = time.monotonic()
        if now - self._announced >= min(_LONGEST_SILENCE, 1 + (now - self._started) / 30):
            self._replace_beacon(_Beacon(request=screen.request))
            self._announced = now

    def _replace_beacon(self, beacon: _Beacon | None) -> None:
        if self._beacon is not None:
            self._beacon.close()
        self._beacon = beacon

    def finish(self, above: str, plot: Plot, below: str, text: str) -> None:
        """Replaces the widget by outputs that need no kernel."""
        views = above, as_figure(plot), below
        if self._screen is None:
            theme.show(*views, text=text)
        else:
            self._leave(self._screen, theme.bundles(*views, text=text))

    def close(self) -> None:
        """Ends a view that has nothing to leave."""
        if self._screen is not None:
            self._leave(self._screen, [theme.bundle("")] * len(self._places))

    def _leave(self, screen: _Screen, outputs: list[dict[str, Any]]) -> None:
        self._screen = None
        self._replace_beacon(None)
        for place, output in zip(self._places, outputs, strict=True):
            # The metadata stays as it was. VS Code would replace all of the cell's outputs, and might lose some.
            place.update(output, raw=True, metadata={"gpulab": screen.request})
        with screen.hold_sync():
            screen.final, screen.library = json.dumps(outputs), b""
        _ended.append(screen)
        if len(_ended) > _MOST_ENDED:
            _ended.popleft().close()


def _running_request() -> dict[str, str]:
    """Which page asked for the running cell, and a name for one more view of it."""
    header, cell = get_ipython().kernel.get_parent()["header"], hosts.running_cell()
    return {"page": header["session"], "message": header["msg_id"], "cell": cell, "view": theme.unique_name()}


def _typed_array(values: np.ndarray) -> dict[str, str]:
    return {"dtype": "f8", "bdata": base64.b64encode(values.astype("<f8").tobytes()).decode()}
