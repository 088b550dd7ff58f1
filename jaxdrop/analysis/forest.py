"""The forest plot of a pooled report."""

from collections.abc import Sequence

import numpy as np

from jaxdrop.analysis import style
from jaxdrop.analysis.effects import Pooled, new_data_set
from jaxdrop.analysis.style import Figures

_ARMS = 12


def forest(found: Sequence[Pooled]) -> Figures:
    if not (shown := [one for one in found if one.effects][:_ARMS]):
        return
    figure, panels = style.panels(
        len(shown), 0.75 + 0.17 * max(len(one.effects) + 1 for one in shown)
    )
    for index, (panel, (c, effects)) in enumerate(zip(panels, shown, strict=True)):
        look, rows = style.look(index), [style.short(effect.data, 16) for effect in effects]
        value, low, high = 100 * np.array([(e.value, e.low, e.high) for e in effects]).T
        panel.hlines(range(len(rows)), low, high, color=look["color"], linewidth=1)
        panel.plot(value, range(len(rows)), linestyle="", **look)
        if mean := c.difference:
            panel.hlines(
                len(rows), *100 * np.array(new_data_set(mean)), color="#bbbbbb", linewidth=5
            )
            panel.hlines(len(rows), 100 * mean.low, 100 * mean.high, color="black", linewidth=1.6)
            panel.plot(100 * mean.mean, len(rows), "D", color="black", markersize=4)
            rows.append("pooled")
        panel.axvline(0, color="#555555", linewidth=0.8)
        panel.set_yticks(range(len(rows)), rows)
        panel.set(
            ylim=(len(rows) - 0.4, -0.6), title=style.short(f"{c.label} against {c.baseline}", 40)
        )
    panels[-1].set(xlabel="relative difference (%; left is better)")
    caption = (
        "Each data set's difference and the pooled one, with 95% intervals. The grey bar is "
        "where a new data set would fall."
    )
    yield "forest", caption, figure
