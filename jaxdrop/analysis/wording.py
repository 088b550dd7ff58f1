"""A study's answer in words, and what a reader must know to trust it."""

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxdrop.analysis.choose import Group, describe
from jaxdrop.analysis.compare import Comparison
from jaxdrop.analysis.study import Study
from jaxdrop.errors import listed
from jaxdrop.store.points import spell

_SENTENCES = 8
_ENOUGH_SEEDS = 10  # To tell the examples' part of the variance from the seeds'.


def coverage(study: Study, covers: str) -> str:
    return (
        "seeds alone"
        if covers == "seeds"
        else f"seeds and {'' if study.folds else 'test '}examples"
    )


def verdicts(study: Study) -> list[str]:
    """The answer, in a few sentences."""
    comparisons, criterion = study.comparisons, study.criterion
    if len(comparisons) > _SENTENCES:
        tally = collections.Counter(c.verdict for c in comparisons)
        counts = ", ".join(f"{n} {verdict}" for verdict, n in tally.most_common())
        counts = counts.replace(" none", " without a verdict")
        covered = " or ".join(sorted({coverage(study, c.covers) for c in comparisons}))
        return [
            f"Of {len(comparisons)} comparisons with {study.baseline}, over {covered}: {counts}."
        ]
    if comparisons:
        return [_sentence(study, comparison) for comparison in comparisons]
    why = (
        "no arm shares its task and a point of its axes with the baseline"
        if len(study.arms) > 1
        else "there is one arm"
    )
    if study.groups[1:] and not study.can_choose:
        return [f"No verdict: {why}."]
    best = min(study.groups, key=lambda group: group.rank)
    if not (mean := best.on("test")):
        return [f"No verdict: {why}, and it has no test {criterion.name} to show."]
    who = (
        f"The best on validation data is {best.label}, with"
        if study.groups[1:]
        else f"{best.label} has"
    )
    value, low, high = (criterion.number(x, mean.mean) for x in (mean.mean, mean.low, mean.high))
    seeds = f"95% interval {low} to {high}, over {mean.n} seeds alone" if mean.n > 1 else "one seed"
    amount = (
        f"{value}% test {criterion.name}"
        if criterion.unit == "%"
        else f"a test {criterion.name} of {value}"
    )
    return [f"{who} {amount} ({seeds}). No verdict: {why}."]


def _sentence(study: Study, c: Comparison) -> str:
    name, unit = study.criterion.name, study.criterion.unit.replace("%", "points")
    margin = f"{study.margin or 0:g} {unit}".strip()
    needs = "a whole shuffle" if study.folds and study.covers != "seeds" else "two paired seeds"
    claim = {
        "better": f"{c.label} is better than {c.baseline}",
        "worse": f"{c.label} is worse than {c.baseline}",
        "equivalent": f"{c.label} is equivalent to {c.baseline}, within {margin}",
        "identical": f"{c.label} and {c.baseline} are identical in test {name} on every seed",
        "undecided": f"{c.label} against {c.baseline} is undecided",
        "none": f"No verdict on {c.label} against {c.baseline}, which needs {needs}",
    }[c.verdict]
    if c.difference and c.verdict != "identical":
        seeds = f"{c.difference.n} seeds, covering {coverage(study, c.covers)}"
        claim += f": {study.criterion.interval(c.difference)} {f'{unit} of' if unit else 'in'} "
        claim += f"test {name} over {seeds if c.difference.n > 1 else 'one seed'}"
    if c.verdict == "undecided":
        claim += f". {_what_would_decide(study, c)}"
    if any(c.diverged):
        claim += f". Left out: {c.diverged[0]} diverged runs, and {c.diverged[1]} of the baseline"
    return claim + "."


def _what_would_decide(study: Study, c: Comparison) -> str:
    if c.seeds_needed:
        return f"About {c.seeds_needed:,} seeds would decide it"
    if not (c.difference and c.difference.se_floor):
        return "Only a wider margin would decide it"
    if study.folds and c.difference.n == study.folds:
        return f"More shuffles may decide it: try {4 * study.folds} seeds. Else it needs more data"
    needs = "more data" if study.folds else "more test data, or --folds"
    few = c.difference.n < _ENOUGH_SEEDS
    doubt = ". But so few seeds measure that badly, so try 20 first" if few else ""
    return f"At this size, no number of seeds would decide it: it needs {needs}{doubt}"


def notes(study: Study) -> list[str]:
    return [*(f"Warning: {text}" for text in _weaknesses(study)), *_facts(study)]


def _facts(study: Study) -> Iterator[str]:
    runs, criterion = study.results.runs, study.criterion
    if diverged := [run for run in runs if run.status == "diverged"]:
        yield (
            f"{len(diverged)} of {len(runs)} runs diverged, the first in epoch "
            f"{min(run.epoch for run in diverged)}. Means and pairs are over the rest. "
            "A lower learning rate or --scale=standard may help."
        )
    if unfinished := sum(run.status == "unfinished" for run in runs):
        yield f"{unfinished} of {len(runs)} runs are unfinished, and left out."
    blank = sum(g.count("ok") - len(g.final(f"test_{criterion.metric}")) for g in study.groups)
    if blank and "test" in study.data.sizes:
        yield f"{blank} runs have no finite test {criterion.name}, and are left out."
    if study.other_task:
        others = listed(study.other_task)
        yield f"Not compared, since the baseline tells other classes apart: {others}."
    if study.results.missing_shards:
        yield f"Missing shards: {', '.join(study.results.missing_shards)}."
    if (guess := study.guess()) is not None:
        yield f"Always guessing the {_guessed(study, guess)}."
    if tuned := dict.fromkeys(name for group in study.groups for name in group.tuned):
        each = "arm and fold" if study.folds else "arm"
        yield f"Chosen for each {each} on validation {criterion.name}: {', '.join(tuned)}."
    if criterion.best:
        yield f"Each run counts at its best epoch by validation {criterion.name}."
    yield from dict.fromkeys(c.caveat for c in study.comparisons if c.caveat)
    covers = {c.covers for c in study.comparisons} or {"seeds"}
    tested = study.data.sizes.get("test", 0)
    if "seeds" in covers and any(group.count("ok") > 1 for group in study.groups):
        where = "these folds" if study.folds else f"this one test set of {tested:,} examples"
        yield f"Intervals cover the variation over seeds on {where}, not the drawing of other data."
    if "examples" in covers:
        by_group = ", by group" if study.data.grouped else ""
        rows = f"all {sum(study.data.sizes.values()):,} rows, in {study.folds} folds"
        yield (
            f"Intervals of differences cover the seeds and the drawing of "
            f"{rows if study.folds else f'the {tested:,} test examples'}{by_group}."
        )
    if len(study.comparisons) > 1:
        yield "Verdicts are adjusted for their number (Holm); intervals are not."


def _guessed(study: Study, guess: float) -> str:
    if study.data.classes:
        return f"majority class gives {100 * guess:.2f}% test error"
    return f"mean gives a test RMSE of {guess:.4g}"


def _weaknesses(study: Study) -> Iterator[str]:
    column = "test_error" if study.data.classes else "test_rmse"
    means = [e.mean for g in study.groups if (e := g.estimate(column))]
    if means and (guess := study.guess()) is not None and min(means) >= guess * (1 - 1e-5):
        yield f"no arm beats always guessing: the {_guessed(study, guess)}."
    if edges := [f"{g.label} ({describe(at)})" for g in study.groups if (at := _edges(g))]:
        yield f"the chosen value is at the edge of its grid for {listed(edges)}. Widen the grid."
    if ties := [group.label for group in study.groups if _is_tied(group)]:
        yield f"the chosen value ties with others on validation data for {listed(ties)}."
    if study.criterion.best and (rising := [g.label for g in study.groups if _ends_best(g)]):
        yield f"the best epoch is often the last for {listed(rising)}. Train for more epochs."
    tested = sum(study.data.sizes.values()) if study.folds else study.data.sizes.get("test")
    alike = any(c.verdict in ("equivalent", "identical") for c in study.comparisons)
    if (
        alike
        and study.criterion.metric == "error"
        and tested
        and (study.margin or 0) * tested < 100
    ):
        yield (
            f"one test example is {100 / tested:.2g} points, more than the margin. Arms that agree "
            "on so few examples may still differ on others."
        )


def _edges(group: Group) -> dict:
    """0 and 1 are where most settings end, so a grid cannot go beyond them."""
    found: dict = {}
    for name, value in group.tuned.items():
        values: Any = {spell(g.point.get(name)): g.point.get(name) for g in group.rivals}.values()
        if all(type(v) in (int, float) for v in values) and len(values) > 1:
            bounded = value == 0 or (value == 1 and "keep" in name)
            found |= {name: value} if value in (min(values), max(values)) and not bounded else {}
    return found


def _is_tied(group: Group) -> bool:
    ranks = sorted(rival.rank for rival in group.rivals)
    if len(ranks) < 2 or not np.isfinite(ranks[0][1]):
        return False
    return np.allclose(ranks[0], ranks[1], rtol=1e-6, atol=0)


def _ends_best(group: Group) -> bool:
    finished = [run for run in group.runs if run.status == "ok"]
    last = sum(group.criterion.position(run) == len(run.history["epoch"]) - 1 for run in finished)
    return last > len(finished) / 4
