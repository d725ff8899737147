"""An untrusted notebook loses its style sheets and its SVG tags, but keeps their text, images and inline styles."""

from __future__ import annotations

from gpulab.notebook.html.theme import Markup, tag


def if_trusted(*parts: object) -> Markup:
    """Hidden, until the style sheet shows it."""
    return tag("div", *parts, class_="gl-if-trusted", style="display:none")


def if_untrusted(*parts: object) -> Markup:
    return tag("div", *parts, class_="gl-if-untrusted")
