"""A study's runs by point, and the choice among points on validation data."""

import collections
import dataclasses
import math
from collections.abc import Collection, Sequence

import numpy as np

from jaxdrop.analysis.criterion import Criterion
from jaxdrop.analysis.statistics import Estimate, summarize
from jaxdrop.store.points import DEFAULT_ARM, Point, identity, spell, varying
from jaxdrop.store.results import Results
from jaxdrop.store.run import Run


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Group:
    """One run for each seed: those of one point, or with folds those that each fold chose.

    Attributes:
        point: Its point, or the one that most folds chose.
        cell: Its values on the axes of its arm that are not tuned.
        label: Its arm and cell, for people.
        tuned: Its values on the axes that were chosen on validation data.
        rivals: The groups that it was chosen from.
    """

    point: Point
    runs: list[Run]
    criterion: Criterion
    cell: Point = dataclasses.field(default_factory=dict)
    label: str = ""
    tuned: Point = dataclasses.field(default_factory=dict)
    rivals: Sequence["Group"] = ()

    @property
    def arm(self) -> str:
        return self.point["arm"]

    def count(self, status: str) -> int:
        return sum(run.status == status for run in self.runs)

    def final(self, column: str) -> dict[int, float]:
        """Each seed's value at the epoch that counts, where it has one."""
        values = {run.seed: self.criterion.value(run, column) for run in self.runs}
        return {seed: value for seed, value in values.items() if math.isfinite(value)}

    def estimate(self, column: str) -> Estimate | None:
        return summarize(values) if (values := self.final(column)) else None

    def on(self, split: str) -> Estimate | None:
        """The estimate of the study's metric."""
        return self.estimate(f"{split}_{self.criterion.metric}")

    @property
    def rank(self) -> tuple[float, float]:
        """Less is better. A seed that diverged, or has no value, ranks worst.

        An error has a worst value, 100%. Under any other metric, fewer such seeds come first.
        """
        criterion = self.criterion
        values = [*self.final(f"validation_{criterion.metric}").values()]
        lost = len(self.runs) - self.count("unfinished") - len(values)
        if criterion.metric == "error":
            values, lost = values + [1.0] * lost, 0
        if not values:
            return math.inf, math.inf
        return lost / (lost + len(values)), criterion.sign * float(np.mean(values))


def groups_by_arm(results: Results, criterion: Criterion) -> dict[str, list[Group]]:
    runs: list[list[Run]] = [[] for _ in results.points]
    for run in results.runs:
        runs[run.point].append(run)
    arms: dict[str, list[Group]] = {}
    for point, own in zip(results.points, runs, strict=True):
        arms.setdefault(point["arm"], []).append(Group(point=point, runs=own, criterion=criterion))
    return arms


def best_at_each(groups: Sequence[Group], names: Collection[str]) -> list[Group]:
    """For each combination of these settings' values, the group that is best on validation data."""
    cells: dict[str, list[Group]] = {}
    for group in groups:
        cells.setdefault(identity([group.point.get(name) for name in names]), []).append(group)
    return [best_of(rivals) for rivals in cells.values()]


def best_of(rivals: Sequence[Group]) -> Group:
    """With folds, each seed chooses alone: its validation rows are other seeds' test rows."""
    runs = [run for group in rivals for run in group.runs]
    if not (runs and runs[0].manifest.data.by_seed):
        return dataclasses.replace(min(rivals, key=lambda group: group.rank), rivals=rivals)
    by_seed: dict[int, list[Group]] = {}
    for run in runs:
        alone = Group(point=run.settings, runs=[run], criterion=rivals[0].criterion)
        by_seed.setdefault(run.seed, []).append(alone)
    chosen = [min(by_seed[seed], key=lambda group: group.rank).runs[0] for seed in sorted(by_seed)]
    commonest = collections.Counter(run.point for run in chosen).most_common(1)[0][0]
    point = next(run.settings for run in chosen if run.point == commonest)
    return dataclasses.replace(rivals[0], point=point, runs=chosen, rivals=rivals)


def choose(groups: Sequence[Group], tune: Collection[str]) -> list[Group]:
    """One arm's best point at each value of its other axes."""
    axes = varying([group.point for group in groups])
    others = [name for name in axes if name not in tune]
    winners = best_at_each(groups, others)
    shown = independent_axes([{name: g.point.get(name) for name in others} for g in winners])
    return [
        dataclasses.replace(
            group,
            cell={name: group.point.get(name) for name in others},
            label=_label(group.arm, {name: group.point.get(name) for name in shown}),
            tuned={name: group.point.get(name) for name in axes if name in tune},
        )
        for group in winners
    ]


def _label(arm: str, cell: Point) -> str:
    return describe(cell) if cell and arm == DEFAULT_ARM else f"{arm} {describe(cell)}".strip()


def independent_axes(points: Sequence[Point]) -> list[str]:
    """The settings that vary, less those that merely follow others, as `hidden` follows `model`."""

    def distinct(names: list[str]) -> int:
        return len({repr([point.get(name) for name in names]) for point in points})

    axes = varying(points)
    total = distinct(axes)
    for name in ["epochs", *reversed(axes)]:  # What comes first is the likeliest to follow.
        if distinct(rest := [other for other in axes if other != name]) == total:
            axes = rest
    return axes


def describe(settings: Point) -> str:
    return " ".join(f"{name}={spell(value)}" for name, value in settings.items())


def in_words(text: str) -> str:
    """For a paper: `hidden_keep=0.5` as `hidden keep 0.5`."""
    return " ".join(text.replace("_", " ").replace("=", " ").split())
