"""Formats names, shapes and quantities for the tables and sentences of the tools."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable

from tinyconv.ir.text.values import format_name

NAMES_WIDTH = 48  # columns
PREFIXES = {1e12: "T", 1e9: "G", 1e6: "M", 1e3: "k", 1: "", 1e-3: "m", 1e-6: "µ", 1e-9: "n"}


def format_names(names: Iterable[str]) -> str:
    return ", ".join(map(format_name, names))


def wrap_names(names: Iterable[str]) -> str:
    """Lists names in lines that are short enough for a table."""
    text = format_names(names)
    return textwrap.fill(text, NAMES_WIDTH, break_long_words=False, break_on_hyphens=False)


def format_extents(shape: Iterable[int]) -> str:
    return "\N{MULTIPLICATION SIGN}".join(map(str, shape))


def scaled(amount: float, unit: str = "") -> str:
    """Returns three digits and a metric prefix, such as "1.81 G" or "250 µs"."""
    rounded = float(f"{amount:.3g}")
    factor = next((factor for factor in PREFIXES if rounded >= factor), 1)
    return f"{rounded / factor:.3g} {PREFIXES[factor]}{unit}".rstrip()
