"""The tables of a pooled report: the arms in order, and each arm on each data set."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from jaxdrop.analysis import tables
from jaxdrop.analysis.compare import Comparison
from jaxdrop.analysis.effects import Pooled, record_versions
from jaxdrop.analysis.study import Study
from jaxdrop.errors import listed
from jaxdrop.store.files import write_atomically

_CAPTION = "Mean test scores of the chosen runs. The best of each row is in bold."
_HEADER = (
    *("arm", "effect (95% interval)", "verdict"),
    *("wins", "losses", "data sets", "cost", "source"),
)
_RUNS = {True: "recorded", False: "trained"}
_COLUMNS = ["dataset", "arm", "metric", "mean", "sd", "trivial", "effect"]


def in_percent(mean: float, low: float = math.nan, high: float = math.nan) -> str:
    """An effect and its interval, which are logarithms of ratios."""
    mean, low, high = (100 * math.expm1(min(r, 100)) for r in (mean, low, high))
    return f"{mean:+.1f}%" + (f" ({low:+.1f} to {high:+.1f})" if high < 1e40 else "")


def best_first(found: Sequence[Pooled]) -> list[Pooled]:
    """Those with too few data sets for a mean come last."""
    return sorted(found, key=lambda one: getattr(one.comparison.difference, "mean", math.inf))


def leaderboard(found: Sequence[Pooled]) -> tables.Table:
    """A win is a data set on which the arm's mean is better than the baseline's."""
    bases = {c.baseline: any(e.base.recorded_by for e in effects) for c, effects in found}
    rows = [
        (0.0, [name, "", "baseline", "", "", "", "1.0", _RUNS[recorded]])
        for name, recorded in bases.items()
    ]
    for one in found:
        c, values = one.comparison, [effect.value for effect in one.effects]
        d, counts = c.difference, (sum(r < 0 for r in values), sum(r > 0 for r in values))
        row = [
            f"{c.label} against {c.baseline}" if len(bases) > 1 else c.label,
            in_percent(d.mean, d.low, d.high) if d else "",
            *(c.verdict, *map(str, counts), str(len(values))),
            f"{c.cost:.1f}" if math.isfinite(c.cost) else "",
            _RUNS[bool(one.recorded_by)],
        ]
        rows.append((d.mean if d else math.inf, row))
    table = [[*_HEADER], *(row for _, row in sorted(rows, key=lambda entry: entry[0]))]
    return table if any(row[-1] == _RUNS[True] for row in table) else [row[:-1] for row in table]


def each_data_set(found: Sequence[Pooled]) -> tables.Table:
    return [["arm", "data", "metric", "pairs", "effect (95% interval)", "verdict"]] + [
        [
            *(c.label, e.data, e.group.criterion.name, str(len(e.comparison.differences))),
            in_percent(e.value, e.low, e.high),
            "" if e.group.recorded_by or e.base.recorded_by else e.comparison.verdict,
        ]
        for c, effects in found
        for e in effects
    ]


def write(
    folder: Path, studies: Mapping[str, Study], found: Sequence[Pooled], pairs: Sequence[Comparison]
) -> None:
    """`by_dataset.csv`, `by_dataset.tex` and `pairs.csv`."""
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
    compared = [tables.comparison_row(c, c.label, c.baseline, "relative", None, "") for c in pairs]
    kept = ["arm", "baseline", "pairs", "mean", "low", "high", "p_value", "verdict"]
    write_atomically(folder / "pairs.csv", pd.DataFrame(compared, columns=kept).to_csv(index=False))


def _as_latex(scores: pd.DataFrame, studies: Mapping[str, Study]) -> str:
    arms = list(scores["arm"].unique())
    table, bold = [["data set", "metric", *arms]], set()
    for name, rows in scores.groupby("dataset", sort=False):
        criterion, means = (
            studies[name].criterion,
            dict(zip(rows["arm"], rows["mean"], strict=True)),
        )
        best = min(means.values(), key=lambda mean: criterion.sign * mean)
        bold |= {(len(table), 2 + arms.index(arm)) for arm in means if means[arm] == best}
        cells = [criterion.number(means[arm], best) if arm in means else "" for arm in arms]
        table.append([name, criterion.title("test").removeprefix("test "), *cells])
    groups = [group for study in studies.values() for group in study.groups]
    trained = listed(dict.fromkeys(g.label for g in groups if not g.recorded_by))
    versions = record_versions(studies)
    but = f" but {trained}" if trained else ""
    source = f" All arms{but} were recorded by jaxdrop {versions}." if versions else ""
    return tables.as_latex(table, _CAPTION + source, bold)
