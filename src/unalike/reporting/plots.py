"""The colours, figure layout and label formatting that all plots share."""

import math
from collections import Counter
from typing import Any

from matplotlib.figure import Figure

# The Okabe-Ito palette remains distinguishable under colour blindness.
BLUE, ORANGE, GREEN, RED = "#0072b2", "#e69f00", "#009e73", "#d55e00"
SKY, PINK, GREY = "#56b4e9", "#cc79a7", "#555555"


def create_figure(
    width: float, height: float, row_count: int = 1, column_count: int = 1, **options: Any
) -> tuple[Figure, Any]:
    """Return a styled figure and its flat array of axes, without using pyplot's global state."""
    figure = Figure((width, height), layout="constrained")
    axes_array = figure.subplots(row_count, column_count, squeeze=False, **options).ravel()
    for axes in axes_array:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, axes_array


def create_panels(titles: list[str]) -> tuple[Figure, list[Any]]:
    """Return a figure with one panel for each of `titles`, four to a row, with the axis lines hidden."""
    row_count = max(1, math.ceil(len(titles) / 4))
    figure, axes_array = create_figure(9, 2.25 * row_count, row_count, 4)
    for axes in axes_array:
        axes.set_axis_off()
    for axes, title in zip(axes_array, titles, strict=False):
        axes.set_title(format_label(title), fontsize=10)
    return figure, list(axes_array[: len(titles)])


def format_label(text: object, max_length: int = 30) -> str:
    """Truncate `text` to `max_length` and escape it, so that Matplotlib neither parses it as math nor hides it."""
    text = str(text)
    if len(text) > max_length:
        text = "..." + text[3 - max_length :]
    if text.startswith("_"):
        text = " " + text[1:]
    return text.replace("$", r"\$")


def strip_common_prefix(names: list[str]) -> dict[str, str]:
    """Map each name to itself without the majority's longest prefix, such as "bert.encoder.layer.0" to "layer.0"."""
    # A prefix leaves at least two components and never ends next to an index, so that "layer.0" is not split.
    prefix_counts = Counter(
        ".".join(components[:length]) + "."
        for components in (name.split(".") for name in names)
        for length in range(1, len(components) - 1)
        if not (components[length - 1].isdigit() or components[length].isdigit())
    )
    common_prefixes = [prefix for prefix, count in prefix_counts.items() if count > max(1, len(names) / 2)]
    longest_prefix = max(common_prefixes, key=len, default="")
    short_names = {name: name.removeprefix(longest_prefix) for name in names}
    return short_names if len(set(short_names.values())) == len(names) else {name: name for name in names}
