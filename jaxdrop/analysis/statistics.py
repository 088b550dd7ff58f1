"""Intervals and tests, on one value a seed."""

import bisect
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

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
    """

    mean: float
    low: float
    high: float
    n: int
    sd: float
    p_value: float


def summarize(values: Any) -> Estimate:
    """The mean of one value a seed, with its 95% t interval.

    >>> estimate = summarize([1.0, 2.0, 3.0])
    >>> estimate.mean, round(estimate.low, 3), round(estimate.high, 3)
    (2.0, -0.484, 4.484)
    """
    from scipy import stats

    x = _finite(values)
    n, mean = len(x), float(x.mean())
    if n == 1:
        return Estimate(mean=mean, low=math.nan, high=math.nan, n=1, sd=math.nan, p_value=math.nan)
    sd = float(x.std(ddof=1))
    half = float(stats.t.ppf(1 - ALPHA / 2, n - 1)) * sd / math.sqrt(n)
    p_value = min(2 * _one_sided(abs(mean), sd, n), 1.0)
    return Estimate(mean=mean, low=mean - half, high=mean + half, n=n, sd=sd, p_value=p_value)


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


def _one_sided(distance: float, sd: float, n: int) -> float:
    """The p-value of a mean that lies `distance` beyond a null value."""
    from scipy import stats

    # Error counts tie easily, and a t test would call two tied seeds certain. Without any
    # spread (beyond float32's rounding), only the sign test's evidence remains.
    if sd <= 1e-4 * abs(distance):
        return 0.5**n if distance > 0 else 1.0
    return float(stats.t.sf(distance / sd * math.sqrt(n), n - 1))


def equivalence_p(difference: Estimate, margin: float) -> float:
    """Two one-sided tests that the mean lies within `margin` of zero: the larger p-value."""
    return _one_sided(margin - abs(difference.mean), difference.sd, difference.n)


def holm(p_values: Sequence[float]) -> np.ndarray:
    """Holm's step-down adjustment, which bounds the chance of any false rejection."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)


def seeds_needed(difference: Estimate, margin: float, comparisons: int) -> int | None:
    """Seeds for an 80% chance of a verdict, if the mean and spread seen so far are the true ones.

    None if that is more than a sweep can hold.
    """
    from scipy import stats

    alpha, size, sd = ALPHA / comparisons, abs(difference.mean), difference.sd

    def enough(n: int) -> bool:
        if sd <= 1e-4 * size:
            return 2 * 0.5**n < alpha
        error, t = sd / math.sqrt(n), stats.t(n - 1)
        differs = t.cdf(size / error - t.isf(alpha / 2))
        within = sum(t.cdf((margin + s) / error - t.isf(alpha)) for s in (size, -size)) - 1
        return bool(max(differs, within) >= POWER)

    counts = range(difference.n + 1, limits.RUNS)
    position = bisect.bisect_left(counts, True, key=enough)
    return counts[position] if position < len(counts) else None
