"""A suite that is not averaged: a cell for each arm and data set, and where each arm helps."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxdrop.analysis import latex, tables
from jaxdrop.analysis.compare import Comparison, judge
from jaxdrop.analysis.effects import floored_scores
from jaxdrop.analysis.groups import Group
from jaxdrop.analysis.leaderboard import in_percent
from jaxdrop.analysis.statistics import summarize
from jaxdrop.analysis.study import Study
from jaxdrop.errors import listed
from jaxdrop.store.files import write_atomically
from jaxdrop.store.tidy import cell as as_text

_DECIDED = ("better", "worse")
KEY = "A star marks an effect whose verdict is better or worse. Below zero is better."


class Cell(NamedTuple):
    """`comparison.differences` has `log((a + 0.05 t) / (b + 0.05 t))` for each seed."""

    comparison: Comparison
    group: Group
    base: Group

    @property
    def is_trained(self) -> bool:
        return self.group.source == "trained"

    @property
    def effect(self) -> float:
        return self.comparison.difference.mean if self.comparison.difference else math.nan


def cells(studies: Mapping[str, Study], margin: float | None = None, more: int = 0) -> list[Cell]:
    """Holm's method runs once over the arms that train, and once a data set over the others.

    While a suite runs, `more` is the number of trained cells that are still to come.
    """
    families: dict[str, list[Cell]] = {}
    unjudged = [
        _cell(name, study, *pair) for name, study in studies.items() for pair in study.pairs
    ]
    for one in unjudged:
        families.setdefault("" if one.is_trained else one.comparison.dataset, []).append(one)
    judged: dict[int, Comparison] = {}
    for name, family in families.items():
        verdicts = judge([one.comparison for one in family], margin, more=0 if name else more)
        judged |= {id(one): c for one, c in zip(family, verdicts, strict=True)}
    return [one._replace(comparison=judged[id(one)]) for one in unjudged]


def _cell(name: str, study: Study, group: Group, base: Group) -> Cell:
    scores = floored_scores(name, study, group, base)
    ratios = {seed: math.log(a / b) for seed, (a, b) in scores.items()}
    comparison = Comparison(
        label=group.label,
        baseline=base.label,
        dataset=name,
        differences=ratios,
        difference=summarize(ratios) if ratios else None,
        diverged=(len(group.lost_seeds), len(base.lost_seeds)),
        trials=max(group.budget, base.budget),
        cost=group.flops / base.flops,
    )
    return Cell(comparison, group, base)


def by_arm(found: Sequence[Cell]) -> dict[str, dict[str, Cell]]:
    """The arms that train come first, and the references last."""
    several_baselines = len({one.base.label for one in found}) > 1
    rows: dict[str, dict[str, Cell]] = {}
    for one in sorted(found, key=lambda one: (not one.is_trained, one.group.source == "reference")):
        c = one.comparison
        label = f"{c.label} against {c.baseline}" if several_baselines else c.label
        if c.difference:
            rows.setdefault(label, {})[c.dataset] = one
    return rows


def table(found: Sequence[Cell], names: Sequence[str]) -> tables.Table:
    """A cell is empty where its arm has no meaning."""

    def text(one: Cell | None) -> str:
        star = "*" if one and one.comparison.verdict in _DECIDED else ""
        return f"{in_percent(one.effect)}{star}" if one else ""

    rows = [["arm", *names, "source"]]
    for label, row in by_arm(found).items():
        sources = dict.fromkeys(one.group.source for one in row.values())
        rows.append([label, *(text(row.get(name)) for name in names), ", ".join(sources)])
    return rows if any(not one.is_trained for one in found) else [row[:-1] for row in rows]


def details(found: Sequence[Cell]) -> tables.Table:
    return [["arm", "data", "metric", "seeds", "effect (95% interval)", "verdict"]] + [
        [label, name, one.group.criterion.name, str(d.n), interval(one), one.comparison.verdict]
        for label, row in by_arm(found).items()
        for name, one in row.items()
        if (d := one.comparison.difference)
    ]


def interval(one: Cell) -> str:
    d = one.comparison.difference
    return in_percent(d.mean, d.low, d.high) if d else ""


def sentences(found: Sequence[Cell], studies: Mapping[str, Study]) -> Iterator[str]:
    """For each arm that trains: where it helps and harms, and how the standard methods do there."""
    words = {
        "better": "helps on",
        "worse": "harms on",
        "equivalent": "is equivalent on",
        "identical": "changes nothing on",
        "undecided": "is undecided on",
        "none": "has no verdict on",
    }
    for label, row in by_arm([one for one in found if one.is_trained]).items():
        parts = []
        for verdict, verb in words.items():
            places = [
                f"{name} {interval(one)}" if verdict in _DECIDED else name
                for name, one in row.items()
                if one.comparison.verdict == verdict
            ]
            parts += [f"{verb} {', '.join(places)}"] if places else []
        baseline = listed(dict.fromkeys(one.base.label for one in row.values()))
        first = f"Against {baseline}, {label} {'; '.join(parts)}."
        yield " ".join([first, *_beside_the_best(row, found, studies)])


def _beside_the_best(
    row: Mapping[str, Cell], found: Sequence[Cell], studies: Mapping[str, Study]
) -> Iterator[str]:
    """Where the arm helps, or if it helps nowhere, where it comes nearest to that."""
    places = [name for name, one in row.items() if one.comparison.verdict == "better"]
    best = {}
    for name in places or [min(row, key=lambda name: row[name].effect)]:
        standard = [
            o for o in found if o.comparison.dataset == name and o.group.source == "recorded"
        ]
        if standard:
            best[name] = min(standard, key=lambda one: one.effect)
    met = [_cell(k, studies[k], row[k].group, best[k].group).comparison for k in best]
    for c in judge(met, None):
        ending = "neither is shown to beat the other"
        if c.verdict in _DECIDED:
            ending = f"{c.label} is {c.verdict} than that"
        yield (
            f"On {c.dataset}, the best standard method is {c.baseline}, at "
            f"{in_percent(best[c.dataset].effect)}, and {ending}."
        )


def write(folder: Path, found: Sequence[Cell], names: Sequence[str], caption: str) -> None:
    """`profile.csv`, `table.md` and `table.tex`."""
    rows = [
        (name, as_text(label), d.mean, d.low, d.high, one.comparison.verdict, one.group.source)
        for label, row in by_arm(found).items()
        for name, one in row.items()
        if (d := one.comparison.difference)
    ]
    columns = ["dataset", "arm", "effect", "low", "high", "verdict", "source"]
    write_atomically(
        folder / "profile.csv", pd.DataFrame(rows, columns=columns).to_csv(index=False)
    )
    write_atomically(folder / "table.md", tables.as_markdown(table(found, names)))

    numbers, bold = [["Method", *map(latex.readable, names)]], set()
    for label, row in by_arm(found).items():
        effects = [100 * np.expm1(row[k].effect) if k in row else None for k in names]
        verdicts = [row[k].comparison.verdict if k in row else "" for k in names]
        bold |= {(len(numbers), i + 1) for i, verdict in enumerate(verdicts) if verdict in _DECIDED}
        numbers.append(
            [latex.readable(label), *("" if e is None else f"{e:+z.1f}" for e in effects)]
        )
    caption += f" {_about_cells(found)}"
    write_atomically(folder / "table.tex", latex.as_latex(numbers, caption, "profile", bold))


def _about_cells(found: Sequence[Cell]) -> str:
    seeds = sorted({d.n for one in found if (d := one.comparison.difference)})
    trials = max((one.comparison.trials for one in found), default=0)
    text = f"A cell has {' or '.join(map(str, seeds))} paired seeds"
    text += f", each with its best of {trials} trials on validation data" if trials else ""
    text += (
        ". It is empty where a method was not run. Bold marks an effect that differs from zero, "
        "after Holm's correction at 5%"
    )
    own = dict.fromkeys(latex.readable(one.comparison.label) for one in found if one.is_trained)
    if own and not all(one.is_trained for one in found):
        text += f": once over the cells of {listed(own)}, and once a column over the recorded rest"
    return f"{text}."


def as_reported(found: Sequence[Cell]) -> list[Comparison]:
    """Those that have a pair of seeds. How many more seeds would decide one is not worked out."""
    with_pairs = (one.comparison for one in found if one.comparison.difference)
    return [dataclasses.replace(c, seeds_needed=None) for c in with_pairs]
