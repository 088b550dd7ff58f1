"""A study's runs by point, and the choice among points on validation error."""

import dataclasses
import math
from collections.abc import Collection, Sequence

import numpy as np

from jaxdrop.analysis.statistics import Estimate, summarize
from jaxdrop.results.manifest import DEFAULT_ARM, Point, identity
from jaxdrop.results.results import Results
from jaxdrop.results.run import HISTORY, Run
from jaxdrop.results.table import spell, varying


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Group:
    """The runs of one point.

    Attributes:
        cell: Its values on the axes of its arm that are not tuned.
        label: Its arm and cell, for people.
        tuned: Its values on the axes that were chosen on validation error.
    """

    point: Point
    runs: list[Run]
    cell: Point = dataclasses.field(default_factory=dict)
    label: str = ""
    tuned: Point = dataclasses.field(default_factory=dict)

    @property
    def arm(self) -> str:
        return self.point["arm"]

    def count(self, status: str) -> int:
        return sum(run.status == status for run in self.runs)

    def final(self, metric: str) -> dict[int, float]:
        """Each seed's last value, for the runs that reached their last epoch."""
        column = HISTORY.index(metric)
        values = {run.seed: run._history[-1, column] for run in self.runs if run.status == "ok"}
        return {seed: float(value) for seed, value in values.items() if math.isfinite(value)}

    def estimate(self, metric: str) -> Estimate | None:
        return summarize(values) if (values := self.final(metric)) else None

    @property
    def validation_score(self) -> float:
        """Mean validation error, with a diverged seed as wholly wrong: a choice pays for them."""
        errors = [*self.final("validation_error").values(), *[1.0] * self.count("diverged")]
        return float(np.mean(errors)) if errors else math.inf


def groups_by_arm(results: Results) -> dict[str, list[Group]]:
    runs: dict[int, list[Run]] = {}
    for run in results.runs:
        runs.setdefault(id(run.settings), []).append(run)
    arms: dict[str, list[Group]] = {}
    for point in results.points:
        arms.setdefault(point["arm"], []).append(Group(point=point, runs=runs.get(id(point), [])))
    return arms


def best_at_each(groups: Sequence[Group], names: Collection[str]) -> list[Group]:
    """For each combination of these settings' values, the group with least validation error."""
    cells: dict[str, list[Group]] = {}
    for group in groups:
        cells.setdefault(identity([group.point.get(name) for name in names]), []).append(group)
    return [min(rivals, key=lambda group: group.validation_score) for rivals in cells.values()]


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
