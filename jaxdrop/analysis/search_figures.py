"""The figures of a search. Each function yields `(name, caption, figure)` if it has the data."""

import numpy as np

from jaxdrop.analysis import style
from jaxdrop.analysis.study import Study
from jaxdrop.analysis.style import Figures
from jaxdrop.store.points import in_words
from jaxdrop.store.ranges import by_layer, ranges_in

_SETTINGS = 6
_BARRED = 3  # With more curves than this, intervals at every budget would hide them.
_DOTS = 200  # An arm, beside the chosen ones.
_FAINT: dict = {"alpha": 0.35, "mew": 0, "ms": 2.2}
_OUTLINED: dict = {"mec": "black", "mew": 0.5, "zorder": 3}


def budget(study: Study) -> Figures:
    criterion, lines = study.criterion, {}
    curves = [curve for curve in study.by_budget if all(c.difference for c in curve.values())]
    if not curves:
        return
    figure, (panel,) = style.panels(1, 2.0)
    rows = [group.label for group in study.groups]
    is_crowded = len(curves) > _BARRED
    barred = slice(-1 if is_crowded else 0, None)
    for number, curve in enumerate(curves):
        found = [c.difference for c in curve.values() if c.difference]
        low, mean, high = criterion.factor * np.array([(d.low, d.mean, d.high) for d in found]).T
        x = np.array(list(curve)) * 1.05 ** (number - (len(curves) - 1) / 2)  # Side by side.
        label = curve[max(curve)].label
        look = style.look(rows.index(label))
        panel.vlines(x[barred], low[barred], high[barred], color=look["color"], linewidth=1)
        lines[style.short(label)] = panel.plot(x, mean, **look)[0]
    budgets = sorted({n for curve in curves for n in curve})
    panel.axhline(0, color="#555555", linewidth=0.8)
    panel.set_xscale("log")
    panel.set_xticks(budgets, list(map(str, budgets)))
    panel.set_xticks([], minor=True)
    panel.set(xlabel="trials a seed", ylabel=style.difference_title(criterion, study.baseline))
    style.legend(figure, lines)
    which = " at the whole budget" if is_crowded else ""
    caption = f"The difference after each seed's first trials, with 95% intervals{which}."
    yield "budget", f"{caption} Only the whole budget carries a verdict.", figure


def trials(study: Study) -> Figures:
    """With more than two arms, their dots would hide each other, so only the choices are drawn."""
    criterion, groups = study.criterion, study.groups[: len(style.COLOURS)]
    searched = {name: r for g in groups if g.count("ok") for name, r in ranges_in(g.point).items()}
    if not (names := list(searched)[:_SETTINGS]):
        return
    column, lines = f"validation_{criterion.metric}", {}
    figure, panels = style.panels(len(names), 1.3, columns=2)
    for index, group in enumerate(groups):
        finished = [run for run in group.tried["run"] if run.status == "ok"]
        chosen = [run for run in group.runs if run.status == "ok"]
        look: dict = style.look(index) | {"linestyle": ""}
        layers = [(finished[:: len(finished) // _DOTS + 1], _FAINT)] if len(groups) <= 2 else []
        for runs, emphasis in (*layers, (chosen, _OUTLINED)):
            settings = [by_layer(run.settings) for run in runs]
            y = [criterion.factor * criterion.value(run, column) for run in runs]
            for panel, name in zip(panels, names, strict=False):
                if name in ranges_in(group.point):
                    x = [values.get(name, np.nan) for values in settings]
                    (lines[style.short(group.label)],) = panel.plot(x, y, **look | emphasis)
    for panel, name in zip(panels, names, strict=False):
        panel.update_datalim([(end, 1) for end in searched[name]["between"]], updatey=False)
        style.search_x(panel, searched[name]["scale"])
        panel.set(xlabel=in_words(name))
    style.log_y_if_wide(panels[0], [line for panel in panels for line in panel.lines])
    figure.supylabel(criterion.title("validation"), fontsize="medium")
    style.legend(figure, lines)
    which = "each seed's choice" if groups[2:] else "the trials, with each seed's choice outlined"
    more = f" Only the first {len(groups)} arms are shown." if study.groups[len(groups) :] else ""
    caption = f"Each setting against the validation {criterion.name} of {which}."
    yield "trials", caption + more, figure
