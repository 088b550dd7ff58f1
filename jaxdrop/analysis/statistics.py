"""Intervals and tests. docs/statistics.md gives their formulas and their measured coverage."""

import bisect
import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from jaxdrop import limits
from jaxdrop.errors import InputError

ALPHA = 0.05
POWER = 0.8


@dataclasses.dataclass(frozen=True, kw_only=True)
class Estimate:
    """A mean over seeds. With one seed, all but `mean` and `n` are NaN.

    Attributes:
        mean: The mean.
        low, high: Its 95% t interval.
        n: The number of seeds.
        sd: The standard deviation over seeds.
        p_value: Two-sided, against a mean of zero, and not adjusted for other comparisons.
        se, df: The standard error and degrees of freedom of the interval.
        se_floor: What would be left of `se` with any number of seeds: the examples' part.
        bias: The most that a small test set may have added to the mean. One end of the interval,
            and the tests, allow for it.
    """

    mean: float
    low: float
    high: float
    n: int
    sd: float
    p_value: float
    se: float = math.nan
    df: float = math.nan
    se_floor: float = 0.0
    bias: float = 0.0


def summarize(values: Any) -> Estimate:
    """The mean of one value a seed, with its 95% t interval.

    >>> estimate = summarize([1.0, 2.0, 3.0])
    >>> estimate.mean, round(estimate.low, 3), round(estimate.high, 3)
    (2.0, -0.484, 4.484)
    """
    x = _finite(values)
    n, mean = len(x), float(x.mean())
    if n == 1:
        return Estimate(mean=mean, low=math.nan, high=math.nan, n=1, sd=math.nan, p_value=math.nan)
    return estimate(mean, x, variance=x.var(ddof=1) / n, df=n - 1)


def estimate(
    mean: float,
    by_seed: np.ndarray,
    *,
    variance: float,
    df: float,
    floor: float = 0.0,
    bias: float = 0.0,
) -> Estimate:
    """`mean ± t(df) * sqrt(variance)`, where `floor` is the variance that seeds cannot shrink."""
    se, n = math.sqrt(variance), len(by_seed)
    half = float(special.stdtrit(df, 1 - ALPHA / 2)) * se
    if n == 2 and mean and _are_tied(se, n, mean):  # That happens by chance, and bounds nothing.
        half = math.inf
    return Estimate(
        mean=mean,
        low=min(mean, mean - bias) - half,
        high=max(mean, mean - bias) + half,
        n=n,
        sd=float(by_seed.std(ddof=1)),
        p_value=min(2 * _one_sided(_sizes(mean, bias)[0], se, df, n), 1.0),
        se=se,
        df=float(df),
        se_floor=math.sqrt(floor),
        bias=bias,
    )


def over_seeds_and_examples(
    scores: np.ndarray, groups: np.ndarray | None = None, bias: float = 0.0
) -> Estimate:
    """The mean of `scores [seeds, examples]`, with both taken as random samples.

    The variances of the mean that the seeds and the examples show each include that of their
    interaction, so it is counted once. The total is never less than either, as noise could make it.
    """
    d, units = _by_unit(scores, groups)
    seeds, by_seed, by_unit = len(d), d.mean(axis=1), d.mean(axis=0)
    of_seeds, of_examples = by_seed.var(ddof=1) / seeds, by_unit.var(ddof=1) / len(by_unit)
    interaction = _interaction(d)
    variance = max(of_seeds + of_examples - interaction, of_seeds, of_examples)
    df: float = seeds - 1
    if variance and seeds == 2:
        df = _df_with_two_seeds(max(of_seeds, interaction) / variance, units)
    elif variance:
        df = variance**2 / (of_seeds**2 / (seeds - 1) + of_examples**2 / (units - 1))
    floor = max(of_examples - interaction, 0)
    return estimate(float(d.mean()), by_seed, variance=variance, df=df, floor=floor, bias=bias)


def over_folds(
    scores: np.ndarray, by_seed: np.ndarray, groups: np.ndarray | None = None, bias: float = 0.0
) -> Estimate:
    """The mean of `scores [shuffles, rows]`, by rows or by seeds, whichever is less sure."""
    d, units = _by_unit(scores, groups)
    of_seeds, of_rows = by_seed.var(ddof=1) / len(by_seed), d.mean(axis=0).var(ddof=1) / d.shape[1]
    variance = max(of_seeds, of_rows)
    floor = max(of_rows - _interaction(d), 0) if len(d) > 1 else of_rows
    df = len(by_seed) - 1 if of_seeds > of_rows else units - 1
    if len(by_seed) == 2 and of_rows:
        df = _df_with_two_seeds(of_seeds / variance, units)
    return estimate(float(d.mean()), by_seed, variance=variance, df=df, floor=floor, bias=bias)


def _df_with_two_seeds(share: float, units: float) -> float:
    """Two seeds agree by chance too often for Satterthwaite's formula.

    So their `share` of the variance gets its own t, with one degree of freedom.
    """
    of_seeds, of_examples = special.stdtrit([1, units - 1], 1 - ALPHA / 2)
    t = np.sqrt(np.interp(share, [0, 1], [of_examples**2, of_seeds**2]))
    return float(special.stdtridf(1 - ALPHA / 2, t))


def _interaction(d: np.ndarray) -> float:
    rest = d - d.mean(axis=1, keepdims=True) - d.mean(axis=0) + d.mean()
    return float((rest**2).sum() / ((d.shape[0] - 1) * (d.shape[1] - 1) * d.size))


def _by_unit(scores: np.ndarray, groups: np.ndarray | None) -> tuple[np.ndarray, float]:
    """Scores of the independent units, with the same row means; and how many units they equal.

    A group counts by its share of the examples. A large one pulls the mean towards itself and so
    hides its own deviation, which is scaled back up.
    """
    if groups is None:
        return scores, scores.shape[1]
    _, member, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    count, shares, means = len(sizes), sizes / len(member), scores.mean(axis=1, keepdims=True)
    group_means = np.stack([np.bincount(member, row) for row in scores]) / sizes
    deviations = count * shares * (group_means - means) * np.sqrt((1 - 1 / count) / (1 - shares))
    centred = deviations - deviations.mean(axis=1, keepdims=True)
    return means + centred, max(1 / float((shares**2).sum()), 2)


def compare(a: Any, b: Any) -> Estimate:
    """The paired difference `a - b`.

    Arrays must list the same seeds in the same order. Dicts keyed by seed, and Series with an
    index named `seed`, are matched by seed.

    >>> compare({1: 3.0, 2: 5.0}, {2: 4.0, 1: 1.0}).mean
    1.5
    """
    if _keyed_by_seed(a) and _keyed_by_seed(b):
        seeds = sorted(a.keys())
        if seeds != sorted(b.keys()) or len(set(seeds)) < len(seeds):
            raise InputError("a and b do not hold the same seeds once each. Keep the shared ones.")
        a, b = [a[seed] for seed in seeds], [b[seed] for seed in seeds]
    a, b = _finite(a), _finite(b)
    if len(a) != len(b):
        raise InputError(f"a has {len(a)} values and b has {len(b)}. Give one pair a seed.")
    return summarize(a - b)


def _keyed_by_seed(values: Any) -> bool:
    index = getattr(values, "index", None)
    return isinstance(values, Mapping) or getattr(index, "name", None) == "seed"


def _finite(values: Any) -> np.ndarray:
    x = np.asarray(list(values.values()) if isinstance(values, Mapping) else values, np.float64)
    if x.ndim != 1 or not len(x):
        raise InputError(f"The values have shape {x.shape}. Give a list with one value a seed.")
    if not np.isfinite(x).all():
        raise InputError(
            f"{np.sum(~np.isfinite(x))} of {len(x)} values are not finite. Count the diverged "
            "runs, report them, and leave their seeds out on both sides."
        )
    return x


def _sizes(mean: float, bias: float) -> tuple[float, float]:
    """The least and the greatest size of the mean, less anything from none to all of its bias."""
    least, most = sorted([abs(mean), abs(mean - bias)])
    return least if mean * (mean - bias) > 0 else 0.0, most


def _are_tied(se: float, n: int, size: float) -> bool:
    """Whether values of this size have no spread beyond float32's rounding."""
    return se * math.sqrt(n) <= 1e-4 * abs(size)


def _one_sided(distance: float, se: float, df: float, n: int) -> float:
    """The p-value of a mean that lies `distance` beyond a null value."""
    # Error counts tie easily, and a t test would call tied seeds certain. Only the sign test's
    # evidence remains.
    if _are_tied(se, n, distance):
        return 0.5**n if distance > 0 else 1.0
    return float(special.stdtr(df, -distance / se))


def equivalence_p(d: Estimate, margin: float) -> float:
    """Two one-sided tests that the mean lies within `margin` of zero: the larger p-value."""
    return _one_sided(margin - _sizes(d.mean, d.bias)[1], d.se, d.df, d.n)


def within_reach(mean: Estimate, values: Iterable[float]) -> Estimate:
    """To be shown: the interval of a mean of errors, or the like, does not go below zero."""
    return dataclasses.replace(mean, low=max(mean.low, 0)) if min(values) >= 0 else mean


def holm(p_values: Sequence[float]) -> np.ndarray:
    """Holm's step-down adjustment, which bounds the chance of any false rejection."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)


def seeds_needed(d: Estimate, margin: float | None, comparisons: int) -> int | None:
    """Seeds for an 80% chance of a verdict, if the mean and spread seen so far are the true ones.

    None if no number that a sweep can hold would do.
    """
    alpha, (size, most) = ALPHA / comparisons, _sizes(d.mean, d.bias)

    def enough(n: int) -> bool:
        if _are_tied(d.se, d.n, size):
            return 2 * 0.5**n < alpha
        se = math.sqrt(d.se_floor**2 + max(d.se**2 - d.se_floor**2, 0) * d.n / n)
        df = max(d.df, min(n - 1, 100)) if d.se_floor else n - 1
        differs = special.stdtr(df, size / se + special.stdtrit(df, alpha / 2))
        sides = (
            special.stdtr(df, ((margin or 0) + s) / se + special.stdtrit(df, alpha))
            for s in (most, -most)
        )
        return bool(max(differs, sum(sides) - 1) >= POWER)

    counts = range(d.n + 1, limits.RUNS)
    position = bisect.bisect_left(counts, True, key=enough)
    return counts[position] if position < len(counts) else None
