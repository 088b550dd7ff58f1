"""Intervals and tests."""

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
    from scipy import special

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
    from scipy import special

    # Error counts tie easily, and a t test would call tied seeds certain. Only the sign test's
    # evidence remains.
    if _are_tied(se, n, distance):
        return 0.5**n if distance > 0 else 1.0
    return float(special.stdtr(df, -distance / se))


def equivalence_p(d: Estimate, margin: float) -> float:
    """Two one-sided tests that the mean lies within `margin` of zero: the larger p-value."""
    return _one_sided(margin - _sizes(d.mean, d.bias)[1], d.se, d.df, d.n)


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
    from scipy.special import stdtr, stdtrit

    alpha, (size, most) = ALPHA / comparisons, _sizes(d.mean, d.bias)

    def enough(n: int) -> bool:
        if _are_tied(d.se, d.n, size):
            return 2 * 0.5**n < alpha
        se = math.sqrt(d.se_floor**2 + max(d.se**2 - d.se_floor**2, 0) * d.n / n)
        df = max(d.df, min(n - 1, 100)) if d.se_floor else n - 1
        differs = stdtr(df, size / se + stdtrit(df, alpha / 2))
        sides = (stdtr(df, ((margin or 0) + s) / se + stdtrit(df, alpha)) for s in (most, -most))
        return bool(max(differs, sum(sides) - 1) >= POWER)

    counts = range(d.n + 1, limits.RUNS)
    position = bisect.bisect_left(counts, True, key=enough)
    return counts[position] if position < len(counts) else None
