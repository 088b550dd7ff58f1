"""The figures of the budget and of the chosen strengths, for one data set or for many."""

from collections.abc import Callable, Sequence

import numpy as np

from jaxdrop.analysis import style
from jaxdrop.analysis.budget import Curve
from jaxdrop.analysis.strength import Strength
from jaxdrop.analysis.style import Figures
from jaxdrop.store.points import in_words

_BARRED = 3  # With more curves than this, intervals at every budget would hide them.
_SETTINGS, _ROWS = 6, 24


def budget(curves: Sequence[Curve], shown_as: Callable, y_title: str) -> Figures:
    """A panel for each data set that has curves of its own. `shown_as` converts the effects."""
    ends = [curve[max(curve)] for curve in curves]
    labels = list(dict.fromkeys(c.label for c in ends))[: len(style.COLOURS)]
    if not (names := list(dict.fromkeys(c.dataset for c in ends))):
        return
    figure, panels = style.panels(len(names), 1.25 if names[1:] else 2.0)
    barred, lines = slice(-1 if len(labels) > _BARRED else 0, None), {}
    for curve, end in zip(curves, ends, strict=True):
        if end.label not in labels:
            continue
        panel, number = panels[names.index(end.dataset)], labels.index(end.label)
        estimates = [c.difference for c in curve.values() if c.difference]
        low, mean, high = shown_as(np.array([(d.low, d.mean, d.high) for d in estimates])).T
        x = np.array(list(curve)) * 1.05 ** (number - (len(labels) - 1) / 2)  # Side by side.
        look = style.look(number)
        panel.vlines(x[barred], low[barred], high[barred], color=look["color"], linewidth=1)
        lines[style.short(end.label)] = panel.plot(x, mean, **look)[0]
    budgets = sorted({trials for curve in curves for trials in curve})
    for panel, name in zip(panels, names, strict=True):
        panel.axhline(0, color="#555555", linewidth=0.8)
        panel.set_xscale("log")
        panel.set_xticks(budgets, list(map(str, budgets)))
        panel.set_xticks([], minor=True)
        panel.set_title(style.short(name or (labels[0] if len(labels) == 1 else ""), 40))
    panels[-1].set(xlabel="trials a seed")
    figure.supylabel(y_title, fontsize="medium", ha="center")
    style.legend(figure, lines)
    which = " at the whole budget" if len(labels) > _BARRED else ""
    caption = (
        f"The effect to expect if each side had tried fewer settings, with 95% intervals{which}. "
        "Only the whole budget carries a verdict."
    )
    yield "budget", caption, figure


def settings(strengths: Sequence[Strength]) -> Figures:
    """A panel for each setting, across its whole range, and a row for each arm or data set."""
    strengths = strengths[:_ROWS]
    names = list(dict.fromkeys(name for one in strengths for name in one.values))[:_SETTINGS]
    if not names:
        return
    has_one_arm = len({one.group.label for one in strengths}) == 1
    figure, panels = style.panels(len(names), 0.6 + 0.17 * len(strengths))
    for panel, name in zip(panels, names, strict=True):
        rows = [one for one in strengths if name in one.values]
        for y, one in enumerate(rows):
            values, colour = one.values[name], style.COLOURS[one.group.is_the_users]
            spread = np.linspace(-0.3, 0.3, len(values) + 2)[1:-1]
            panel.plot(values, y + spread, "o", color=colour, alpha=0.4, mew=0, ms=2.2)
            low, median, high = np.quantile(values, [0.25, 0.5, 0.75])
            panel.hlines(y, low, high, color="black", linewidth=1.6)
            panel.plot(median, y, "D", color="black", markersize=3.5)
            panel.update_datalim([(end, y) for end in one.ranges[name]["between"]])
        titles = [
            one.dataset if has_one_arm and one.dataset else f"{one.group.label} {one.dataset}"
            for one in rows
        ]
        panel.set_yticks(range(len(rows)), [style.short(title) for title in titles])
        panel.set(xlabel=in_words(name), ylim=(len(rows) - 0.5, -0.5))
        style.search_x(panel, rows[0].ranges[name]["scale"])
    caption = "The values that the searches chose, across their ranges, with medians and quartiles."
    yield "settings", caption, figure
