"""Did it help? Each arm against the baseline, paired by seed, with a verdict in words."""

import collections
import dataclasses
import math
from collections.abc import Collection, Sequence

from jaxdrop.analysis import statistics
from jaxdrop.analysis.groups import Group, choose, groups_by_arm
from jaxdrop.analysis.statistics import ALPHA, Estimate
from jaxdrop.errors import InputError, check_choice
from jaxdrop.results.manifest import Point
from jaxdrop.results.results import Results
from jaxdrop.results.table import setting_names

MARGIN = 0.1
TUNE = ("learning_rate",)
_SENTENCES = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class Comparison:
    """One arm against the baseline, at one value of the axes that are not tuned.

    Attributes:
        label, baseline: The two sides' names.
        differences: Test error less the baseline's, as a fraction, for each seed both finished.
        difference: Their mean and interval; None if there are none.
        p_value: For a difference, adjusted by Holm's method; NaN without a verdict.
        verdict: "better", "worse", "equivalent", "identical", "undecided" or "none".
        seeds_needed: If undecided, about how many seeds in all would decide it.
        diverged: The number of runs that diverged, on this side and on the baseline's.
    """

    label: str
    baseline: str
    differences: dict[int, float]
    difference: Estimate | None
    p_value: float = math.nan
    verdict: str = "none"
    seeds_needed: int | None = None
    diverged: tuple[int, int] = (0, 0)


def check_options(
    points: Sequence[Point],
    baseline: str | None = None,
    margin: float | None = None,
    tune: Collection[str] | None = None,
) -> None:
    if baseline is not None:
        check_choice("baseline arm", baseline, dict.fromkeys(point["arm"] for point in points))
    if margin is not None and not 0 < margin < 100:
        raise InputError(f"margin is {margin}. Give percentage points above 0, such as {MARGIN}.")
    for name in tune or ():
        check_choice("setting to tune", name, setting_names(points)[1:])


class Study:
    """Results, with the choices made and the comparisons judged."""

    def __init__(
        self,
        results: Results,
        baseline: str | None = None,
        margin: float | None = None,
        tune: Collection[str] | None = None,
    ) -> None:
        check_options(results.points, baseline, margin, tune)
        self.results, self.margin = results, margin or MARGIN
        self.data = results._manifests[0].data
        self.arms = groups_by_arm(results)
        self.baseline = baseline or next(iter(self.arms))
        # Without validation data there is nothing fair to choose on, so every value is shown.
        self.tune = (TUNE if tune is None else tune) if "validation" in self.data["sizes"] else ()
        self.groups = [g for groups in self.arms.values() for g in choose(groups, self.tune)]
        bases = [group for group in self.groups if group.arm == self.baseline]
        met = [
            (group, base)
            for group in self.groups
            if group.arm != self.baseline
            for base in bases
            if all(base.cell.get(name, value) == value for name, value in group.cell.items())
        ]
        pairs = [_pair(*sides) for sides in met if self._same_task(*sides)]
        self.comparisons = judge(pairs, self.margin / 100)
        self._other_task = {g.label: None for g, base in met if not self._same_task(g, base)}

    def _same_task(self, a: Group, b: Group) -> bool:
        """Telling one class from the rest is not telling all apart, unless there are only two."""
        same_class = a.point.get("positive_class") == b.point.get("positive_class")
        return same_class or len(self.data["classes"]) == 2

    def verdicts(self) -> list[str]:
        """The answer, in a few sentences."""
        if len(self.comparisons) > _SENTENCES:
            tally = collections.Counter(c.verdict for c in self.comparisons)
            counts = ", ".join(f"{n} {verdict}" for verdict, n in tally.most_common())
            counts = counts.replace(" none", " without a verdict")
            return [f"Of {len(self.comparisons)} comparisons with {self.baseline}: {counts}."]
        if self.comparisons:
            return [_sentence(comparison, self.margin) for comparison in self.comparisons]
        why = (
            "no arm shares its task and a point of its axes with the baseline"
            if len(self.arms) > 1
            else "there is one arm"
        )
        if self.groups[1:] and "validation" not in self.data["sizes"]:
            return [f"No verdict: {why}."]
        best = min(self.groups, key=lambda group: group.validation_score)
        if not (error := best.estimate("test_error")):
            return [f"No verdict: {why}, and it has no test error to show."]
        who = (
            f"The least validation error is that of {best.label}, with"
            if self.groups[1:]
            else f"{best.label} has"
        )
        seeds = f"95% interval {100 * error.low:.2f} to {100 * error.high:.2f}, {error.n} seeds"
        return [
            f"{who} {100 * error.mean:.2f}% test error ({seeds if error.n > 1 else 'one seed'}). "
            f"No verdict: {why}."
        ]

    def notes(self) -> list[str]:
        """What a reader must know to trust the verdicts."""
        notes, runs = [], self.results.runs
        if diverged := [run for run in runs if run.status == "diverged"]:
            notes.append(
                f"{len(diverged)} of {len(runs)} runs diverged, the first in epoch "
                f"{min(run.epoch for run in diverged)}. Means and pairs are over the rest. "
                "A lower learning rate or --scale=standard may help."
            )
        if unfinished := sum(run.status == "unfinished" for run in runs):
            notes.append(f"{unfinished} of {len(runs)} runs are unfinished, and left out.")
        if self._other_task:
            notes.append(
                "Not compared, since the baseline tells other classes apart: "
                f"{', '.join(self._other_task)}."
            )
        if self.results.missing_shards:
            notes.append(f"Missing shards: {', '.join(self.results.missing_shards)}.")
        if tuned := dict.fromkeys(name for group in self.groups for name in group.tuned):
            notes.append(f"Chosen for each arm on validation error: {', '.join(tuned)}.")
        if any(group.count("ok") > 1 for group in self.groups):
            notes.append(
                "Intervals cover the variation over seeds on this one test set of "
                f"{self.data['sizes'].get('test', 0):,} examples, not the drawing of another."
            )
        if len(self.comparisons) > 1:
            notes.append("Verdicts are adjusted for their number (Holm); intervals are not.")
        return notes


def _pair(group: Group, base: Group) -> Comparison:
    ours, theirs = group.final("test_error"), base.final("test_error")
    differences = {seed: ours[seed] - theirs[seed] for seed in ours if seed in theirs}
    return Comparison(
        label=group.label,
        baseline=base.label,
        differences=differences,
        difference=statistics.summarize(differences) if differences else None,
        diverged=(group.count("diverged"), base.count("diverged")),
    )


def judge(comparisons: Sequence[Comparison], margin: float) -> list[Comparison]:
    """Fills in the verdicts. `margin` is a fraction."""
    tested = {
        i: c.difference for i, c in enumerate(comparisons) if c.difference and c.difference.n > 1
    }
    differs = statistics.holm([d.p_value for d in tested.values()])
    within = statistics.holm([statistics.equivalence_p(d, margin) for d in tested.values()])
    judged = list(comparisons)
    for (i, difference), p_value, p_within in zip(tested.items(), differs, within, strict=True):
        needed = None
        if not any(comparisons[i].differences.values()):
            verdict = "identical"
        elif p_value < ALPHA:
            verdict = "better" if difference.mean < 0 else "worse"
        elif p_within < ALPHA:
            verdict = "equivalent"
        else:
            verdict, needed = "undecided", statistics.seeds_needed(difference, margin, len(tested))
        judged[i] = dataclasses.replace(
            comparisons[i], p_value=float(p_value), verdict=verdict, seeds_needed=needed
        )
    return judged


def interval(difference: Estimate) -> str:
    """In percentage points."""
    mean, low, high = (100 * x for x in (difference.mean, difference.low, difference.high))
    return f"{mean:+.2f}" + (f" ({low:+.2f} to {high:+.2f})" if difference.n > 1 else "")


def _sentence(c: Comparison, margin: float) -> str:
    claim = {
        "better": f"{c.label} is better than {c.baseline}",
        "worse": f"{c.label} is worse than {c.baseline}",
        "equivalent": f"{c.label} is equivalent to {c.baseline}, within {margin:g} points",
        "identical": f"{c.label} and {c.baseline} are identical in test error on every seed",
        "undecided": f"{c.label} against {c.baseline} is undecided",
        "none": f"No verdict on {c.label} against {c.baseline}, which needs two paired seeds",
    }[c.verdict]
    if c.difference and c.verdict != "identical":
        seeds = f"{c.difference.n} seeds" if c.difference.n > 1 else "one seed"
        claim += f": {interval(c.difference)} points of test error over {seeds}"
    if c.verdict == "undecided":
        enough = f"About {c.seeds_needed:,} seeds" if c.seeds_needed else "Only a wider margin"
        claim += f". {enough} would decide it"
    if any(c.diverged):
        claim += f". Left out: {c.diverged[0]} diverged runs, and {c.diverged[1]} of the baseline"
    return claim + "."
