"""What all figures share."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from jaxdrop.analysis.criterion import Criterion
from jaxdrop.store.points import in_words

Figures = Iterator[tuple[str, str, Figure]]  # Each with its name and its caption.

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


def panels(count: int, height: float, *, columns: int = 1) -> tuple[Figure, list[Axes]]:
    """Panels of this height, in the width of one column of a paper. Side by side they share y."""
    columns = min(columns, count)
    rows = -(-count // columns)
    figure = Figure(figsize=(COLUMN_INCHES, rows * height), layout="constrained")
    made = list(figure.subplots(rows, columns, squeeze=False, sharey=columns > 1).flat)
    for spare in made[count:]:
        spare.remove()
    return figure, made[:count]


def difference_title(criterion: Criterion, baseline: str, *, better: str = "") -> str:
    """`better` says on which side that lies; by default, for a vertical axis."""
    better = better or ("higher" if criterion.higher_is_better else "lower")
    unit = criterion.unit.replace("%", "points")
    return (
        f"difference from {short(baseline, 26)}\n({f'{unit}; ' if unit else ''}{better} is better)"
    )


def search_x(panel: Axes, scale: str) -> None:
    """A narrow panel's horizontal axis, on a range's scale and with few plain numbers."""
    if scale == "linear":
        panel.xaxis.set_major_locator(MaxNLocator(3))
        return
    panel.set_xscale("log" if scale == "log" else "logit")
    low, high = panel.get_xlim()
    decades = [10.0**n for n in range(-12, 12)] if scale == "log" else [0.1, 0.5, 0.9, 0.99, 0.999]
    ticks = [x for x in decades if low < x < high]
    if len(ticks) < 2:
        ticks = [float(f"{x:.2g}") for x in panel.dataLim.intervalx]
    panel.set_xticks(ticks[:: (len(ticks) + 2) // 3])
    panel.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.3g}"))
    panel.set_xticks([], minor=True)


def short(label: str, width: int = 20) -> str:
    return textwrap.fill(in_words(label), width, max_lines=3, placeholder="...")


def suits_a_log_scale(values: list[float]) -> bool:
    """Whether a sorted grid is nearer to geometric than to even, or spans a wide range."""
    if values[0] <= 0 or len(values) < 3:
        return 0 < 8 * values[0] <= values[-1]
    steps, ratios = np.diff(values), np.diff(np.log(values))
    return bool(ratios.std() / ratios.mean() < steps.std() / steps.mean())


def log_y_if_wide(panel: Axes, lines: Sequence[Line2D] = ()) -> None:
    """A logarithmic scale with plain numbers, if the lines span more than a factor of four."""
    values = [
        y for line in lines or panel.lines for y in np.asarray(line.get_ydata()) if np.isfinite(y)
    ]
    if values and min(values) > 0 and max(values) > 4 * min(values):
        panel.set_yscale("log")
        panel.set_ylim(min(values) / 1.25, max(values) * 1.25)
        ticks = (1.0, 2.0, 5.0) if max(values) < 500 * min(values) else (1.0,)
        panel.yaxis.set_major_locator(LogLocator(subs=ticks))
        panel.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        panel.yaxis.set_minor_locator(NullLocator())


def legend(figure: Figure, lines: dict[str, Any]) -> None:
    if len(lines) > 1:
        rows = sum(1 + name.count("\n") for name in lines) / 2
        figure.set_figheight(figure.get_figheight() + 0.17 * rows + 0.15)
        figure.legend(lines.values(), lines, loc="outside lower center", ncols=2, frameon=False)
