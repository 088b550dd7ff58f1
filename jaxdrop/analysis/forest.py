"""The forest plot of a pooled report."""

from collections.abc import Sequence

import numpy as np

from jaxdrop.analysis import style
from jaxdrop.analysis.effects import Pooled, new_data_set
from jaxdrop.analysis.style import Figures

_ARMS = 12
_STACKED = 3  # More arms stand side by side, so many to a row, across both columns of a paper.


def forest(found: Sequence[Pooled]) -> Figures:
    if not (shown := [one for one in found if one.effects][:_ARMS]):
        return
    names = dict.fromkeys(effect.data for one in shown for effect in one.effects)
    rows = [*names, "pooled", "a new data set"]
    columns = 1 if len(shown) <= _STACKED else _STACKED
    figure, panels = style.panels(len(shown), 0.6 + 0.17 * len(rows), columns=columns)
    figure.set_figwidth(style.COLUMN_INCHES * min(columns, 2))
    for index, (panel, (c, effects)) in enumerate(zip(panels, shown, strict=True)):
        look, y = style.look(index), [rows.index(effect.data) for effect in effects]
        value, low, high = 100 * np.array([(e.value, e.low, e.high) for e in effects]).T
        panel.hlines(y, low, high, color=look["color"], linewidth=1)
        panel.plot(value, y, linestyle="", **look)
        if mean := c.difference:
            pooled, new = len(names), len(names) + 1
            panel.hlines(new, *100 * np.array(new_data_set(mean)), color="#bbbbbb", linewidth=5)
            panel.hlines(pooled, 100 * mean.low, 100 * mean.high, color="black", linewidth=1.6)
            panel.plot(100 * mean.mean, pooled, "D", color="black", markersize=4)
        panel.axvline(0, color="#555555", linewidth=0.8)
        panel.set_yticks(range(len(rows)), [style.short(name, 16) for name in rows])
        title = style.short(f"{c.label} against {c.baseline}", 40 if columns == 1 else 30)
        panel.set(ylim=(len(rows) - 0.4, -0.6), title=title)
    figure.supxlabel("relative difference (%; left is better)", fontsize="medium")
    caption = (
        "Each data set's difference and the pooled one, with 95% intervals. The grey bar is "
        "where a new data set would fall."
    )
    yield "forest", caption, figure
