"""One arm against the baseline, paired by seed, and the verdict on it."""

import dataclasses
import math
from collections.abc import Iterable, Sequence

import numpy as np

from jaxdrop.analysis import statistics
from jaxdrop.analysis.criterion import Criterion
from jaxdrop.analysis.groups import Group, TestScore
from jaxdrop.analysis.statistics import ALPHA, Estimate
from jaxdrop.store.run import Run

_BIAS_ALLOWANCE = 1.5  # In simulation, the runs' own estimates find two thirds of it.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Comparison:
    """One arm against the baseline, at one value of the axes that are not tuned.

    Attributes:
        label, baseline: The two sides' names.
        differences: The test metric less the baseline's, for each seed that ended on both sides.
            An error is a fraction.
        difference: Their mean and interval; None if there are none.
        p_value: For a difference, adjusted by Holm's method; NaN without a verdict.
        verdict: "better", "worse", "equivalent", "identical", "undecided" or "none".
        seeds_needed: If undecided, about how many seeds in all would decide it, if any would.
        diverged: The number of runs that diverged, on this side and on the baseline's.
        covers: "examples" if the interval covers seeds and examples, or "seeds".
        caveat: Why it covers less than was asked for, or what it leaves out.
        p_equivalent: For a difference within the margin, adjusted likewise; NaN without a margin.
        cost: The arithmetic of one run, relative to the baseline's; NaN if that is not known.
        trials: Of each seed's search, or 0.
        dataset: In a suite that is not pooled, the one that it is on.
    """

    label: str
    baseline: str
    differences: dict[int, float]
    difference: Estimate | None
    p_value: float = math.nan
    verdict: str = "none"
    seeds_needed: int | None = None
    diverged: tuple[int, int] = (0, 0)
    covers: str = "seeds"
    caveat: str = ""
    p_equivalent: float = dataclasses.field(default=math.nan, compare=False)
    cost: float = dataclasses.field(default=math.nan, compare=False)
    trials: int = 0
    dataset: str = ""


class _SeedsOnly(Exception):
    """Why an interval cannot cover the examples."""


def paired_scores(group: Group, base: Group) -> dict[int, tuple[float, float]]:
    """Both sides' test scores, for each seed that ended on both.

    Divergence never gains: a run without a score counts as the worse of a guess and its rival.
    """
    sign = group.criterion.sign

    def against(score: TestScore, rival: TestScore) -> float:
        worse = max(score.guess, rival.value, key=lambda value: sign * value)
        if score.lost in (0, 1):
            return worse if score.lost else score.value
        return score.value + score.lost * (worse - score.guess)

    ours, theirs = group.test_scores, base.test_scores
    pairs = {seed: (ours[seed], theirs[seed]) for seed in ours if seed in theirs}
    return {seed: (against(a, b), against(b, a)) for seed, (a, b) in pairs.items()}


def paired(group: Group, base: Group, covers: str) -> Comparison:
    differences = {seed: a - b for seed, (a, b) in paired_scores(group, base).items()}
    comparison = Comparison(
        label=group.label,
        baseline=base.label,
        differences=differences,
        difference=statistics.summarize(differences) if differences else None,
        diverged=(len(group.lost_seeds), len(base.lost_seeds)),
        trials=max(group.budget, base.budget),
        cost=group.flops / base.flops,
    )
    if covers == "seeds" or len(differences) < 2:
        return comparison
    runs, bases = ({run.seed: run for run in side.runs} for side in (group, base))
    pairs = {seed: (runs[seed], bases[seed]) for seed in differences}
    data = group.runs[0].manifest.data
    try:
        if data.by_seed and not data.folds:
            raise _SeedsOnly("the seeds do not share their test examples")
        if data.folds:
            return _over_folds(comparison, pairs, group.criterion, data.folds, [*runs, *bases])
        scores = np.stack([_differences(*pair, group.criterion) for pair in pairs.values()])
        groups = _units(pairs[min(pairs)][0].per_example("examples/group"), scores.shape[1])
    except _SeedsOnly as why:
        return dataclasses.replace(comparison, caveat=f"The interval covers seeds alone: {why}.")
    difference = statistics.over_seeds_and_examples(
        scores, groups, _bias(pairs.values(), group.criterion)
    )
    return dataclasses.replace(comparison, difference=difference, covers="examples")


def _over_folds(
    comparison: Comparison,
    pairs: dict[int, tuple[Run, Run]],
    criterion: Criterion,
    folds: int,
    seeds: Sequence[int],
) -> Comparison:
    """A shuffle counts only if it is whole, so that every row counts equally."""
    shuffles = sorted({(seed - 1) // folds for seed in seeds})
    members = {n: range(n * folds + 1, (n + 1) * folds + 1) for n in shuffles}
    whole = [shuffle for shuffle in members.values() if all(seed in pairs for seed in shuffle)]
    broken = [
        f"seeds {shuffle[0]} to {shuffle[-1]}"
        for shuffle in members.values()
        if shuffle not in whole
    ]
    caveat = f"Not in the differences, for a missing fold: {', '.join(broken)}." if broken else ""
    if not whole:
        return dataclasses.replace(comparison, difference=None, caveat=caveat)

    def by_row(shuffle: range, values: list[np.ndarray]) -> np.ndarray:
        rows = np.concatenate([_kept(pairs[seed][0], "examples/row") for seed in shuffle])
        return np.concatenate(values)[np.argsort(rows)[np.sum(rows < 0) :]]

    scores = np.stack(
        [
            by_row(shuffle, [_differences(*pairs[s], criterion) for s in shuffle])
            for shuffle in whole
        ]
    )
    named = [pairs[seed][0].per_example("examples/group") for seed in whole[0]]
    groups = None if named[0] is None else by_row(whole[0], named)  # type: ignore[arg-type]
    used = {seed: comparison.differences[seed] for shuffle in whole for seed in shuffle}
    by_seed = np.array(list(used.values()))
    bias = _bias([pairs[seed] for seed in used], criterion)
    return dataclasses.replace(
        comparison,
        differences=used,
        difference=statistics.over_folds(scores, by_seed, _units(groups, scores.shape[1]), bias),
        covers="examples",
        caveat=caveat,
    )


def _units(groups: np.ndarray | None, examples: int) -> np.ndarray | None:
    if (examples if groups is None else len(np.unique(groups))) < 2:
        raise _SeedsOnly("the test set is a single example or group")
    return groups


def _differences(run: Run, base: Run, criterion: Criterion) -> np.ndarray:
    """For each test example. As in `paired_scores`, a run without a score never gains."""
    column = f"test_{criterion.metric}"
    better = min(run, base, key=lambda side: criterion.sign * criterion.score(side, column))
    differences = _scores(run, criterion) - _scores(base, criterion)
    return differences if math.isfinite(criterion.value(better, column)) else 0 * differences


def _scores(run: Run, criterion: Criterion) -> np.ndarray:
    """Of each test example. A run without a score has that of a guess on every one."""
    part, column = f"scores/{criterion.metric}", f"test_{criterion.metric}"
    if math.isfinite(criterion.value(run, column)):
        return _kept(run, part, best=_counts_early(run, criterion)).astype(float)
    return np.full(len(_kept(run, part)), criterion.score(run, column))


def _bias(pairs: Iterable[tuple[Run, Run]], criterion: Criterion) -> float:
    """The most that a small test set adds to the difference, as it does to a calibration error."""

    def of(run: Run) -> float:
        part = f"scores/{criterion.metric}/bias"
        if criterion.metric != "calibration" or run.status != "ok":
            return 0
        return float(run.per_example(part, best=_counts_early(run, criterion)) or 0)

    return _BIAS_ALLOWANCE * float(np.mean([of(run) - of(base) for run, base in pairs]))


def _counts_early(run: Run, criterion: Criterion) -> bool:
    early = criterion.position(run) < len(run.history["epoch"]) - 1
    if early and run.manifest.best_by != criterion.metric:
        raise _SeedsOnly("the sweep did not keep these epochs' scores, as select=best does")
    return early


def _kept(run: Run, part: str, *, best: bool = False) -> np.ndarray:
    if (found := run.per_example(part, best=best)) is not None:
        return found
    if run.saved and run.per_example("scores/loss") is not None:
        raise _SeedsOnly("the metric gives one number, not one an example")
    raise _SeedsOnly(
        "the folder lacks each example's score, as it does if it is from jaxdrop 0.1 or its "
        "chunks were deleted. A new workdir would have them"
    )


def judge(
    comparisons: Sequence[Comparison], margin: float | None, sign: int = 1, more: int = 0
) -> list[Comparison]:
    """Fills in the verdicts. `margin` is in the differences' unit; `sign * difference < 0` wins.

    With `more` comparisons still to come, it gives only the verdicts that none of those can undo.
    """
    tested = {
        i: c.difference for i, c in enumerate(comparisons) if c.difference and c.difference.n > 1
    }
    differs = statistics.holm([*(d.p_value for d in tested.values()), *[1] * more])
    within = statistics.holm(
        [statistics.equivalence_p(d, margin) if margin else 1 for d in tested.values()] + [1] * more
    )
    results = list(comparisons)
    for (i, d), p_value, p_within in zip(tested.items(), differs, within, strict=False):
        needed = None
        # A diverged seed may have been given its rival's score, which shows no likeness.
        all_ended_well = not any(comparisons[i].diverged)
        if not (any(comparisons[i].differences.values()) or d.se):
            verdict = "identical" if all_ended_well else "none"
        elif p_value < ALPHA:
            verdict = "better" if sign * d.mean < 0 else "worse"
        elif p_within < ALPHA and all_ended_well:
            verdict = "equivalent"
        else:
            verdict, needed = "undecided", statistics.seeds_needed(d, margin, len(tested))
        results[i] = dataclasses.replace(
            comparisons[i],
            p_value=float(p_value),
            p_equivalent=float(p_within) if margin else math.nan,
            verdict=verdict,
            seeds_needed=needed,
        )
    return results
