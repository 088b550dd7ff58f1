"""The study's table, as plain text and as files. Users' names stay text in each."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from jaxdrop.analysis import latex
from jaxdrop.analysis.budget import Curve
from jaxdrop.analysis.compare import Comparison
from jaxdrop.analysis.criterion import Criterion
from jaxdrop.analysis.groups import Group
from jaxdrop.analysis.study import Study
from jaxdrop.analysis.wording import coverage, effort
from jaxdrop.store.files import write_atomically
from jaxdrop.store.points import Row, describe
from jaxdrop.store.tidy import cell

Table = list[list[str]]  # The first row is the header.
COMPARISON_COLUMNS = (
    *("arm", "baseline", "label", "baseline_label", "metric", "pairs", "mean", "low", "high"),
    *("p_value", "p_equivalent", "margin", "verdict", "covers", "tuning", "cost"),
)
COLUMNS_BESIDE = 6  # More figures than these are listed in the notes.


def study_table(study: Study) -> Table:
    """A row for each comparison and each group without one. Empty columns are left out."""
    criterion = study.criterion
    named = f"{criterion.name} %" if criterion.unit == "%" else criterion.name
    searched = study.stored.searched
    beside = study.beside if len(study.beside) <= COLUMNS_BESIDE else []
    header = [
        *("arm", "most chosen" if study.folds or searched else "chosen", "seeds", "trials"),
        *("diverged trials", "diverged", "unfinished"),
        *(f"{split} {named} ± sd" for split in ("validation", "test")),
        *(other.title("test") for other in beside),
        *("against", "cost", "difference (95% interval)", "verdict"),
    ]
    by_label: dict[str, list[Comparison]] = {}
    for comparison in study.comparisons:
        by_label.setdefault(comparison.label, []).append(comparison)
    rows = []
    for group in study.groups:
        start = [
            group.label,
            describe(group.tuned, 4),
            str(len(group.runs)),
            str(group.budget or 1) if searched else "",
            f"{group.share_diverged:.0%}" if searched else "",
            *(str(group.count(status) or "") for status in ("diverged", "unfinished")),
            *(_mean_and_sd(study, group, split) for split in ("validation", "test")),
            *(figure_beside(study, group, other) for other in beside),
        ]
        judged = by_label.get(group.label, [])
        role = "baseline" if study.comparisons and group.arm == study.baseline else ""
        ambiguous = len(judged) > 1 or "epochs=" in group.label
        for end in [_judgement(study, c, ambiguous) for c in judged] or [["", "", "", role]]:
            rows.append(start + end)
    filled = [i for i in range(len(header)) if any(row[i] for row in rows)]
    return [[row[i] for i in filled] for row in (header, *rows)]


def budget_table(study: Study, curves: Sequence[Curve]) -> Table:
    """Empty without a search."""
    rows = [
        [c.label, str(budget), str(len(c.differences)), study.criterion.interval(c.difference)]
        for curve in curves
        for budget, c in curve.items()
        if c.difference
    ]
    return [["arm", "trials", "pairs", "difference (95% interval)"], *rows] if rows else []


def comparison_rows(study: Study) -> list[Row]:
    metric, margin = study.criterion.metric, study.margin and study.margin / study.criterion.factor
    return [
        comparison_row(c, group.arm, base.arm, metric, margin, effort(group, base))
        for c, (group, base) in zip(study.comparisons, study.pairs, strict=True)
    ]


def comparison_row(
    c: Comparison, arm: str, baseline: str, metric: str, margin: float | None, tuning: str
) -> Row:
    """In the units that are stored: an error and its margin are fractions."""
    return (
        {"arm": arm, "baseline": baseline, "label": c.label, "baseline_label": c.baseline}
        | {"metric": metric, "pairs": len(c.differences)}
        | {name: getattr(c.difference, name, math.nan) for name in ("mean", "low", "high")}
        | {"p_value": c.p_value, "p_equivalent": c.p_equivalent, "margin": margin or math.nan}
        | ({"dataset": c.dataset} if c.dataset else {})
        | {"verdict": c.verdict, "covers": c.covers, "tuning": tuning, "cost": c.cost}
    )


def caption(study: Study) -> str:
    counts = sorted({len(group.runs) for group in study.groups})
    seeds = f"{counts[0]} to {counts[-1]}" if counts[1:] else counts[0]
    epoch = "best validation" if study.criterion.best else "last"
    text = f"Mean {study.criterion.name} at the {epoch} epoch, over {seeds} seeds"
    text += f" in {study.folds} folds." if study.folds else "."
    if covered := sorted({coverage(study, c.covers) for c in study.comparisons}):
        text += (
            f" Differences are paired by seed; their 95% intervals cover {' or '.join(covered)}."
        )
    how = " or ".join(list(dict.fromkeys(effort(*pair) for pair in study.pairs))[:3])
    return f"{text} Arms are compared {how}." if how else text


def figure_beside(study: Study, group: Group, other: Criterion) -> str:
    mean = study.mean(group, "test", other.metric)
    return other.number(mean) if math.isfinite(mean) else ""


def _mean_and_sd(study: Study, group: Group, split: str) -> str:
    if not (found := group.on(split)):
        return ""
    mean, sd = (group.criterion.number(x, found.mean) for x in (study.mean(group, split), found.sd))
    return f"{mean} ± {sd}" if found.n > 1 else mean


def _judgement(study: Study, comparison: Comparison, name_baseline: bool) -> list[str]:
    return [
        comparison.baseline if name_baseline else "",
        f"{comparison.cost:.1f}" if math.isfinite(comparison.cost) else "",
        study.criterion.interval(comparison.difference) if comparison.difference else "",
        comparison.verdict,
    ]


def write(folder: Path, table: Table, caption: str) -> None:
    """One data set's table. In LaTeX, a difference is bold if its verdict is better or worse."""
    write_atomically(folder / "table.md", as_markdown(table))
    header, *rows = table
    named = [[name[0].upper() + name[1:] for name in header]]
    named += [[latex.readable(row[0]), *row[1:]] for row in rows]
    bold = [(i, len(row) - 2) for i, row in enumerate(table) if row[-1] in ("better", "worse")]
    write_atomically(folder / "table.tex", latex.as_latex(named, caption, "results", bold))


def write_comparisons(folder: Path, rows: list[Row]) -> None:
    cells = as_frame(rows).astype(object).map(cell)
    write_atomically(folder / "comparisons.csv", cells.to_csv(index=False))


def as_frame(comparisons: list[Row]) -> pd.DataFrame:
    """In a suite that is not pooled, each row has its `dataset` too."""
    first = ["dataset"] if any("dataset" in row for row in comparisons) else []
    return pd.DataFrame(comparisons, columns=[*first, *COMPARISON_COLUMNS])


def as_text(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def as_markdown(table: Table) -> str:
    def escape(text: str) -> str:
        text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
        return re.sub(r"[\\`*|\[\]$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)

    header, *rows = (list(map(escape, row)) for row in table)
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))
