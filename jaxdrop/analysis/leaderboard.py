"""The tables of a pooled report: the arms in order, and each arm on each data set."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from jaxdrop.analysis import latex, tables
from jaxdrop.analysis.compare import Comparison
from jaxdrop.analysis.effects import Pooled
from jaxdrop.analysis.study import Study
from jaxdrop.store.files import write_atomically

_HEADER = (
    *("arm", "effect (95% interval)", "verdict"),
    *("wins", "losses", "data sets", "cost", "source"),
)
_COLUMNS = ["dataset", "arm", "metric", "mean", "sd", "trivial", "effect"]


def in_percent(mean: float, low: float = math.nan, high: float = math.nan) -> str:
    """An effect and its interval, which are logarithms of ratios."""
    mean, low, high = (100 * math.expm1(min(r, 100)) for r in (mean, low, high))
    return f"{mean:+z.1f}%" + (f" ({low:+.1f} to {high:+.1f})" if high < 1e40 else "")


def best_first(found: Sequence[Pooled]) -> list[Pooled]:
    return sorted(found, key=lambda one: _place(one, found))


def is_ranked(one: Pooled, found: Sequence[Pooled]) -> bool:
    """An arm that has no mean, or under a third of the data sets, comes after the others."""
    most = max(len(other.effects) for other in found)
    return bool(one.comparison.difference) and len(one.effects) >= most / 3


def _place(one: Pooled, found: Sequence[Pooled]) -> tuple[bool, float]:
    return not is_ranked(one, found), getattr(one.comparison.difference, "mean", math.inf)


def leaderboard(found: Sequence[Pooled]) -> tables.Table:
    """A win is a data set on which the arm's mean is better than the baseline's."""
    bases = {one.comparison.baseline: _source_of_the_baseline(found) for one in found}
    rows = [
        ((False, 0.0), [name, "", "baseline", "", "", "", "1.0", source])
        for name, source in bases.items()
    ]
    for one in found:
        c, values = one.comparison, [effect.value for effect in one.effects]
        d, counts = c.difference, (sum(r < 0 for r in values), sum(r > 0 for r in values))
        row = [
            f"{c.label} against {c.baseline}" if len(bases) > 1 else c.label,
            in_percent(d.mean, d.low, d.high) if d else "",
            *(c.verdict, *map(str, counts), str(len(values))),
            f"{c.cost:.1f}" if math.isfinite(c.cost) else "",
            one.source,
        ]
        rows.append((_place(one, found), row))
    table = [[*_HEADER], *(row for _, row in sorted(rows, key=lambda entry: entry[0]))]
    return table if any(row[-1] != "trained" for row in table[1:]) else [row[:-1] for row in table]


def _source_of_the_baseline(found: Sequence[Pooled]) -> str:
    return ", ".join(sorted({effect.base.source for one in found for effect in one.effects}))


def each_data_set(found: Sequence[Pooled]) -> tables.Table:
    return [["arm", "data", "metric", "pairs", "effect (95% interval)", "verdict"]] + [
        [
            *(c.label, e.data, e.group.criterion.name, str(len(e.comparison.differences))),
            in_percent(e.value, e.low, e.high),
            e.comparison.verdict if e.group.source == e.base.source == "trained" else "",
        ]
        for c, effects in found
        for e in effects
    ]


def write(folder: Path, found: Sequence[Pooled], pairs: Sequence[Comparison], caption: str) -> None:
    """`table.md`, `table.tex` and `pairs.csv`."""
    write_atomically(folder / "table.md", tables.as_markdown(leaderboard(found)))
    rows, bold = [["Method", "Effect (%)", "Low", "High", "Wins", "Losses", "Cost"]], set()
    for c, effects in best_first(found):
        ends = [getattr(c.difference, end, math.nan) for end in ("mean", "low", "high")]
        numbers = [f"{100 * math.expm1(r):+.1f}" if abs(r) < 100 else "" for r in ends]
        counts = [str(sum(sign * effect.value > 0 for effect in effects)) for sign in (-1, 1)]
        bold |= {(len(rows), 1)} if c.verdict in ("better", "worse") else set()
        cost = f"{c.cost:.1f}" if math.isfinite(c.cost) else ""
        rows.append([latex.readable(c.label), *numbers, *counts, cost])
    caption += (
        " Low and High bound a 95% interval, and bold marks an effect that differs from zero after "
        "Holm's correction. Wins and losses count data sets, and the cost is relative arithmetic."
    )
    write_atomically(folder / "table.tex", latex.as_latex(rows, caption, "leaderboard", bold))
    compared = [tables.comparison_row(c, c.label, c.baseline, "relative", None, "") for c in pairs]
    kept = ["arm", "baseline", "pairs", "mean", "low", "high", "p_value", "verdict"]
    write_atomically(folder / "pairs.csv", pd.DataFrame(compared, columns=kept).to_csv(index=False))


def write_scores(folder: Path, studies: Mapping[str, Study], found: Sequence[Pooled]) -> None:
    """`by_dataset.csv` and `by_dataset.tex`."""
    effects = {(e.data, c.label): e.value for c, of_arm in found for e in of_arm}
    effects |= {(e.data, c.baseline): 0.0 for c, of_arm in found for e in of_arm}
    rows = [
        (
            *(name, group.label, study.criterion.metric, study.mean(group, "test"), score.sd),
            *(study.guess(), effects.get((name, group.label))),
        )
        for name, study in studies.items()
        for group in study.groups
        if (score := group.on("test"))
    ]
    scores = pd.DataFrame(rows, columns=_COLUMNS)
    write_atomically(folder / "by_dataset.csv", scores.to_csv(index=False))
    write_atomically(folder / "by_dataset.tex", _as_latex(scores, studies))


def _as_latex(scores: pd.DataFrame, studies: Mapping[str, Study]) -> str:
    """Bold is for a mean that is shown to beat the baseline's, since the least may be luck."""
    sources = {group.label: group.source for study in studies.values() for group in study.groups}
    first = next(iter(studies.values())).baseline
    arms = sorted(scores["arm"].unique(), key=lambda a: (a != first, sources[a] != "trained"))
    table, bold = [["Data set", "Metric", *map(latex.readable, arms)]], set()
    for name, rows in scores.groupby("dataset", sort=False):
        criterion, means = studies[name].criterion, rows.set_index("arm")["mean"]
        better = [c.label for c in studies[name].comparisons if c.verdict == "better"]
        bold |= {(len(table), 2 + arms.index(arm)) for arm in better}
        cells = [criterion.number(means[a], means.min()) if a in means else "" for a in arms]
        table.append([latex.readable(name), criterion.title("test").removeprefix("test "), *cells])
    caption = (
        f"Mean test scores of the chosen runs. Bold marks those that beat {latex.readable(first)} "
        "on that data set, after Holm's correction at 5%."
    )
    return latex.as_latex(table, caption, "by-dataset", bold)
