"""The headline of a timed run: its numbers, and where the wall time went."""

from __future__ import annotations

from gpulab.inspect.profiler.dispatches import StepTime
from gpulab.inspect.profiler.profile import Profile
from gpulab.inspect.profiler.sampling import Snapshot
from gpulab.inspect.profiler.wall_time import WallTime
from gpulab.inspect.text import device_label, format_time
from gpulab.notebook.html import theme
from gpulab.notebook.html.theme import Markup, tag
from gpulab.notebook.views.dispatch_table import STYLE

_HOST_COLORS = theme.TEAL, theme.PINK, theme.ORANGE, theme.PURPLE, theme.BLUE, theme.GREY


def step_tiles(step: StepTime | None) -> dict[str, str]:
    if step is None:
        return {}
    tiles = {"true step time": format_time(step.true_us)} if step.true_us else {}
    return tiles | ({"sum of its dispatches": format_time(step.serial_us)} if step.serial_us else {})


def summary(title: str, run: Profile | Snapshot, step: StepTime | None, *notes: Markup) -> Markup:
    tiles = {"wall time": format_time(1e6 * run.wall.total), "dispatches": f"{run.counters.dispatches:,}"}
    if step is not None:
        tiles["steps"] = step.size
    tiles |= step_tiles(step)
    if run.wall.compute:
        tiles["device busy"] = f"{run.wall.gpu_busy:.0%}"
    heading = theme.heading(title, device_label(run.device))
    return theme.panel(STYLE, heading, theme.tiles(tiles), wall_bars(run.wall), *notes)


def wall_bars(wall: WallTime) -> Markup:
    """The host's time and the device's, on one scale."""
    host = [(name, seconds, color) for (name, seconds), color in zip(wall.host.items(), _HOST_COLORS, strict=True)]
    device = [("compute", wall.compute, theme.GREEN)]

    def track(name: str, parts: list[tuple[str, float, str]]) -> Markup:
        spans = (
            tag("i", title=part, style=f"width:{100 * seconds / wall.total:.2f}%;background:{color}")
            for part, seconds, color in parts
            if seconds
        )
        return theme.join([tag("span", name, class_="gl-muted"), tag("div", *spans, class_="gl-track")])

    legend = [
        tag("span", theme.dot(color, f"{name} {format_time(1e6 * seconds)}"))
        for name, seconds, color in host + device
        if seconds
    ]
    key = tag("div", *legend, tag("span", wall.finding, class_="gl-muted"), class_="gl-legend")
    tracks = [track("host", host), track("device", device) if wall.compute else ""]
    return tag("div", *tracks, tag("span"), key, class_="gl-split")
