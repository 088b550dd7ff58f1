"""The figures of a pooled report: the arms in order, and a forest plot of each."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxdrop.analysis import style
from jaxdrop.analysis.effects import Pooled
from jaxdrop.analysis.leaderboard import best_first, is_ranked
from jaxdrop.analysis.style import Figures

_ARMS = 12
_COLUMNS = 4
_SHORT = 20  # Data sets. With more, only one row of panels fits a page.
_X_TITLE = "effect (%; left is better)"


def pooled_figures(found: Sequence[Pooled]) -> Figures:
    if shown := [one for one in best_first(found) if one.effects]:
        yield from _leaderboard(shown)
        trained = [one for one in shown if one.is_trained] or shown
        most = _ARMS if len(shown[0].effects) <= _SHORT else _COLUMNS
        yield from _forest(sorted(trained, key=lambda one: not _is_own(one))[:most])


def _leaderboard(found: Sequence[Pooled]) -> Figures:
    figure, (panel,) = style.panels(1, 0.7 + 0.26 * max(len(found), 2))
    reach = _reach(found)
    for y, one in enumerate(found):
        values = percent([effect.value for effect in one.effects])
        spread = np.linspace(-0.28, 0.28, len(values) + 2)[1:-1]
        colour = style.COLOURS[_is_own(one)]
        _dots(panel, values, y + spread, reach, color=colour, alpha=0.45, markersize=2.5)
        _pooled_mean(panel, one, y)
    panel.set_yticks(range(len(found)), [style.short(one.comparison.label) for one in found])
    for label, one in zip(panel.get_yticklabels(), found, strict=True):
        label.set(**{"color": style.COLOURS[1], "weight": "bold"} if _is_own(one) else {})
    _frame(panel, len(found), reach)
    panel.set(xlabel=f"against {style.short(found[0].comparison.baseline)}: {_X_TITLE}")
    caption = (
        "Each arm's pooled effect with its 95% interval, and a dot for each data set. Your own "
        "tricks and models are in orange. A triangle stands for a dot beyond the axis."
    )
    yield "leaderboard", caption, figure


def _forest(found: Sequence[Pooled]) -> Figures:
    names = list(dict.fromkeys(effect.data for one in found for effect in one.effects))
    rows, reach = [*names, "pooled"], _reach(found)
    figure, panels = style.panels(len(found), 0.7 + 0.125 * len(rows), columns=_COLUMNS)
    figure.set_figwidth(style.COLUMN_INCHES * (1 if len(found) <= 2 else 2))
    for panel, one in zip(panels, found, strict=True):
        colour, y = style.COLOURS[_is_own(one)], np.array([rows.index(e.data) for e in one.effects])
        values, low, high = percent([(e.value, e.low, e.high) for e in one.effects]).T
        panel.hlines(y, low, np.minimum(high, 2 * reach[1]), color=colour, linewidth=0.8)
        _dots(panel, values, y, reach, color=colour)
        _pooled_mean(panel, one, len(names))
        panel.set_yticks(range(len(rows)), [style.short(name, 20) for name in rows], fontsize=6)
        panel.set_title(style.short(one.comparison.label, 16))
        _frame(panel, len(rows), reach)
    figure.supxlabel(_X_TITLE, fontsize="medium")
    caption = (
        f"Each data set's effect against {found[0].comparison.baseline} and the pooled one, with "
        "95% intervals. by_dataset.csv has every arm."
    )
    yield "forest", caption, figure


def _is_own(one: Pooled) -> bool:
    return one.effects[0].group.is_the_users


def percent(effects: Sequence | np.ndarray) -> np.ndarray:
    return 100 * np.expm1(np.minimum(effects, 100))


def _reach(found: Sequence[Pooled]) -> tuple[float, float]:
    """Of the axis that all panels share. It holds the ranked intervals, and nearly all dots.

    It goes past a doubling only for an arm that trains, or a poor reference would crush the rest.
    """
    values = [effect.value for one in found for effect in one.effects]
    ranked = [one for one in found if one.is_trained or is_ranked(one, found)]
    means = [mean for one in ranked if (mean := one.comparison.difference)]
    ends = [0, *np.quantile(values, [0.02, 0.98], method="nearest")]
    ends += [end for mean in means for end in (mean.low, mean.high) if np.isfinite(end)]
    trained = [one.comparison.difference for one in found if one.is_trained]
    most = max([np.log(2), *(mean.high for mean in trained if mean and np.isfinite(mean.high))])
    low, high = percent([min(ends), min(max(ends), most)])
    room = 0.06 * (high - low) or 1
    return low - room, high + room


def _dots(panel: Axes, x: np.ndarray, y: np.ndarray, reach: Sequence[float], **look: Any) -> None:
    side = np.searchsorted(reach, x)
    for number, marker in enumerate("<o>"):
        at = x.clip(reach[0], reach[1])[side == number], y[side == number]
        panel.plot(*at, marker, markeredgewidth=0, clip_on=False, in_layout=False, **look)


def _pooled_mean(panel: Axes, one: Pooled, y: int) -> None:
    if mean := one.comparison.difference:
        panel.hlines(y, *percent([mean.low, mean.high]), color="black", linewidth=1.6, zorder=3)
        panel.plot(percent([mean.mean]), y, "D", color="black", markersize=3.5)


def _frame(panel: Axes, rows: int, reach: tuple[float, float]) -> None:
    panel.axvline(0, color="#555555", linewidth=0.8)
    panel.set(xlim=reach, ylim=(rows - 0.4, -0.6))
    panel.xaxis.set_major_locator(MaxNLocator(4))
