"""Forest plots: one estimate with its interval on each line."""

from collections.abc import Sequence

import numpy as np

from bids_wrapi.array_types import Floats
from bids_wrapi.reporting.figures import (
    BLUE,
    GRAY,
    ORANGE,
    Axes,
    Figure,
    compute_font_size,
    make_panels,
)


def make_forest_panels(count: int, n_lines: int) -> tuple[Figure, list[Axes]]:
    """Return a figure with `count` axes in a row, and those axes.

    Parameters
    ----------
    n_lines
        The number of estimates in each panel, which determines the height.
    """
    return make_panels(count, min(1.4 + 0.24 * n_lines, 7.5))


def plot_forest(
    axes: Axes, estimates: Floats, labels: Sequence[str], null_value: float, has_mean: bool
) -> None:
    """Plot estimates and their intervals from top to bottom.

    Parameters
    ----------
    estimates : shape (n_lines, 3)
        The value, and the lower and upper ends of its interval.
    labels
        One for each line, or none.
    null_value
        The position of the vertical reference line.
    has_mean
        Whether the last line is the mean of the others, which is drawn as a diamond.
    """
    values, low, high = estimates.T
    lines = np.arange(len(values))
    sites = slice(-1 if has_mean else None)
    axes.axvline(null_value, color=GRAY, zorder=0)
    axes.hlines(lines[sites], low[sites], high[sites], color=BLUE)
    axes.scatter(values[sites], lines[sites], 22, BLUE, marker="s")
    if has_mean:
        corners = [low[-1], values[-1], high[-1], values[-1]]
        axes.fill(corners, lines[-1] + np.array([0, 0.3, 0, -0.3]), color=ORANGE)
    names = [label[:24] for label in labels]
    axes.set_yticks(lines[: len(names)], names, size=compute_font_size(len(lines)))
    axes.set_ylim(len(lines) - 0.4, -0.6)
    axes.locator_params(axis="x", nbins=4)
