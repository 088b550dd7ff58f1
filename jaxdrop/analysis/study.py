"""Did it help? A study's choices made, and each arm compared with the baseline."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jaxdrop.analysis.choose import Group, choose, groups_by_arm
from jaxdrop.analysis.compare import judge, paired
from jaxdrop.analysis.criterion import Criterion
from jaxdrop.choices import COVERS, SELECTIONS
from jaxdrop.errors import InputError, check_choice, suggest
from jaxdrop.store.points import Point, identity, setting_names
from jaxdrop.store.results import Results

MARGIN = 0.1  # For the error, in percentage points. No other metric has a default.
TUNE = ("learning_rate",)
# Settings that change what is asked, not how it is answered.
_TASK_SETTINGS = ("positive_class",)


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
    """Results, with the choices made and the comparisons judged.

    Its options are those of `report`. One that is None is what the folder remembers.

    Attributes:
        arms: Every point's group, by arm.
        groups: The chosen ones: one for each arm and value of its axes that are not tuned.
        other_task: The labels of those that solve another task than the baseline.
    """

    def __init__(self, results: Results, **given: Any) -> None:
        self.results, self.data = results, results.manifest.data
        options = _with_remembered(results, {k: v for k, v in given.items() if v is not None})
        check_options(results.points, options)
        self.criterion = _criterion(results, options["metric"], options.get("select") == "best")
        self.covers, self.folds = options.get("covers", "examples"), self.data.folds
        self.margin = options.get("margin", MARGIN if options["metric"] == "error" else None)
        self.arms = groups_by_arm(results, self.criterion)
        self.baseline = options.get("baseline") or next(iter(self.arms))
        # Without validation data there is nothing fair to choose on, so every value is shown.
        self.can_choose = "validation" in self.data.sizes
        self.tune: Collection[str] = options.get("tune", TUNE) if self.can_choose else ()
        self.groups = [g for groups in self.arms.values() for g in choose(groups, self.tune)]

        bases = [group for group in self.groups if group.arm == self.baseline]
        met = [
            (group, base)
            for group in self.groups
            if group.arm != self.baseline
            for base in bases
            if self._meet(group, base)
        ]
        self.other_task = {g.label: None for g, base in met if not self._same_task(g, base)}
        pairs = [paired(*sides, self.covers) for sides in met if self._same_task(*sides)]
        margin = self.margin and self.margin / self.criterion.factor
        self.comparisons = [
            dataclasses.replace(c, seeds_needed=-(-c.seeds_needed // self.folds) * self.folds)
            if c.seeds_needed and self.folds
            else c
            for c in judge(pairs, margin, self.criterion.sign)
        ]

    def _meet(self, group: Group, base: Group) -> bool:
        """At equal values of their shared axes. Unequal lengths meet in the folder's order."""
        ours, theirs = (dict(side.cell) for side in (group, base))
        if "epochs" in ours and "epochs" in theirs:
            a, b = (
                [*dict.fromkeys(g.point["epochs"] for g in self.arms[s.arm])] for s in (group, base)
            )
            if len(a) == len(b) and set(a) != set(b):
                ours["epochs"] = b[a.index(ours["epochs"])]
        shared = ours.keys() & theirs.keys()
        return all(identity(ours[name]) == identity(theirs[name]) for name in shared)

    def _same_task(self, a: Group, b: Group) -> bool:
        """Telling one class from the rest is not telling all apart, unless there are only two."""
        same = all(a.point.get(name) == b.point.get(name) for name in _TASK_SETTINGS)
        return same or len(self.data.classes) == 2

    def guess(self) -> float | None:
        """The test error of always answering with the majority, or the RMSE of the mean."""
        one_against_rest = any(g.point.get(k) for g in self.groups for k in _TASK_SETTINGS)
        return None if one_against_rest and len(self.data.classes) > 2 else self.data.guess


def _with_remembered(results: Results, given: dict[str, Any]) -> dict[str, Any]:
    remembered: dict[str, Any] = {"metric": "error" if "error" in results.metrics else "rmse"}
    remembered |= {"select": "best"} if results.manifest.best_by else {}
    remembered |= {"metric": results.manifest.best_by} if results.manifest.best_by else {}
    remembered |= results.manifest.analysis
    if given.get("metric", remembered["metric"]) != remembered["metric"]:
        remembered.pop("margin", None)  # It was in another metric's unit.
    return remembered | given


def _criterion(results: Results, metric: str, best: bool) -> Criterion:
    if metric not in results.metrics:
        raise InputError(
            f"The runs did not record the metric {metric!r}. {suggest(metric, results.metrics)} "
            "calibration and auc are recorded if the sweep itself is given them as its metric."
        )
    if best and "validation" not in results.manifest.data.sizes:
        raise InputError("select=best needs a validation split, and these runs have none.")
    finished = [run for run in results.runs if run.status == "ok"]
    if best and any(len(run.history["epoch"]) < run.epoch for run in finished):
        raise InputError(
            "select=best needs an evaluation at every epoch, and these runs have fewer. Run the "
            "sweep with --select=best, in another workdir."
        )
    return Criterion(metric=metric, best=best, **results.metrics[metric])
