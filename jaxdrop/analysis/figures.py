"""The report's figures. Each function yields `(name, caption, figure)` if it has the data."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxdrop.analysis import style
from jaxdrop.analysis.groups import Group, best_at_each, independent_axes
from jaxdrop.analysis.statistics import Estimate, summarize
from jaxdrop.analysis.study import Study
from jaxdrop.errors import InputError
from jaxdrop.results.table import spell

Figures = Iterator[tuple[str, str, Figure]]
_ROWS = 24
_TICKS = 12


def all_figures(study: Study) -> Figures:
    for draw in (curves, seeds, along_axes, heat_maps, features):
        yield from draw(study)


def _shown(study: Study, most: int) -> tuple[list[Group], str]:
    """The groups that have finished runs; if too many, those with least validation error."""
    groups = [group for group in study.groups if group.count("ok")]
    best = set(sorted(groups, key=lambda group: group.validation_score)[:most])
    note = f" Only the {most} of {len(groups)} rows with least validation error are shown."
    return [group for group in groups if group in best], note if groups[most:] else ""


def draw_curve(panel: Axes, group: Group, metric: str, index: int) -> Any:
    factor = 100 if metric.endswith("error") else 1
    values: dict[int, list[float]] = {}
    for history in (run.history for run in group.runs if run.status == "ok"):
        for epoch, value in zip(history["epoch"], history[metric], strict=True):
            values.setdefault(epoch, []).append(factor * value)
    epochs = sorted(values)
    means = [summarize(values[epoch]) for epoch in epochs]
    look = style.look(index)
    low, high = [m.low for m in means], [m.high for m in means]
    panel.fill_between(epochs, low, high, color=look["color"], alpha=0.18, linewidth=0)
    panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return panel.plot(epochs, [m.mean for m in means], markevery=len(epochs) // 11 + 1, **look)[0]


def curves(study: Study) -> Figures:
    groups, note = _shown(study, len(style.COLOURS))
    if not groups:
        return
    titles = {"train_loss": "training loss (nats)"}
    titles |= {f"{s}_error": f"{s} error (%)" for s in study.data["sizes"] if s != "train"}
    figure, panels = style.panels(len(titles), 3.5)
    for panel, (metric, title) in zip(panels, titles.items(), strict=True):
        lines = {
            style.short(g.label): draw_curve(panel, g, metric, i) for i, g in enumerate(groups)
        }
        panel.set(title=title, xlabel="epoch")
        style.log_y_if_wide(panel)
    style.legend(figure, lines)
    yield "curves", "Learning curves: means over seeds, with 95% intervals." + note, figure


def seeds(study: Study) -> Figures:
    groups, note = _shown(study, _ROWS)
    if not groups or "test" not in study.data["sizes"]:
        return
    row = {group.label: i for i, group in enumerate(groups)}
    pairs = [c for c in study.comparisons if c.label in row and c.differences]
    figure, panels = style.panels(1 + bool(pairs), 1.1 + 0.42 * max(len(groups), 2))
    for i, group in enumerate(groups):
        _strip(panels[0], i, list(group.final("test_error").values()), i)
    panels[0].set_yticks(range(len(groups)), [style.short(group.label) for group in groups])
    panels[0].set(xlabel="test error (%)", ylim=(len(groups) - 0.5, -0.5))
    caption = "Each seed's test error, with the mean and its 95% interval in black."
    if pairs:
        # An arm that meets several points of the baseline shows the first; the table has all.
        for pair in {pair.label: pair for pair in reversed(pairs)}.values():
            _strip(panels[1], row[pair.label], list(pair.differences.values()), row[pair.label])
        panels[1].axvspan(-study.margin, study.margin, color="#dddddd", alpha=0.6, zorder=0)
        panels[1].axvline(0, color="#555555", linewidth=0.8)
        label = f"difference from {style.short(study.baseline)} (points; left is better)"
        panels[1].set(xlabel=label, yticks=[], ylim=panels[0].get_ylim())
        caption += " On the right, differences paired by seed; the grey band is the margin."
    yield "seeds", caption + note, figure


def _strip(panel: Axes, y: int, values: list[float], index: int) -> None:
    points = 100 * np.array(values)
    spread = np.linspace(-0.3, 0.3, len(points) + 2)[1:-1]
    alpha = 0.7 if len(points) < 100 else 0.25
    panel.plot(points, y + spread, linestyle="", alpha=alpha, mew=0, **style.look(index))
    mean = summarize(points)
    panel.plot([mean.low, mean.high], [y, y], color="black", linewidth=1.8)
    panel.plot(mean.mean, y, "|", color="black", markersize=12, mew=1.8)


def _axes_by_arm(study: Study) -> dict[str, list[str]]:
    """Showing one axis means choosing on the others, which only validation data may do."""
    axes = {arm: independent_axes([g.point for g in groups]) for arm, groups in study.arms.items()}
    can_choose = "validation" in study.data["sizes"]
    return {arm: names for arm, names in axes.items() if can_choose or len(names) < 2}


def _ordered(groups: Sequence[Group], name: str) -> list[Any]:
    values = list({spell(g.point.get(name)): g.point.get(name) for g in groups}.values())
    return sorted(values) if all(type(value) in (int, float) for value in values) else values


def _ticks(values: list[Any], places: Sequence[float]) -> tuple[Sequence[float], list[str]]:
    step = math.ceil(len(values) / _TICKS)
    texts = [f"{value:.3g}" if isinstance(value, float) else spell(value) for value in values]
    return places[::step], texts[::step]


def along_axes(study: Study) -> Figures:
    axes = _axes_by_arm(study)
    splits = [split for split in study.data["sizes"] if split != "train"]
    for number, name in enumerate(dict.fromkeys(n for names in axes.values() for n in names), 1):
        arms = [arm for arm in axes if name in axes[arm]][: len(style.COLOURS)]
        values = _ordered([group for arm in arms for group in study.arms[arm]], name)
        numeric = all(type(value) in (int, float) for value in values)
        places = values if numeric else range(len(values))
        figure, panels = style.panels(len(splits), 3.3)
        for panel, split in zip(panels, splits, strict=True):
            lines = {}
            for arm in arms:
                found: dict[float, Estimate] = {
                    places[values.index(group.point.get(name))]: error
                    for group in best_at_each(study.arms[arm], [name])
                    if (error := group.estimate(f"{split}_error"))
                }
                x, look = sorted(found), style.look(list(study.arms).index(arm))
                low, mean, high = (
                    [100 * getattr(found[at], part) for at in x] for part in ("low", "mean", "high")
                )
                panel.vlines(x, low, high, color=look["color"], linewidth=1)
                lines[style.short(arm)] = panel.plot(x, mean, **look)[0]
            if numeric and 0 < 8 * values[0] <= values[-1]:
                panel.set_xscale("log")
            panel.set_xticks(*_ticks(values, places))
            panel.set_xticks([], minor=True)
            panel.set(title=f"{split} error (%)", xlabel=name)
            style.log_y_if_wide(panel)
        style.legend(figure, lines)
        others = any(axes[arm][1:] for arm in arms)
        rest = " Other axes are at their best on validation error." if others else ""
        yield f"axis_{number}", f"Error against {name}, with 95% intervals.{rest}", figure


def heat_maps(study: Study) -> Figures:
    axes = {arm: names for arm, names in _axes_by_arm(study).items() if len(names) > 1}
    arms = list(axes)[:6]
    if not arms:
        return
    means = [e.mean for a in arms for g in study.arms[a] if (e := g.estimate("validation_error"))]
    # One scale for all arms, capped, since one failed corner would flatten every other colour.
    low, middle, high = 100 * np.quantile(means or [0], [0, 0.5, 1])
    top = min(high, 3 * middle) or high
    rows = math.ceil(len(arms) / 2)
    figure, panels = style.panels(min(len(arms), 2), 3.6 * rows, rows)
    for panel, arm in zip(panels, arms, strict=False):
        names = axes[arm][:2]
        across, up = (_ordered(study.arms[arm], name) for name in names)
        errors = np.full((len(up), len(across)), np.nan)
        marks = {}
        for group in best_at_each(study.arms[arm], names):
            at = up.index(group.point.get(names[1])), across.index(group.point.get(names[0]))
            error, lost = group.estimate("validation_error"), group.count("diverged")
            errors[at] = 100 * error.mean if error else np.nan
            marks[at] = [f"{errors[at]:.2f}"] * bool(error) + [f"{lost} diverged"] * bool(lost)
        image = panel.imshow(errors, origin="lower", aspect="auto", cmap="cividis")
        image.set_clim(low, top)
        for at, texts in marks.items() if max(errors.shape) <= 10 else ():
            colour = "white" if errors[at] < (low + top) / 2 else "black"
            panel.text(*at[::-1], "\n".join(texts), ha="center", va="center", color=colour)
        panel.set_xticks(*_ticks(across, range(len(across))))
        panel.set_yticks(*_ticks(up, range(len(up))))
        title = style.short(arm) if len(study.arms) > 1 else ""
        panel.set(title=title, xlabel=names[0], ylabel=names[1])
        panel.grid(False)
        extend = "max" if (errors > top).any() else "neither"
        figure.colorbar(image, label="validation error (%)", extend=extend)
    for panel in panels[len(arms) :]:
        panel.set_visible(False)
    yield "heat_map", "Mean validation error over two axes; any others are at their best.", figure


def features(study: Study) -> Figures:
    shape = study.data["example_shape"]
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
            names = study.results.classes if len(params) == 1 and kernel.shape[1] > 1 else ()
            sheets[f"{style.short(group.label)}, seed {run.seed}"] = kernel.T[:16], names
    if not sheets:
        return
    figure, panels = style.panels(1, 1.15 * len(sheets), len(sheets))
    for panel, (title, (units, names)) in zip(panels, sheets.items(), strict=True):
        tiles = units / np.abs(units).max(axis=1, keepdims=True).clip(1e-12)
        tiles = np.pad(
            tiles.reshape(len(units), *shape[:2], -1) / 2 + 0.5,
            ((0, 0), (0, 0), (0, 1), (0, 0)),
            constant_values=1,
        )
        panel.imshow(np.hstack(list(tiles)), cmap="gray", vmin=0, vmax=1, interpolation="nearest")
        panel.set_xticks(
            [(shape[1] + 1) * (i + 0.5) - 1 for i in range(len(names[:16]))],
            [name[:10] for name in names[:16]],
        )
        panel.set(yticks=[], frame_on=False)
        panel.set_title(title, loc="left")
        panel.grid(False)
    yield "features", "Incoming weights of the first layer's first units; grey is zero.", figure
