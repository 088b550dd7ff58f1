"""What all figures share."""

import textwrap
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from jaxdrop.analysis.choose import in_words

COLUMN_INCHES = 3.4
# Okabe and Ito's palette. Markers differ too, so that nothing rests on colour alone.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
MARKERS = "os^DvPX*"
RC: Any = {
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 8,
    "axes.axisbelow": True,
    "font.size": 8,
    "grid.color": "#e6e6e6",
    "legend.columnspacing": 1.0,
    "legend.handlelength": 1.5,
    "lines.linewidth": 1.1,
    "lines.markersize": 3,
    "pdf.fonttype": 42,
    "savefig.dpi": 200,
    "text.parse_math": False,  # A dollar sign in an arm's name is a dollar sign.
    "text.usetex": False,
}


def look(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}


def panels(count: int, height: float) -> tuple[Figure, list[Axes]]:
    """Panels of this height, one above another, in the width of one column of a paper."""
    figure = Figure(figsize=(COLUMN_INCHES, count * height), layout="constrained")
    return figure, list(figure.subplots(count, 1, squeeze=False).flat)


def short(label: str, width: int = 20) -> str:
    return textwrap.fill(in_words(label), width, max_lines=3, placeholder="...")


def suits_a_log_scale(values: list[float]) -> bool:
    """Whether a sorted grid is nearer to geometric than to even, or spans a wide range."""
    if values[0] <= 0 or len(values) < 3:
        return 0 < 8 * values[0] <= values[-1]
    steps, ratios = np.diff(values), np.diff(np.log(values))
    return bool(ratios.std() / ratios.mean() < steps.std() / steps.mean())


def log_y_if_wide(panel: Axes) -> None:
    """A logarithmic scale with plain numbers, if the lines span more than a factor of four."""
    values = [y for line in panel.lines for y in np.asarray(line.get_ydata())]
    if values and min(values) > 0 and max(values) > 4 * min(values):
        panel.set_yscale("log")
        panel.set_ylim(min(values) / 1.25, max(values) * 1.25)
        ticks = (1.0, 2.0, 5.0) if max(values) < 500 * min(values) else (1.0,)
        panel.yaxis.set_major_locator(LogLocator(subs=ticks))
        panel.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        panel.yaxis.set_minor_formatter(NullFormatter())


def legend(figure: Figure, lines: dict[str, Any]) -> None:
    if len(lines) > 1:
        rows = sum(1 + name.count("\n") for name in lines) / 2
        figure.set_figheight(figure.get_figheight() + 0.17 * rows + 0.15)
        figure.legend(lines.values(), lines, loc="outside lower center", ncols=2, frameon=False)
