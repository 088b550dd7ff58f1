"""The figure of a profile: arms by data sets, legible in print and to colour-blind readers."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from jaxdrop.analysis import style
from jaxdrop.analysis.profile import Cell, by_arm
from jaxdrop.analysis.style import Figures
from jaxdrop.store.points import in_words

_DEEPEST = 30  # The effect, in percent, that has the full colour.
_SHADES = {"better": "Blues", "worse": "Oranges"}


def heat_map(found: Sequence[Cell], names: Sequence[str]) -> Figures:
    """A decided cell is coloured, bold and has an arrow, so nothing rests on colour alone."""
    if not (rows := by_arm(found)):
        return
    size = 1.5 + 0.62 * max(len(names), 3), 0.75 + 0.21 * len(rows)
    figure = Figure(figsize=size, layout="constrained")
    panel = figure.subplots()
    for y, row in enumerate(rows.values()):
        for x, name in enumerate(names):
            if name not in row:
                continue
            percent, verdict = 100 * np.expm1(row[name].effect), row[name].comparison.verdict
            fill, look = "#f4f4f4", {"color": "#777777"}
            text = f"{percent:+.0f}" if abs(percent) >= 9.95 else f"{percent:+z.1f}"
            if verdict in _SHADES:
                depth = 0.3 + 0.65 * np.sqrt(min(abs(percent) / _DEEPEST, 1))
                fill = colormaps[_SHADES[verdict]](depth)
                look = {"color": "white" if depth > 0.66 else "black", "weight": "bold"}
                text = f"{'▼' if verdict == 'better' else '▲'} {text}"
            panel.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, fc=fill, ec="white", lw=1.2))
            text = text.replace("-", "\N{MINUS SIGN}")
            panel.text(x, y, text, ha="center", va="center", fontsize=7, **look)  # type: ignore[arg-type]

    firsts = [next(iter(row.values())) for row in rows.values()]
    for y in range(1, len(rows)):
        if firsts[y].group.source != firsts[y - 1].group.source:
            panel.axhline(y - 0.5, color="black", linewidth=0.6)
    panel.set(xlim=(-0.5, len(names) - 0.5), ylim=(len(rows) - 0.5, -0.5), frame_on=False)
    panel.set_xticks(range(len(names)), [style.short(name, 10) for name in names])
    panel.set_yticks(range(len(rows)), [in_words(label)[:24] for label in rows])
    for label, one in zip(panel.get_yticklabels(), firsts, strict=True):
        label.set(weight="bold" if one.group.is_the_users else "normal")
        label.set(style="italic" if one.group.source == "reference" else "normal")
    panel.tick_params(length=0, labeltop=True, labelbottom=False)
    panel.grid(False)
    baseline = style.short(firsts[0].base.label)
    figure.supxlabel(f"% against {baseline}:  ▼ better,  ▲ worse,  grey undecided", fontsize=7)
    caption = (
        f"Each arm's effect against {baseline} on each data set, in percent. Pale cells are "
        "undecided, and empty ones have no meaning. Your own arms are in bold."
    )
    yield "profile", caption, figure
