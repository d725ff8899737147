"""The kind of widget that a view is drawn in."""

from __future__ import annotations

from typing import Any

import anywidget
from IPython.display import DisplayHandle, display

from gpulab.notebook.html import theme


class Screen(anywidget.AnyWidget):
    _css = theme.asset("widgets.css")

    def show(self, **metadata: Any) -> DisplayHandle:
        """Under ipywidgets 7, which Colab has, `display(self)` would give an output that cannot be replaced."""
        data, own = self._repr_mimebundle_()  # type: ignore[misc]
        return display(data, raw=True, display_id=True, metadata=own | metadata)

    def close(self) -> None:
        self.layout.close()
        super().close()
