"""The live buffer inspector. The browser only reports what the user did; every decision is made here."""

from __future__ import annotations

import collections
import math
import threading
from typing import Any

import numpy as np
import traitlets
from IPython import get_ipython
from IPython.display import display

from gpulab.inspect.values.inspection import Inspection
from gpulab.inspect.values.slicing import Slicing
from gpulab.inspect.values.statistics import number
from gpulab.notebook.html import hosts, theme
from gpulab.notebook.html.theme import Markup
from gpulab.notebook.views import inspector_view as view
from gpulab.notebook.views.inspector_view import Drawing, Style
from gpulab.notebook.widgets.outdated import Subject, after_each_cell, change_in_words
from gpulab.notebook.widgets.screen import Screen

_MOST_OPEN = 8  # each holds the tensors that it shows
_CLOSER = 6  # how many times a click magnifies

_open: dict[tuple[object, int, int], Inspector] = {}  # by cell, run of that cell and identity, oldest first


class _Screen(Screen):
    _esm = theme.asset("inspector.js")
    skeleton = traitlets.Unicode().tag(sync=True)
    parts: Any = traitlets.Dict().tag(sync=True)

    def __repr__(self) -> str:
        return ""  # where widgets are not drawn, the still below stands for it


class Inspector:
    """An Inspection with controls. `act` is what each control does, and `parts` is the HTML that results."""

    def __init__(self, inspection: Inspection, subject: Subject | None = None) -> None:
        self.inspection, self.style, self._subject = inspection, Style(), subject
        self._earlier: collections.deque[Slicing] = collections.deque(maxlen=100)
        self._screen: _Screen | None = None
        self._twin = f"gl-{theme.unique_name()}"  # a class of the still, by which the live view hides it
        self._lock = threading.RLock()
        self.parts: dict[str, Markup] = {}
        self._draw()

    def show(self) -> Inspector:
        """Shows the controls, and under them a still of the same view, which is what a saved notebook keeps."""
        if not theme.has_audience():
            theme.show(self.still(), text=str(self.inspection))
            return self
        cell = hosts.running_cell() or object()
        run = get_ipython().execution_count
        for key in [key for key in _open if key[0] == cell and key[1] != run] + list(_open)[: 1 - _MOST_OPEN]:
            if key in _open:
                _open[key].close()
        _open[cell, run, id(self)] = self
        skeleton = view.skeleton({}, "gl-inspector gl-live-inspector", is_live=True)
        self._screen = _Screen(parts=self.parts, skeleton=f"{skeleton}<style>.{self._twin} {{ display: none }}</style>")
        self._screen.on_msg(self._receive)
        self._screen.show()
        self._text = str(self.inspection)
        self._still = display(theme.bundle(self.still(), self._text), raw=True, display_id=True)
        after_each_cell(self._keep_up)
        return self

    def still(self) -> Markup:
        parts = self.parts | {"controls": Markup(), "status": self._caption}
        return view.skeleton(parts, "gl-inspector gl-still" + f" gl-twin {self._twin}" * (self._screen is not None))

    def close(self) -> None:
        """Lets go of the tensors. The still takes the place of the controls."""
        with self._lock:
            screen, self._screen = self._screen, None
            if screen is not None:
                del _open[next(key for key, each in _open.items() if each is self)], self.inspection
                screen.on_msg(self._receive, remove=True)
                screen.close()

    def _keep_up(self) -> bool:
        """Says so if a cell has changed what is on show. Returns whether that is the last that there is to say."""
        with self._lock:
            if (notice := self._notice()) != self.parts["notice"]:
                self.parts = self.parts | {"notice": notice}
                self._publish()
            return self._screen is None

    def _publish(self) -> None:
        if self._screen is not None:
            self._screen.parts = self.parts
        self._still.update(theme.bundle(self.still(), self._text), raw=True)

    def _notice(self) -> Markup:
        subject = self._subject
        replaced = "" if subject is None else subject.replacement()
        if not hasattr(self, "inspection"):
            return view.notice(replaced or "Newer inspectors have closed this one.", "Run its cell to look again.")
        if change := self.inspection.change():
            words = change_in_words("what it shows" if subject is None else subject.text, change)
            return view.notice(replaced or words, "It shows what was there then.", True, change == "layers")
        return view.notice(replaced, "It shows the earlier one.") if replaced else Markup()

    def _receive(self, _: object, message: dict[str, Any], __: object) -> None:
        with self._lock:
            if (screen := self._screen) is None:
                return
            readout = ""
            try:
                if message["do"] == "hover":
                    readout = self.readout(*message["value"])
                else:
                    self.act(message["do"], message.get("value"), message.get("axis", 0))
                    self._publish()
            except Exception as error:  # a callback's traceback would go to a log that nobody reads
                problem = theme.note(f"{type(error).__name__}: {error}", kind="bad")
                screen.parts = self.parts | {"notice": self._notice(), "status": problem}
            finally:
                screen.send({"readout": readout})

    def act(self, action: str, value: Any = None, axis: int = 0) -> None:
        """Does what the control of that name does.

        If values have changed, it reads them again first. If layers have, the controls are those of a network that is
        gone, so only Refresh works. A change of width is not the user's wish to see anything new.
        """
        look, before, shape = self.inspection, self.inspection.slicing, self.inspection.shape
        if action == "width":
            self.style.width = int(np.clip(value, 320, 1600))
        if (change := look.change()) and action != "refresh":
            if change == "layers" or action == "width":
                self.parts = self.parts | {"notice": self._notice()}
                return
            listed = list(look.contents or ())
            look.refresh()
            if look.shape != shape or listed != list(look.contents or ()):
                action = action if action in ("kind", "name") and self._offers(action, value) else "width"
        match action:
            case "width":
                pass
            case "logarithmic":
                self.style.logarithmic = bool(value)
            case "summary" if value in view.SUMMARIES:
                self.style.summary = value
            case "kind" | "name" | "minus":
                self._choose(action, value)
            case "gradient":
                look.show_gradient(bool(value))
            case "role":
                look.slicing = before.with_role(axis, value)
            case "start" | "slide":
                look.slicing = before.with_range(axis, int(value), before.axes[axis].stop)
            case "stop":
                look.slicing = before.with_range(axis, min(before.axes[axis].start, int(value) - 1), int(value))
            case "head":
                look.slicing = before.with_range(len(shape) - 3, int(value), int(value) + 1)
            case "click":
                self._click(*value)
            case "drag":
                self._drag(*value)
            case "move":
                self._move(*value)
            case "worst":
                look.find_worst(*self.drawing.numbers_that_fit)
            case "whole":
                look.reset()
            case "refresh":
                look.refresh()
            case "back":
                look.slicing = before = self._earlier.pop() if self._earlier else before
            case _:
                raise ValueError(f"the inspector has no control {action!r} that takes {value!r}")
        if look.shape != shape:
            self._earlier.clear()
        elif look.slicing != before and action not in ("slide", "move"):
            self._earlier.append(before)
        if look.pointed is not None and look.slicing.position(look.pointed) is None:
            look.pointed = None
        self._draw()

    def _offers(self, action: str, value: str) -> bool:
        look = self.inspection
        assert look.contents is not None and look.key is not None
        return (look.key[0], value) in look.contents if action == "name" else value in dict(list(look.contents))

    def _choose(self, action: str, value: str) -> None:
        look = self.inspection
        assert look.contents is not None and look.key is not None
        kind, name = look.key
        if action == "name":
            look.select(kind, value)
        elif action == "kind":  # the same tensor if that kind has it, or else one of the same layer
            names = [own for of_kind, own in look.contents if of_kind == value]
            related = (own for own in names if own.startswith(f"{name}.") or own == name.rpartition(".")[0])
            look.select(value, name if name in names else next(related, names[0]))
        elif int(value) < 0:
            look.show_gradient(False)
        else:
            look.subtract(*list(look.contents)[int(value)])

    def _block_at(self, x: float, y: float) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
        """The cell under a point, and the indices of the first and last elements that it stands for."""
        slicing, mosaic, (height, width) = self.drawing.slicing, self.drawing.mosaic, self.drawing.block
        assert mosaic is not None
        tile, row, column = mosaic.cell_at(x, y)
        grid = tuple(map(int, np.unravel_index(tile, slicing.grid)))
        bottom = min((row + 1) * height, slicing.plane_axis("rows").length)
        right = min((column + 1) * width, slicing.plane_axis("columns").length)
        first, last = slicing.index(grid, row * height, column * width), slicing.index(grid, bottom - 1, right - 1)
        return (*grid, row, column), first, last

    def _click(self, x: float, y: float) -> None:
        """Opens one picture of a grid, or moves closer, and reads the bits of the element if it is only one."""
        look, mosaic = self.inspection, self.drawing.mosaic
        assert mosaic is not None
        _, first, last = self._block_at(x, y)
        look.pointed = first if first == last else None
        lengths = [look.slicing.plane_axis(role).length for role in ("rows", "columns")]
        if mosaic.tiles == 1:
            closest = zip(lengths, self.drawing.numbers_that_fit, strict=True)
            lengths = [fit if first == last else max(length // _CLOSER, fit) for length, fit in closest]
        if not mosaic.shows_numbers:
            look.slicing = look.slicing.around([(a + b) // 2 for a, b in zip(first, last, strict=True)], *lengths)

    def _drag(self, x: float, y: float, to_x: float, to_y: float) -> None:
        """Zooms to a box. One that covers several pictures of a grid keeps those whole."""
        look = self.inspection
        cell, first, _ = self._block_at(min(x, to_x), min(y, to_y))
        other, _, last = self._block_at(max(x, to_x), max(y, to_y))
        for axis, ends in enumerate(zip(first, last, strict=True)):
            if cell[:-2] == other[:-2] or look.slicing.axes[axis].role == "grid":
                look.slicing = look.slicing.with_range(axis, min(ends), max(ends) + 1)

    def _move(self, down: int, right: int) -> None:
        """The arrow keys move the pointed element, and the slice with it; without one, the slice by a quarter."""
        look = self.inspection
        for role, step in (("rows", down), ("columns", right)):
            for number_ in look.slicing.having(role):
                axis = look.slicing.axes[number_]
                shift = step * max(axis.length // 4, 1)
                if look.pointed is not None:
                    index = min(max(look.pointed[number_] + step, 0), axis.size - 1)
                    look.pointed = (*look.pointed[:number_], index, *look.pointed[number_ + 1 :])
                    shift = 0 if axis.start <= index < axis.stop else step
                moved = axis.around(axis.start + axis.length // 2 + shift, axis.length)
                look.slicing = look.slicing.with_range(number_, moved.start, moved.stop)

    def readout(self, pane: int, x: float, y: float) -> str:
        """What the cell under the pointer holds."""
        cell, first, last = self._block_at(x, y)
        found = self.drawing.panes[pane].heat_map
        place = ", ".join(str(a) if a == b else f"{a}:{b + 1}" for a, b in zip(first, last, strict=True))
        if first == last:
            value = found.elements[cell] if found.block == (1, 1) else found.marked(found.minimum)[cell]
            return f"[{place}] = {number(value.item(), 7)}"
        values = {"min": found.minimum[cell], "mean": found.mean[cell], "max": found.maximum[cell]}
        counts = {"NaN": found.nans, "+inf": found.positive_infinities, "-inf": found.negative_infinities}
        facts = [f"{name} {number(float(value))}" for name, value in values.items() if not math.isnan(value)]
        return f"[{place}] " + ", ".join(facts + [f"{n[cell]:,} {kind}" for kind, n in counts.items() if n[cell]])

    def _status(self, advice: str = "") -> Markup:
        contents = self.inspection.contents
        caveat = "" if contents is None else contents.caveat
        return theme.note(" ".join(filter(None, [self.drawing.caption(), advice, caveat])))

    def _draw(self) -> None:
        look = self.inspection
        self.drawing = drawing = Drawing(look, self.style)
        advice = ""
        if drawing.maps is not None:
            advice = "Click a head to enlarge it." * (math.prod(look.slicing.grid) > 1)
        elif drawing.mosaic is not None and drawing.mosaic.shows_numbers:
            advice = "Click a value for its bits; the arrow keys move on."
        elif drawing.mosaic is not None:
            advice = "Click or drag to zoom."
        self._caption = self._status()
        self.parts = {
            "notice": self._notice(),
            "tabs": view.tabs(look.contents, look.key[0] if look.key else ""),
            "listing": view.listing(look),
            "controls": view.controls(look, drawing, bool(self._earlier)),
            "panes": drawing.html(),
            "status": self._status(advice),
        }
