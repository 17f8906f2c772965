"""The sizes and types that the report's figures share.

The modules beside this one compute geometry, in pixels, and `templates/figures.html` draws it.
"""

from __future__ import annotations

from typing import NamedTuple

PLOT_WIDTH = 860
PLOT_HEIGHT = 340
LETTER_WIDTH = 8


class Pixel(NamedTuple):
    """A place in a picture, measured from the top left."""

    x: float
    y: float


class Tick(NamedTuple):
    """A mark on an axis."""

    position: float
    label: str
