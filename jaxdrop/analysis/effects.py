"""An arm's effect on each of several data sets, and the mean of those effects."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from jaxdrop.analysis.compare import Comparison, judge
from jaxdrop.analysis.groups import Group
from jaxdrop.analysis.statistics import ALPHA, Estimate, summarize
from jaxdrop.analysis.study import Study
from jaxdrop.errors import InputError

FEWEST_DATA_SETS = 3


class Effect(NamedTuple):
    """One comparison on one data set, relative to the size of its metric there.

    Attributes:
        value: `(a - b) / ((a + b) / 2)`, for the arm's mean `a` and the baseline's `b`.
        low, high: The comparison's interval on that scale.
    """

    data: str
    value: float
    low: float
    high: float
    comparison: Comparison
    group: Group
    base: Group


class Pooled(NamedTuple):
    """`comparison.differences` has an effect's value for each data set, by position."""

    comparison: Comparison
    effects: list[Effect]


def pooled(studies: Mapping[str, Study], margin: float | None) -> list[Pooled]:
    """`margin` is a fraction, like the effects."""
    by_label: dict[tuple[str, str], list[Effect]] = {}
    for name, study in studies.items():
        for c, (group, base) in zip(study.comparisons, study.pairs, strict=True):
            effects = by_label.setdefault((c.label, c.baseline), [])
            if c.differences:
                effects.append(_effect(name, c, group, base))
    positions, unjudged = {name: i for i, name in enumerate(studies)}, []
    for (label, baseline), effects in by_label.items():
        values = {positions[effect.data]: effect.value for effect in effects}
        mean = summarize(values) if len(values) >= FEWEST_DATA_SETS else None
        unjudged.append(
            Comparison(
                label=label,
                baseline=baseline,
                differences=values,
                difference=mean,
                covers="data sets",
                cost=float(np.median([e.comparison.cost for e in effects] or math.nan)),
            )
        )
    judged = (dataclasses.replace(c, seeds_needed=None) for c in judge(unjudged, margin))
    return list(map(Pooled, judged, by_label.values()))


def new_data_set(mean: Estimate) -> Sequence[float]:
    """The 95% interval of the effect on another data set: `mean ± t sd sqrt(1 + 1 / K)`."""
    half = special.stdtrit(mean.n - 1, 1 - ALPHA / 2) * mean.sd * math.sqrt(1 + 1 / mean.n)
    return mean.mean - half, mean.mean + half


def _effect(name: str, c: Comparison, group: Group, base: Group) -> Effect:
    criterion = group.criterion
    finals = [side.final(f"test_{criterion.metric}") for side in (group, base)]
    values = np.array([[final[seed] for seed in c.differences] for final in finals])
    if criterion.metric == "auc":
        values = 1 - values
    elif criterion.higher_is_better or values.min() < 0:
        raise InputError(
            f"The metric of {name}, {criterion.name}, can be negative or is better when higher, so "
            "its changes are no share of its size. Pool one that is 0 at best, such as an error."
        )
    a, b = values.mean(axis=1).tolist()
    size = (a + b) / 2 or 1
    ends = (c.difference.low, c.difference.high) if c.difference else (math.nan, math.nan)
    low, high = sorted(criterion.sign * end / size for end in ends)
    return Effect(name, (a - b) / size, low, high, c, group, base)
