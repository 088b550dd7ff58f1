"""The report's figures. Each function yields `(name, caption, figure)` if it has the data."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxdrop.analysis import search_figures, style, tuning_figures
from jaxdrop.analysis.budget import Curve
from jaxdrop.analysis.groups import Group
from jaxdrop.analysis.statistics import Estimate, summarize, within_reach
from jaxdrop.analysis.study import Study
from jaxdrop.analysis.style import Figures
from jaxdrop.analysis.wording import coverage
from jaxdrop.errors import InputError
from jaxdrop.store.points import Point, describe, in_words, independent_axes, rounded, spell

_ROWS = 24
_TICKS = 7
_BANDS = 3  # With more curves than this, their intervals would hide them.


def all_figures(study: Study, budgets: Sequence[Curve]) -> Figures:
    criterion = study.criterion
    title = style.difference_title(criterion, study.baseline)
    yield from seeds(study)
    yield from tuning_figures.budget(
        budgets, lambda difference: criterion.factor * difference, title
    )
    for draw in (search_figures.trials, curves, tracked, along_axes, heat_maps, features):
        yield from draw(study)


def _shown(study: Study, most: int, *, recorded: bool = False) -> tuple[list[Group], str]:
    """The groups that have finished runs; if too many, the best on validation data."""
    groups = [group for group in study.groups if group.count("ok")]
    groups = [group for group in groups if recorded or group.source == "trained"]  # With curves.
    best = set(sorted(groups, key=lambda group: group.rank())[:most])
    note = f" Only the {most} of {len(groups)} rows that are best on validation data are shown."
    return [group for group in groups if group in best], note if groups[most:] else ""


def _mean_and_interval(values: list[float]) -> Sequence[float]:
    mean = within_reach(summarize(values), values)
    return mean.low, mean.mean, mean.high


def _quartiles(values: list[float]) -> Sequence[float]:
    """One seed's sharpness may be a hundred times the others', and would decide a mean."""
    return np.quantile(values, [0.25, 0.5, 0.75]).tolist()


def draw_curves(
    panel: Axes,
    groups: Sequence[Group],
    column: str,
    factor: int,
    less: str | None = None,
    summary: Callable[[list[float]], Sequence[float]] = _mean_and_interval,
) -> dict[str, Any]:
    """Each group's `summary` over seeds of a column, or of that column less the column `less`."""
    lines = {}
    for index, group in enumerate(groups):
        values: dict[int, list[float]] = {}
        for history in (run.history for run in group.runs if run.status == "ok"):
            series = history[column] - (history[less] if less else 0)
            for epoch, value in zip(history["epoch"], series, strict=True):
                if math.isfinite(value):
                    values.setdefault(epoch, []).append(factor * value)
        epochs, look = sorted(values), style.look(index)
        low, middle, high = np.reshape([summary(values[epoch]) for epoch in epochs], (-1, 3)).T
        if len(groups) <= _BANDS:
            panel.fill_between(epochs, low, high, color=look["color"], alpha=0.18, linewidth=0)
        line = panel.plot(epochs, middle, markevery=len(epochs) // 11 + 1, **look)
        lines[style.short(group.label)] = line[0]
    panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if not less:
        style.log_y_if_wide(panel)
    return lines


def curves(study: Study) -> Figures:
    groups, note = _shown(study, len(style.COLOURS))
    if not groups:
        return
    criterion, unit = study.criterion, study.stored.metrics["loss"]["unit"]
    shown = {"train_loss": (f"training loss ({unit})" if unit else "training loss", 1)} | {
        f"{split}_{criterion.metric}": (criterion.title(split), criterion.factor)
        for split in study.data.sizes
        if split != "train"
    }
    figure, panels = style.panels(len(shown), 1.6)
    for panel, (column, (title, factor)) in zip(panels, shown.items(), strict=True):
        lines = draw_curves(panel, groups, column, factor)
        panel.set(ylabel=style.short(title, 26))
    panels[-1].set(xlabel="epoch")
    style.legend(figure, lines)
    bands = ", with 95% intervals over seeds alone" * (len(groups) <= _BANDS)
    yield "curves", f"Learning curves: means{bands}.{note}", figure


def tracked(study: Study) -> Figures:
    (groups, note), probes = _shown(study, len(style.COLOURS)), study.stored.manifest.probes
    if not (groups and probes):
        return
    criterion, held_out = study.criterion, list(study.data.sizes)[-1]
    figure, panels = style.panels(len(probes) + 1, 1.4)
    gap = {"column": f"{held_out}_{criterion.metric}", "less": f"train_{criterion.metric}"}
    shown: dict[str, Any] = {name: {"column": name, "factor": 1} for name in probes}
    shown[f"gap: {criterion.title(held_out)} minus training"] = gap | {"factor": criterion.factor}
    for panel, (title, what) in zip(panels, shown.items(), strict=True):
        lines = draw_curves(panel, groups, summary=_quartiles, **what)
        scale = " (log scale)" * (panel.get_yscale() == "log")
        panel.set(ylabel=style.short(title + scale, 22))
    panels[-1].set(xlabel="epoch")
    style.legend(figure, lines)
    what = "medians over seeds" + ", with quartiles" * (len(groups) <= _BANDS)
    panels[0].set_title(what, fontsize="small")
    yield "tracked", f"What was tracked in the chosen runs: {what}.{note}", figure


def seeds(study: Study) -> Figures:
    criterion, (groups, note) = study.criterion, _shown(study, _ROWS, recorded=True)
    if not (groups := [group for group in groups if group.on("test")]):
        return
    row = {group.label: i for i, group in enumerate(groups)}
    # An arm that meets several points of the baseline shows the first; the table has all.
    pairs = {c.label: c for c in reversed(study.comparisons) if c.label in row and c.difference}
    figure, panels = style.panels(1 + bool(pairs), 0.6 + 0.32 * max(len(groups), 2))
    for i, group in enumerate(groups):
        _strip(panels[0], i, group.final(f"test_{criterion.metric}"), criterion.factor, i)
    _name_rows(panels[0], list(row), criterion.title("test"))
    caption = f"Each seed's test {criterion.name}, with the mean in black."
    if pairs:
        labels, panel = [label for label in row if label in pairs], panels[1]
        for i, pair in enumerate(pairs[label] for label in labels):
            _strip(panel, i, pair.differences, criterion.factor, row[pair.label])
            assert pair.difference
            ends = criterion.factor * np.array([pair.difference.low, pair.difference.high])
            panel.plot(ends, [i, i], color="black", linewidth=1.6)
        panel.axvline(0, color="#555555", linewidth=0.8)
        side = "right" if criterion.higher_is_better else "left"
        _name_rows(panel, labels, style.difference_title(criterion, study.baseline, better=side))
        covered = " or ".join(sorted({coverage(study, pair.covers) for pair in pairs.values()}))
        caption += f" Below, differences paired by seed, with 95% intervals over {covered}."
        if study.margin:
            panel.axvspan(-study.margin, study.margin, color="#dddddd", alpha=0.6, zorder=0)
            caption += " The grey band is the margin."
    yield "seeds", caption + note, figure


def _strip(panel: Axes, y: int, values: dict[int, float], factor: int, index: int) -> None:
    points = factor * np.array(list(values.values()))
    jitter = np.linspace(-0.3, 0.3, len(points) + 2)[1:-1]
    alpha = 0.7 if len(points) < 100 else 0.25
    panel.plot(points, y + jitter, linestyle="", alpha=alpha, mew=0, **style.look(index))
    panel.plot(points.mean(), y, "|", color="black", markersize=10, mew=1.6)


def _name_rows(panel: Axes, labels: list[str], title: str) -> None:
    panel.set_yticks(range(len(labels)), map(style.short, labels))
    panel.set(xlabel=title, ylim=(len(labels) - 0.5, -0.5))
    panel.xaxis.set_major_locator(MaxNLocator(5))


def _axes_by_arm(study: Study) -> dict[str, list[str]]:
    """Showing one axis means choosing on the others, which only validation data may do."""
    axes = {arm: independent_axes(points) for arm, points in study.arms.items()}
    return {arm: names for arm, names in axes.items() if study.can_choose or len(names) < 2}


def _ordered(points: Sequence[Point], name: str) -> list[Any]:
    values = list({spell(point.get(name)): point.get(name) for point in points}.values())
    return sorted(values) if all(type(value) in (int, float) for value in values) else values


def _ticks(
    values: list[Any], places: Sequence[float], logarithmic: bool = False
) -> tuple[list[float], list[str]]:
    """As many as have room."""
    along, kept = np.log(places) if logarithmic else np.asarray(places), [0]
    for i in range(1, len(values)):
        if along[i] - along[kept[-1]] >= np.ptp(along) / _TICKS:
            kept.append(i)
    return [places[i] for i in kept], [in_words(spell(rounded(values[i], 3))) for i in kept]


def _slice(study: Study, arm: str, name: str, axes: Sequence[str]) -> tuple[list[Group], str]:
    """An arm's groups along one axis, the others held at their best; and those values, in words."""
    if not (others := [other for other in axes if other != name]):
        return study.best_at_each(arm, [name]), ""
    (best,) = study.best_at_each(arm, [])
    held = {other: best.point.get(other) for other in others}
    if len(along := study.best_at_each(arm, [name], held)) > 1:
        return along, describe(held, 3)
    return study.best_at_each(arm, [name]), f"the best {' and '.join(others)} for each"


def along_axes(study: Study) -> Figures:
    axes, criterion = _axes_by_arm(study), study.criterion
    splits = [split for split in study.data.sizes if split != "train"]
    found_axes = dict.fromkeys(n for names in axes.values() for n in names) if splits else ()
    for name in found_axes:
        arms = [arm for arm in axes if name in axes[arm]][: len(style.COLOURS)]
        values = _ordered([point for arm in arms for point in study.arms[arm]], name)
        numeric = all(type(value) in (int, float) for value in values)
        places = values if numeric else range(len(values))
        slices = {arm: _slice(study, arm, name, axes[arm]) for arm in arms}
        logarithmic = numeric and style.suits_a_log_scale(values)
        figure, panels = style.panels(len(splits), 1.8)
        for panel, split in zip(panels, splits, strict=True):
            lines = {}
            for arm in arms:
                found: dict[float, Estimate] = {
                    places[values.index(group.point.get(name))]: within_reach(error, [error.mean])
                    for group in slices[arm][0]
                    if (error := group.on(split))
                }
                x, look = sorted(found), style.look(list(study.arms).index(arm))
                low, mean, high = (
                    [criterion.factor * getattr(found[at], part) for at in x]
                    for part in ("low", "mean", "high")
                )
                panel.vlines(x, low, high, color=look["color"], linewidth=1)
                lines[style.short(f"{arm} {slices[arm][1]}")] = panel.plot(x, mean, **look)[0]
            if logarithmic:
                panel.set_xscale("log")
            panel.set_xticks(*_ticks(values, places, logarithmic))
            panel.set_xticks([], minor=True)
            panel.set(ylabel=style.short(criterion.title(split), 26), xlabel=in_words(name))
            style.log_y_if_wide(panel)
        style.legend(figure, lines)
        held = "; ".join(f"{arm} at {in_words(at)}" for arm, (_, at) in slices.items() if at)
        rest = f" Other axes are at their best on validation data: {held}." if held else ""
        if held and len(arms) == 1:
            panels[0].set_title(in_words(slices[arms[0]][1]))
        caption = (
            f"Mean {criterion.name} against {in_words(name)}, with 95% intervals over seeds alone."
        )
        yield "by_" + re.sub(r"\W", "_", name), caption + rest, figure


def heat_maps(study: Study) -> Figures:
    axes = {arm: names for arm, names in _axes_by_arm(study).items() if len(names) > 1}
    arms = list(axes)[:6]
    if not arms:
        return
    criterion = study.criterion
    groups = {arm: study.best_at_each(arm, axes[arm][:2]) for arm in arms}
    means = [e.mean for arm in arms for g in groups[arm] if (e := g.on("validation"))]
    # One scale for all arms, capped, since one failed corner would flatten every other colour.
    low, middle, high = criterion.factor * np.quantile(means or [0], [0, 0.5, 1])
    top = min(high, 3 * middle) if middle > 0 and not criterion.higher_is_better else high
    figure, panels = style.panels(len(arms), 2.5)
    for panel, arm in zip(panels, arms, strict=True):
        names = axes[arm][:2]
        across, up = (_ordered(study.arms[arm], name) for name in names)
        values, marks = np.full((len(up), len(across)), np.nan), {}
        for group in groups[arm]:
            at = up.index(group.point.get(names[1])), across.index(group.point.get(names[0]))
            mean, lost = group.on("validation"), group.count("diverged")
            values[at] = criterion.factor * mean.mean if mean else np.nan
            marks[at] = [f"{values[at]:.3g}"] if mean else []
            if lost:
                marks[at].append(f"{lost} lost")
        image = panel.imshow(values, origin="lower", aspect="auto", cmap="cividis")
        image.set_clim(low, top)
        for at, texts in marks.items() if max(values.shape) <= _TICKS else ():
            colour = "white" if values[at] < (low + top) / 2 else "black"
            look: Any = {"ha": "center", "va": "center", "color": colour, "fontsize": 7}
            panel.text(at[1], at[0], "\n".join(texts), **look)
        panel.set_xticks(*_ticks(across, range(len(across))))
        panel.set_yticks(*_ticks(up, range(len(up))))
        title = style.short(arm, 40) if len(study.arms) > 1 else ""
        panel.set(title=title, xlabel=in_words(names[0]), ylabel=in_words(names[1]))
        panel.grid(False)
        extend = "max" if (values > top).any() else "neither"
        figure.colorbar(image, label=criterion.title("validation"), extend=extend)
    caption = f"Mean validation {criterion.name} over two axes; any others are at their best."
    yield "heat_map", f"{caption} Diverged runs are counted as lost.", figure


def features(study: Study) -> Figures:
    shape = study.data.example_shape
    if len(shape) < 2 or shape[2:] not in ([], [1], [3]):
        return
    sheets = {}
    for group in _shown(study, 4)[0]:
        run = next(run for run in group.runs if run.status == "ok")
        try:
            params = run.params
            kernel = params["layer_0"]["kernel"]
        except (InputError, LookupError):  # No weights were kept, or the model is a user's own.
            continue
        if len(kernel) == math.prod(shape):
            names = study.data.classes if len(params) == 1 and kernel.shape[1] > 1 else ()
            sheets[f"{style.short(group.label, 40)}, seed {run.seed}"] = kernel.T[:10], names
    if not sheets:
        return
    figure, panels = style.panels(len(sheets), 0.75)
    for panel, (title, (units, names)) in zip(panels, sheets.items(), strict=True):
        tiles = units / np.abs(units).max(axis=1, keepdims=True).clip(1e-12)
        tiles = np.pad(
            tiles.reshape(len(units), *shape[:2], -1) / 2 + 0.5,
            ((0, 0), (0, 0), (0, 1), (0, 0)),
            constant_values=1,
        )
        panel.imshow(np.hstack(list(tiles)), cmap="gray", vmin=0, vmax=1, interpolation="nearest")
        panel.set_xticks(
            [(shape[1] + 1) * (i + 0.5) - 1 for i in range(len(names[:10]))],
            [name[:5] for name in names[:10]],
        )
        panel.set(yticks=[], frame_on=False)
        panel.set_title(title, loc="left")
        panel.grid(False)
    yield "features", "Incoming weights of the first layer's first units; grey is zero.", figure
