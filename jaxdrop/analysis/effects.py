"""An arm's effect on each of several data sets, and the mean of those effects."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxdrop.analysis.compare import Comparison, judge, paired_scores
from jaxdrop.analysis.groups import Group
from jaxdrop.analysis.statistics import summarize
from jaxdrop.analysis.study import Study
from jaxdrop.core.metrics import BUILT_IN
from jaxdrop.data.dataset import reported_targets
from jaxdrop.errors import InputError

FEWEST_DATA_SETS = 3
_FLOOR = 0.05  # Of the trivial guess's score. It keeps a nearly solved table from deciding all.
_OURS = ("error", "loss", "rmse", "perplexity")


class Effect(NamedTuple):
    """One comparison on one data set, relative to the size of its metric there.

    Attributes:
        value: `log((a + 0.05 t) / (b + 0.05 t))`, for the arm's mean `a`, the baseline's `b`, and
            the trivial guess's score `t`.
        low, high: The comparison's interval on that scale.
        noise: The standard error that the seeds alone give it.
    """

    data: str
    value: float
    low: float
    high: float
    noise: float
    comparison: Comparison
    group: Group
    base: Group
    study: Study


class Pooled(NamedTuple):
    """`comparison.differences` has an effect's value for each data set, by position."""

    comparison: Comparison
    effects: list[Effect]

    @property
    def source(self) -> str:
        """A standard method counts as recorded if it is so on any data set."""
        sources = {effect.group.source for effect in self.effects} - {"trained"}
        return sources.pop() if sources else "trained"

    @property
    def is_trained(self) -> bool:
        return self.source == "trained"


def pooled(studies: Mapping[str, Study], margin: float | None) -> list[Pooled]:
    """`margin` is on the scale of the effects."""
    by_label: dict[tuple[str, str], list[Effect]] = {}
    for name, study in studies.items():
        for c, (group, base) in zip(study.comparisons, study.pairs, strict=True):
            effects = by_label.setdefault((c.label, c.baseline), [])
            if c.differences:
                effects.append(_effect(name, study, c, group, base))
    positions, unjudged = {name: i for i, name in enumerate(studies)}, []
    for (label, baseline), effects in by_label.items():
        values = {positions[effect.data]: effect.value for effect in effects}
        costs = [effect.comparison.cost for effect in effects] or [math.nan]
        lost = np.sum([(0, 0), *(effect.comparison.diverged for effect in effects)], axis=0)
        comparison = _over_data_sets(label, baseline, values, float(np.median(costs)), lost)
        trials = max((effect.comparison.trials for effect in effects), default=0)
        unjudged.append(dataclasses.replace(comparison, trials=trials))
    found = list(map(Pooled, unjudged, by_label.values()))
    judged = _in_two_families(unjudged, [one.is_trained for one in found], margin)
    return list(map(Pooled, judged, by_label.values()))


def _in_two_families(
    comparisons: Sequence[Comparison], asked: Sequence[bool], margin: float | None
) -> list[Comparison]:
    """Those that the user asked for are adjusted apart, so that the others cost them no power."""
    families = {
        kind: iter(
            judge([c for c, own in zip(comparisons, asked, strict=True) if own == kind], margin)
        )
        for kind in (True, False)
    }
    return [dataclasses.replace(next(families[kind]), seeds_needed=None) for kind in asked]


def every_pair(found: Sequence[Pooled]) -> list[Comparison]:
    """Each arm against the baseline, in the order of `found`; and then against each other."""
    pairs, asked = [], []
    for ours, theirs in itertools.combinations(found, 2):
        if ours.comparison.baseline == theirs.comparison.baseline:
            pairs.append(_against_each_other(ours, theirs))
            asked.append(ours.is_trained or theirs.is_trained)
    return [one.comparison for one in found] + _in_two_families(pairs, asked, None)


def _against_each_other(ours: Pooled, theirs: Pooled) -> Comparison:
    a, b = (
        dict(zip(one.comparison.differences, one.effects, strict=True)) for one in (ours, theirs)
    )
    values, lost = {}, np.zeros(2, int)
    for k in (k for k in a if k in b):
        values[k], sides = a[k].value - b[k].value, (a[k].group, b[k].group)
        # What a diverged seed counts for depends on its rival, so then the two must meet directly.
        if any(side.lost_seeds for side in sides) and (seeds := paired_scores(*sides)):
            mine, yours = _floored_means(a[k].data, a[k].study, *sides, seeds)
            values[k] = math.log(mine / yours)
            lost += [len(side.lost_seeds) for side in sides]
    first, second = ours.comparison, theirs.comparison
    return _over_data_sets(first.label, second.label, values, first.cost / second.cost, lost)


def _over_data_sets(
    label: str, baseline: str, values: dict[int, float], cost: float, diverged: np.ndarray
) -> Comparison:
    mean = summarize(values) if len(values) >= FEWEST_DATA_SETS else None
    return Comparison(
        label=label,
        baseline=baseline,
        differences=values,
        difference=mean,
        covers="data sets",
        cost=cost,
        diverged=(int(diverged[0]), int(diverged[1])),
    )


def _effect(name: str, study: Study, c: Comparison, group: Group, base: Group) -> Effect:
    a, b = _floored_means(name, study, group, base, c.differences)
    low = high = noise = math.nan
    if d := c.difference:
        ends = sorted(a + group.criterion.sign * (end - d.mean) for end in (d.low, d.high))
        low, high = (math.log(max(end / b, 1e-9)) for end in ends)
        noise = d.sd / math.sqrt(d.n) / b
    return Effect(name, math.log(a / b), low, high, noise, c, group, base, study)


def _floored_means(
    name: str, study: Study, group: Group, base: Group, seeds: Collection[int]
) -> list[float]:
    scores = floored_scores(name, study, group, base)
    return np.mean([scores[seed] for seed in seeds], axis=0).tolist()


def floored_scores(name: str, study: Study, group: Group, base: Group) -> dict[int, list[float]]:
    """`a + 0.05 t` and `b + 0.05 t`, for each seed that ended on both sides."""
    criterion, scores = group.criterion, paired_scores(group, base)
    if not scores:
        return {}
    values = np.array(list(scores.values()))
    trivial = (study.guess() or 0) if _is_built_in(study, criterion.metric) else 0
    if criterion.metric == "auc":
        values, trivial = 1 - values, 0.5
    elif criterion.higher_is_better or values.min() < 0:
        raise InputError(
            f"The metric of {name}, {criterion.name}, can be negative or is better when higher, so "
            "its changes are no share of its size. Pool one that is 0 at best, such as an error."
        )
    if not (trivial or values.all()):  # A side is perfect, and a ratio needs some floor.
        trivial = values.mean(axis=0).max() or 1
    return dict(zip(scores, (values + _FLOOR * trivial).tolist(), strict=True))


def _is_built_in(study: Study, metric: str) -> bool:
    """A user's function may have the name of one of ours."""
    own = {name.rpartition(":")[2] for arm in study.stored.manifest.code.values() for name in arm}
    return metric in (*_OURS, *reported_targets(study.data), *BUILT_IN.keys() - own)
