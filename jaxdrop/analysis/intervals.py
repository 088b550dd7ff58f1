"""Intervals that cover the test examples as well as the seeds. docs/statistics.md derives them."""

import numpy as np

from jaxdrop.analysis.statistics import ALPHA, Estimate, estimate


def over_seeds_and_examples(
    scores: np.ndarray, groups: np.ndarray | None = None, bias: float = 0.0
) -> Estimate:
    """The mean of `scores [seeds, examples]`, with both taken as random samples.

    A and B are the variances of the mean that the seeds and the examples show. Each includes
    R, that of their interaction, so it is counted once.
    """
    d, units = _by_unit(scores, groups)
    seeds = len(d)
    by_seed, by_unit, mean = d.mean(axis=1), d.mean(axis=0), d.mean()
    a, b = by_seed.var(ddof=1) / seeds, by_unit.var(ddof=1) / len(by_unit)
    r = _interaction(d)
    v = max(a + b - r, a, b)
    df: float = v**2 / (a**2 / (seeds - 1) + b**2 / (units - 1)) if v else seeds - 1
    if seeds == 2 and v:
        df = _df_with_two_seeds(max(a, r) / v, units)
    return estimate(float(mean), by_seed, variance=v, df=df, floor=max(b - r, 0), bias=bias)


def over_folds(
    scores: np.ndarray, by_seed: np.ndarray, groups: np.ndarray | None = None, bias: float = 0.0
) -> Estimate:
    """The mean of `scores [shuffles, rows]`, by rows or by seeds, whichever is less sure."""
    d, units = _by_unit(scores, groups)
    a, b = by_seed.var(ddof=1) / len(by_seed), d.mean(axis=0).var(ddof=1) / d.shape[1]
    floor = max(b - _interaction(d), 0) if len(d) > 1 else b
    df = len(by_seed) - 1 if a > b else units - 1
    if len(by_seed) == 2 and b:
        df = _df_with_two_seeds(a / max(a, b), units)
    return estimate(float(d.mean()), by_seed, variance=max(a, b), df=df, floor=floor, bias=bias)


def _df_with_two_seeds(share: float, units: float) -> float:
    """Two seeds agree by chance too often for Satterthwaite's formula.

    So their `share` of the variance gets its own t, with one degree of freedom.
    """
    from scipy import special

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
    own = np.stack([np.bincount(member, row) for row in scores]) / sizes
    deviations = count * shares * (own - means) * np.sqrt((1 - 1 / count) / (1 - shares))
    centred = deviations - deviations.mean(axis=1, keepdims=True)
    return means + centred, max(1 / float((shares**2).sum()), 2)
