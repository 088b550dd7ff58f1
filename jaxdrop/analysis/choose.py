"""A study's runs in groups, and the choice among those on validation data."""

import collections
import dataclasses
import math
from collections.abc import Collection, Sequence

import numpy as np

from jaxdrop.analysis.criterion import Criterion
from jaxdrop.analysis.statistics import Estimate, summarize
from jaxdrop.errors import InputError
from jaxdrop.store.history import trial_rank
from jaxdrop.store.points import DEFAULT_ARM, Point, identity, spell, varying
from jaxdrop.store.ranges import ranges_in
from jaxdrop.store.results import Results
from jaxdrop.store.run import Run


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Group:
    """One run for each seed: those of one point, or those that each seed chose.

    Attributes:
        point: Its point, or the one that most seeds chose. In a search, it has the ranges.
        cell: Its values on the axes of its arm that are not tuned.
        label: Its arm and cell, for people.
        tuned: Its values on the axes that were chosen on validation data.
        rivals: The groups that it was chosen from.
        set_aside: Those that had too few seeds to compete.
        trials: Every run of its point's search.
        budget: How many of those each seed chose from. It is 0 where there is no search.
    """

    point: Point
    runs: list[Run]
    criterion: Criterion
    cell: Point = dataclasses.field(default_factory=dict)
    label: str = ""
    tuned: Point = dataclasses.field(default_factory=dict)
    rivals: Sequence["Group"] = ()
    set_aside: Sequence["Group"] = ()
    trials: Sequence[Run] = ()
    budget: int = 0

    @property
    def arm(self) -> str:
        return self.point["arm"]

    @property
    def candidates(self) -> list[Run]:
        """Every run that it was chosen from."""
        return [
            run
            for rival in self.rivals or [self]
            for run in rival.trials or rival.runs
            if not rival.budget or run.settings["trial"] <= rival.budget
        ]

    @property
    def settings_tried(self) -> int:
        """By each seed."""
        return sum(rival.budget or 1 for rival in self.rivals or [self])

    @property
    def ended_seeds(self) -> set[int]:
        return {run.seed for run in self.runs if run.status != "unfinished"}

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

    def rank(self, seeds: Collection[int] | None = None) -> tuple[float, float]:
        """On these seeds, less is better. A seed that diverged, or has no value, ranks worst.

        An error has a worst value, 100%. Under any other metric, fewer such seeds come first.
        """
        criterion, seeds = self.criterion, self.ended_seeds if seeds is None else seeds
        values = [
            v for seed, v in self.final(f"validation_{criterion.metric}").items() if seed in seeds
        ]
        lost = len(self.ended_seeds.intersection(seeds)) - len(values)
        if criterion.metric == "error":
            values, lost = values + [1.0] * lost, 0
        if not values:
            return math.inf, math.inf
        return lost / (lost + len(values)), criterion.sign * float(np.mean(values))


def groups_by_arm(results: Results, criterion: Criterion) -> dict[str, list[Group]]:
    """A group for each point, or for all the trials of one, of which each seed takes its best."""
    points = [
        {k: v for k, v in point.items() if k != "trial"} if ranges_in(point) else point
        for point in results.points
    ]
    keys = [identity(point) if ranges_in(point) else i for i, point in enumerate(points)]
    runs: dict[str | int, list[Run]] = {key: [] for key in keys}
    for run in results.runs:
        runs[keys[run.point]].append(run)
    arms: dict[str, list[Group]] = {}
    for key, point in dict(zip(keys, points, strict=True)).items():
        group = Group(point=point, runs=runs[key], criterion=criterion)
        if ranges_in(point) and group.runs:
            group = dataclasses.replace(
                group, trials=group.runs, budget=_budget_reached(group.runs)
            )
            group = _best_trials(group, group.budget)
        arms.setdefault(point["arm"], []).append(group)
    return arms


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


def at_budget(group: Group, budget: int) -> Group:
    """The chosen group, had each seed stopped its search after this many trials."""
    if not group.budget:
        return group
    chosen = best_of([_best_trials(g, budget) if g.trials else g for g in group.rivals])
    tuned = {name: chosen.point.get(name) for name in group.tuned}
    return dataclasses.replace(
        chosen, cell=group.cell, label=group.label, tuned=tuned, set_aside=group.set_aside
    )


def best_at_each(groups: Sequence[Group], names: Collection[str]) -> list[Group]:
    """For each combination of these settings' values, the group that is best on validation data."""
    cells: dict[str, list[Group]] = {}
    for group in groups:
        cells.setdefault(identity([group.point.get(name) for name in names]), []).append(group)
    return [best_of(rivals) for rivals in cells.values()]


def best_of(groups: Sequence[Group]) -> Group:
    """In a search each seed chooses alone, and so repeats the whole procedure.

    So does a fold, whose validation rows are other folds' test rows.
    """
    rivals, seeds = comparable(groups)
    set_aside = [group for group in groups if group not in rivals and group.ended_seeds]
    budget = min((group.budget for group in rivals if group.budget), default=0)
    rivals = [_best_trials(group, budget) if group.budget > budget else group for group in rivals]
    runs, criterion = [run for group in rivals for run in group.runs], groups[0].criterion
    if rivals[1:]:
        _check_defined(runs, criterion)
    if not (runs and (runs[0].manifest.searched or runs[0].manifest.data.by_seed)):
        best = min(rivals, key=lambda group: group.rank(seeds))
        return dataclasses.replace(best, rivals=rivals, set_aside=set_aside)
    chosen = _each_seeds_best(runs, criterion)
    source = {id(run): group for group in rivals for run in group.runs}
    commonest = collections.Counter(source[id(run)] for run in chosen).most_common(1)[0][0]
    return dataclasses.replace(
        commonest, runs=chosen, rivals=rivals, set_aside=set_aside, budget=budget
    )


def comparable(groups: Sequence[Group]) -> tuple[list[Group], set[int]]:
    """The groups that share enough seeds to be ranked on them, and those seeds.

    Enough is half of what the fullest has, and two if that has two. One lucky seed must not win.
    """
    fullest_first = sorted(groups, key=lambda group: -len(group.ended_seeds))
    shared, kept = fullest_first[0].ended_seeds, set[Group]()
    enough = max(len(shared) / 2, min(len(shared), 2))
    for group in fullest_first:
        if len(shared & group.ended_seeds) >= enough:
            shared, kept = shared & group.ended_seeds, kept | {group}
    return [group for group in groups if group in kept], shared


def _budget_reached(trials: Sequence[Run]) -> int:
    """How many trials, from the first, have ended for every seed that has begun."""
    ended = {(run.seed, run.settings["trial"]) for run in trials if run.status != "unfinished"}
    begun, budget = [seed for seed, trial in ended if trial == 1], 1
    while begun and all((seed, budget + 1) in ended for seed in begun):
        budget += 1
    return budget if begun else max(run.settings["trial"] for run in trials)


def _best_trials(group: Group, budget: int) -> Group:
    """Beyond the budget that the group has reached, only trials that have ended count."""
    tried = [
        run
        for run in group.trials
        if run.settings["trial"] <= budget
        and (run.status != "unfinished" or run.settings["trial"] <= group.budget)
    ]
    _check_defined(tried, group.criterion)
    return dataclasses.replace(group, runs=_each_seeds_best(tried, group.criterion), budget=budget)


def _each_seeds_best(runs: Sequence[Run], criterion: Criterion) -> list[Run]:
    def rank(run: Run) -> tuple:
        if not run.manifest.searched:
            return Group(point=run.settings, runs=[run], criterion=criterion).rank()
        # An unfinished trial sorts first, and so keeps its seed from choosing yet.
        judged_by = criterion.metric, criterion.higher_is_better, criterion.best
        return run.status != "unfinished", trial_rank(run.history, run.settings, *judged_by)

    by_seed: dict[int, list[Run]] = {}
    for run in runs:
        by_seed.setdefault(run.seed, []).append(run)
    return [min(by_seed[seed], key=rank) for seed in sorted(by_seed)]


def _check_defined(runs: Sequence[Run], criterion: Criterion) -> None:
    column = f"validation_{criterion.metric}"
    finished = [run for run in runs if run.status == "ok"]
    if finished and all(math.isnan(criterion.value(run, column)) for run in finished):
        raise InputError(
            f"No run of arm {runs[0].settings['arm']!r} has a validation {criterion.name}, so that "
            "cannot choose among its settings. Use another metric."
        )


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


def describe(settings: Point, digits: int = 7) -> str:
    return " ".join(f"{name}={spell(rounded(value, digits))}" for name, value in settings.items())


def rounded(value: object, digits: int) -> object:
    if isinstance(value, list):
        return [rounded(item, digits) for item in value]
    return float(f"{value:.{digits}g}") if isinstance(value, float) else value


def in_words(text: str) -> str:
    """For a paper: `hidden_keep=0.5` as `hidden keep 0.5`."""
    return " ".join(text.replace("_", " ").replace("=", " ").split())
