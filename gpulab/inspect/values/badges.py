"""Statistics as small pieces of HTML. The styles are inline and inherit the page's colours, so any theme suits."""

from __future__ import annotations

from gpulab.inspect.values.statistics import Statistics, number

# Far from each other, and from the blues and reds of finite values.
ALARM_COLOURS = {"NaN": "#ff2bd6", "+inf": "#ffd400", "-inf": "#19e07a"}
BAR_COLOUR = "#3b82d9"


def alarms_html(statistics: Statistics) -> str:
    return " ".join(badge(kind, f"{count:,} {kind}") for kind, count in statistics.alarms().items())


def badge(kind: str, text: str) -> str:
    style = f"background-color:{ALARM_COLOURS[kind]};color:#000;border-radius:3px;padding:0 5px;font-weight:600"
    return f'<span style="{style};white-space:nowrap">{text}</span>'


def bars_html(statistics: Statistics, width: int = 96, height: int = 16, colour: str = BAR_COLOUR) -> str:
    """The histogram as a picture. A bin that holds anything at all is at least a pixel high."""
    counts = statistics.coarse_histogram(width // 3)
    tops = [max(round(height * count / max(counts)), count > 0) for count in counts]
    outline = "".join(f"V{height - top}h1" for top in tops)
    return (
        f'<svg width="{width}" height="{height}" viewBox="0 0 {max(len(tops), 1)} {height}" preserveAspectRatio="none" '
        f'style="vertical-align:-2px"><path d="M0 {height}{outline}V{height}z" fill="{colour}"/></svg>'
    )


def statistics_html(statistics: Statistics) -> str:
    """One line: the histogram between its ends, the other facts, and the non-finite counts."""
    spread = f"{number(statistics.minimum)} {bars_html(statistics)} {number(statistics.maximum)}"
    parts = [*[spread] * statistics.has_spread, *statistics.facts(), alarms_html(statistics)]
    return " &ensp;".join(f'<span style="white-space:nowrap">{part}</span>' for part in parts if part)
