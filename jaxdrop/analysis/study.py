"""Did it help? A study's choices made, and each arm compared with the baseline."""

import copy
import dataclasses
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdrop.analysis import pairing
from jaxdrop.analysis.compare import Comparison, judge, paired
from jaxdrop.analysis.criterion import Criterion
from jaxdrop.analysis.groups import Group, best_at_each, comparable
from jaxdrop.analysis.selection import table_of
from jaxdrop.choices import COVERS, SELECTIONS
from jaxdrop.core.tasks import TASKS
from jaxdrop.data.dataset import reported_targets
from jaxdrop.errors import InputError, check_choice, suggest
from jaxdrop.store.folder import read_margins
from jaxdrop.store.manifest import RecordedMethod
from jaxdrop.store.points import PLAIN, Point, setting_names, varying
from jaxdrop.store.recorded import with_recorded
from jaxdrop.store.run import Run
from jaxdrop.store.stored import StoredRuns

MARGIN = 0.1  # For the error, in percentage points. No other metric has a default.
TUNE = ("learning_rate",)


def check_options(points: Sequence[Point], options: Mapping[str, Any]) -> None:
    if (baseline := options.get("baseline")) is not None:
        check_choice("baseline arm", baseline, dict.fromkeys(point["arm"] for point in points))
    if (margin := options.get("margin")) is not None and not 0 < margin < math.inf:
        raise InputError(f"margin is {margin}. Give a difference above 0, such as {MARGIN}.")
    for name in options.get("tune") or ():
        check_choice("setting to tune", name, setting_names(points)[1:])
    check_choice("select", options.get("select", "last"), SELECTIONS)
    check_choice("covers", options.get("covers", "examples"), COVERS)


class Study:
    """One data set's runs, with the choices made and the comparisons judged.

    Its options are those of `report`. One that is None is what the folder remembers. `recorded`
    says which of the folder's recorded methods join its own runs: "none", the "baseline" or "all".
    They have no score for each example, so beside them all intervals cover seeds alone.

    Attributes:
        table: A row for each run, as `selection.table_of` makes it.
        arms: The points of each arm. A search is one point, with its ranges.
        groups: One for each arm and value of its axes that are not tuned.
        superseded: Those whose runs were since made longer. Some may be in `groups` too.
        other_task: Those of `groups` that solve another task than the baseline.
        pairs: The two sides of each of the `comparisons`.
    """

    def __init__(self, stored: StoredRuns, recorded: str = "none", **given: Any) -> None:
        self.stored, self.data = stored, stored.manifest.data
        if not (stored.points or recorded == "all"):
            raise InputError(f"{stored.workdir} has only recorded runs. Name its suite's folder.")
        options = _with_remembered(stored, {k: v for k, v in given.items() if v is not None})
        methods = _recorded_methods(stored, recorded, options)
        points, runs = with_recorded(stored, methods)
        if given.get("baseline") is None and all(
            p["arm"] != options.get("baseline") for p in points
        ):
            options.pop("baseline", None)  # It is a recorded method that has not joined.
        check_options(points, options)
        self.record_versions = {method["version"] for method in methods.values()}
        self.criterion = _criterion(stored, options["metric"], options.get("select") == "best")
        self.covers = "seeds" if methods else options.get("covers", "examples")
        self.folds = self.data.folds
        self.margin = options.get("margin", MARGIN if options["metric"] == "error" else None)
        # Without validation data there is nothing fair to choose on, so every value is shown.
        self.can_choose = "validation" in self.data.sizes
        self.tune: Collection[str] = options.get("tune", TUNE) if self.can_choose else ()
        self.table = table_of(runs, points, self.criterion)
        self.arms: dict[str, list[Point]] = {}
        for point in self.table.drop_duplicates("candidate")["point"]:
            self.arms.setdefault(point["arm"], []).append(point)
        self.baseline = options.get("baseline") or (PLAIN if PLAIN in methods else points[0]["arm"])

        chosen: list[Group] = []
        for arm, rows in self.table.groupby("arm", sort=False):
            tuned = [name for name in varying(self.arms[arm]) if name in self.tune]
            others = [name for name in varying(self.arms[arm]) if name not in tuned]
            for group in best_at_each(rows, others, self.criterion, tuned):
                chosen_only = group.source != "trained" and methods[arm]["chosen_only"]
                chosen.append(dataclasses.replace(group, chosen_only=chosen_only))
        chosen.sort(key=lambda group: group.source == "trained")
        self.superseded = pairing.superseded(chosen, stored.length_axes)
        met = pairing.pairs(chosen, self.superseded, self.baseline)
        self.pairs = [(group, base) for group, base in met if self._same_task(group, base)]
        # A group is shown as it was compared, at the largest budget that it was compared at.
        sides = sorted((side for pair in self.pairs for side in pair), key=lambda g: g.budget)
        compared = {side.label: side for side in sides}
        self.groups = [
            compared.get(g.label, g)
            for g in chosen
            if g.label in compared or g not in self.superseded
        ]
        bases = [group for group in chosen if group.arm == self.baseline]
        self.other_task = [g for g in self.groups if not any(self._same_task(g, b) for b in bases)]

    @functools.cached_property
    def comparisons(self) -> list[Comparison]:
        margin = self.margin and self.margin / self.criterion.factor
        unjudged = [paired(group, base, self.covers) for group, base in self.pairs]
        return [
            dataclasses.replace(c, seeds_needed=math.ceil(c.seeds_needed / self.folds) * self.folds)
            if c.seeds_needed and self.folds
            else c
            for c in judge(unjudged, margin, self.criterion.sign)
        ]

    @property
    def chosen_runs(self) -> set[Run]:
        """Those that the table and the verdicts rest on."""
        sides = (side for pair in self.pairs for side in pair)
        return {run for group in (*self.groups, *sides) for run in group.runs}

    def best_at_each(
        self, arm: str, names: Sequence[str], held: Point | None = None
    ) -> list[Group]:
        """Of an arm's points that have the `held` values, the best at each value of `names`."""
        rows = self.table[self.table["arm"] == arm]
        fits = rows["point"].map(lambda p: all(p.get(k) == v for k, v in (held or {}).items()))
        return best_at_each(rows[fits], names, self.criterion)

    def contenders(self, arm: str | None = None) -> list[Group]:
        """An arm's groups, or those of the baseline's task, the best on validation data first."""
        old = {group.label for group in self.superseded}
        groups = [g for g in self.groups if g.label not in old and arm in (None, g.arm)]
        first = next(g for g in self.groups if g.arm == (arm or self.baseline))
        rivals, seeds = comparable({g: g.ended_seeds for g in groups if self._same_task(g, first)})
        return sorted(rivals, key=lambda group: group.rank(seeds))

    def after(self, trials: int) -> "Study":
        """With the pairs to expect from fewer trials a seed. Intervals cover seeds alone."""
        fewer = copy.copy(self)
        vars(fewer).pop("comparisons", None)
        sides = {side: side.after(trials) for pair in self.pairs for side in pair}
        whole = [pair for pair in self.pairs if not any(side.chosen_only for side in pair)]
        fewer.pairs, fewer.covers = [(sides[group], sides[base]) for group, base in whole], "seeds"
        return fewer

    @functools.cached_property
    def beside(self) -> list[Criterion]:
        """What the task reports beside the study's metric: each target's, or the perplexity."""
        task, recorded = TASKS[self.data.task], self.stored.metrics
        names = [*reported_targets(self.data), *(("loss", "perplexity") if task.perplexity else ())]
        return [
            Criterion(metric=name, **recorded[name])
            for name in names
            if name in recorded and name != self.criterion.metric
        ]

    def mean(self, group: Group, split: str, metric: str | None = None) -> float:
        """Of a metric. Where differences count every test row equally, so does this."""
        values = group.final(f"{split}_{metric or self.criterion.metric}")
        weights = None
        if self.folds and self.covers == "examples" and split == "test":
            rows = [run.per_example("examples/row") for run in group.runs if run.seed in values]
            weights = [np.sum(ids >= 0) for ids in rows if ids is not None]
        usable = weights if weights and len(weights) == len(values) else None
        return float(np.average(list(values.values()), weights=usable)) if values else math.nan

    def guess(self) -> float | None:
        """The test score of a model that ignores its inputs, if all arms have one task."""
        column = f"test_{self.criterion.metric}"
        scores = [of_seed[column] for of_seed in self.stored.trivial.values() if column in of_seed]
        one_against_rest = any(group.point.get("positive_class") for group in self.groups)
        if not scores or (one_against_rest and len(self.data.classes) > 2):
            return None
        return float(np.mean(scores))

    def _same_task(self, a: Group, b: Group) -> bool:
        """Telling one class from the rest is not telling all apart, unless there are only two."""
        same = a.point.get("positive_class") == b.point.get("positive_class")
        return same or len(self.data.classes) == 2


def _recorded_methods(
    stored: StoredRuns, which: str, options: Mapping[str, Any]
) -> dict[str, RecordedMethod]:
    if which == "none" or not (record := stored.manifest.recorded):
        return {}
    if options["metric"] != record["metric"] or options.get("select") == "best":
        if which == "baseline":
            return {}
        raise InputError(
            f"The recorded methods on {stored.name} have only their last {record['metric']}. To "
            "judge them in another way, run the suite with --norecorded."
        )
    methods = {method["point"]["arm"]: method for method in record["methods"]}
    named = {options.get("baseline", PLAIN), *(point["arm"] for point in stored.points)}
    return {arm: method for arm, method in methods.items() if which == "all" or arm in named}


def _with_remembered(stored: StoredRuns, given: dict[str, Any]) -> dict[str, Any]:
    manifest = stored.manifest
    remembered: dict[str, Any] = {"metric": manifest.metric}
    remembered |= {"select": "best"} if manifest.best_by else {}
    remembered |= manifest.analysis
    # A margin is in its metric's unit. The last report's replaces the sweep's.
    margins = {remembered["metric"]: remembered.pop("margin", None)} | read_margins(stored.workdir)
    margin = margins.get(given.get("metric", remembered["metric"]))
    return remembered | ({"margin": margin} if margin else {}) | given


def _criterion(stored: StoredRuns, metric: str, best: bool) -> Criterion:
    if metric not in stored.metrics:
        if metric in stored.columns:
            named = suggest(metric.partition("_")[2], stored.metrics)
            raise InputError(
                f"{metric!r} is a column of results.csv, but no metric. A metric has a column for "
                f"each split, and is named without that. {named}"
            )
        raise InputError(
            f"The runs did not record the metric {metric!r}. {suggest(metric, stored.metrics)} "
            "brier, calibration, auc and your own are recorded if they are the sweep's metric."
        )
    if best and "validation" not in stored.manifest.data.sizes:
        raise InputError("select=best needs a validation split, and these runs have none.")
    finished = [run for run in stored.runs if run.status == "ok"]
    if best and any(len(run.history["epoch"]) < run.epoch for run in finished):
        raise InputError(
            "select=best needs an evaluation at every epoch, and these runs have fewer. Run the "
            "sweep with --select=best, in another workdir."
        )
    criterion = Criterion(metric=metric, best=best, **stored.metrics[metric])
    costs = criterion.sign * np.array([criterion.value(run, f"test_{metric}") for run in finished])
    worst = max(costs[np.isfinite(costs)], default=math.nan)
    return dataclasses.replace(criterion, worst=criterion.sign * float(worst))
