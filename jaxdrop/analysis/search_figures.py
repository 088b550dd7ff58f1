"""The figure of a search's trials. It yields `(name, caption, figure)` if it has the data."""

import numpy as np

from jaxdrop.analysis import style
from jaxdrop.analysis.study import Study
from jaxdrop.analysis.style import Figures
from jaxdrop.store.points import in_words
from jaxdrop.store.ranges import by_layer, ranges_in

_SETTINGS = 6
_DOTS = 200  # An arm, beside the chosen ones.
_FAINT: dict = {"alpha": 0.35, "mew": 0, "ms": 2.2}
_OUTLINED: dict = {"mec": "black", "mew": 0.5, "zorder": 3}


def trials(study: Study) -> Figures:
    """With more than two arms, their dots would hide each other, so only the choices are drawn."""
    criterion, groups = (
        study.criterion,
        [group for group in study.groups if group.source == "trained"],
    )
    groups = groups[: len(style.COLOURS)]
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
    more = (
        f" Only the first {len(groups)} arms are shown."
        if study.groups[len(style.COLOURS) :]
        else ""
    )
    caption = f"Each setting against the validation {criterion.name} of {which}."
    yield "trials", caption + more, figure
