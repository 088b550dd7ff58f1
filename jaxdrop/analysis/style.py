"""What all figures share."""

import textwrap
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

# Okabe and Ito's palette. Markers differ too, so that nothing rests on colour alone.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
MARKERS = "os^DvPX*"
RC: Any = {
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 10,
    "axes.axisbelow": True,
    "font.size": 9,
    "grid.color": "#e6e6e6",
    "lines.markersize": 4,
    "pdf.fonttype": 42,
    "savefig.dpi": 130,
    "text.parse_math": False,  # A dollar sign in an arm's name is a dollar sign.
    "text.usetex": False,
}


def look(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}


def panels(columns: int, height: float, rows: int = 1) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(10, height), layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False).flat)


def short(label: str) -> str:
    return textwrap.fill(label, 36, max_lines=2, placeholder="...")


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
        figure.legend(lines.values(), lines, loc="outside lower center", ncols=4, frameon=False)
