"""What a reader must know to trust a study's answer."""

from collections.abc import Iterator

import numpy as np

from jaxdrop import limits
from jaxdrop.analysis import tables, tuning
from jaxdrop.analysis.groups import Group, best_at_each, comparable
from jaxdrop.analysis.strength import strengths
from jaxdrop.analysis.study import Study
from jaxdrop.analysis.wording import DIVERGED, HOLM, SENTENCES, too_narrow, what_differs
from jaxdrop.core.metrics import BUILT_IN
from jaxdrop.core.tasks import TASKS
from jaxdrop.errors import listed
from jaxdrop.store.formats import has_reversed_metric
from jaxdrop.store.points import describe, varying
from jaxdrop.store.ranges import ranges_in

_FEW_ARMS = 3


def notes(study: Study) -> list[str]:
    """What changes the meaning of the verdicts; and for a few arms, their best settings."""
    warnings = [f"Warning: {text}" for text in _weaknesses(study)]
    typical = _typical_choices(study) if len(study.groups) <= _FEW_ARMS else ()
    return [*warnings, *_left_out(study), *_meaning(study), *typical]


def background(study: Study) -> list[str]:
    """How the verdicts came about."""
    typical = _typical_choices(study) if len(study.groups) > _FEW_ARMS else ()
    return [*_targets(study), *_choices(study), *typical, *_intervals(study)]


def _weaknesses(study: Study) -> Iterator[str]:
    groups, metric = study.groups, study.criterion.metric
    firsts = {group.label: group.runs[0] for group in groups if group.runs}
    if wrong := [
        k for k, r in firsts.items() if has_reversed_metric(r.manifest, r.point, r.settings, metric)
    ]:
        yield (
            f"jaxdrop 0.2 took label 1 for the positive class, so the {study.criterion.name} of "
            f"{listed(wrong)} is wrong. Run it again in another workdir."
        )
    costs = [study.criterion.sign * e.mean for group in groups if (e := group.on("test"))]
    guess = study.guess() if metric != "calibration" else None
    if costs and guess and min(costs) >= study.criterion.sign * guess - 1e-5 * abs(guess):
        yield f"no arm beats always guessing: the {_guessed(study, guess)}."
    if any(any(too_narrow(group)) for group in groups):
        yield "a range or grid is too narrow. Extend the grid, or the range in a new workdir."
    if any(group.settings_tried != base.settings_tried for group, base in study.pairs):
        yield f"the arms' budgets differ, which favours the one that tried more: {_budgets(study)}."
    if ties := [group.label for group in groups if _is_tied(group)]:
        yield f"the chosen value ties with others on validation data for {listed(ties)}."
    if study.criterion.best and (rising := [g.label for g in groups if _ends_best(g)]):
        yield f"the best epoch is often the last for {listed(rising)}. Train for more epochs."
    tested = sum(study.data.sizes.values()) if study.folds else study.data.sizes.get("test")
    alike = any(c.verdict in ("equivalent", "identical") for c in study.comparisons)
    if alike and metric == "error" and tested and (study.margin or 0) * tested < 100:
        yield (
            f"one test example is {100 / tested:.2g} points, more than the margin. Arms that agree "
            "on so few examples may still differ on others."
        )


def _left_out(study: Study) -> Iterator[str]:
    runs, criterion = study.stored.runs, study.criterion
    diverged = [run for run in runs if run.status == "diverged"]
    if diverged and not study.stored.searched:
        yield (
            f"{len(diverged):,} of {len(runs):,} runs diverged, the first in epoch "
            f"{min(run.epoch for run in diverged)}. They {DIVERGED}. A lower learning rate "
            "may help."
        )
    if unfinished := sum(run.status == "unfinished" for run in runs):
        yield f"{unfinished} of {len(runs)} runs are unfinished, and left out."
    column = f"test_{criterion.metric}"
    finished = (run for group in study.groups for run in group.runs if run.status == "ok")
    blank = sum(not np.isfinite(criterion.value(run, column)) for run in finished)
    if blank and "test" in study.data.sizes:
        yield f"{blank} runs have no finite test {criterion.name}, and score as diverged ones do."
    if others := listed(group.label for group in study.other_task):
        yield f"Not compared, since the baseline tells other classes apart: {others}."
    aside = [
        f"{group.label} {describe({k: point.get(k) for k in group.tune})} "
        f"({seeds} of {len(group.ended_seeds)} seeds)"
        for group in study.groups
        for point, seeds in group.set_aside
    ]
    if aside:
        yield f"Set aside, with too few seeds to be ranked: {listed(aside)}."
    shown = {group.label for group in study.groups}
    if old := [group.label for group in study.superseded if group.label not in shown]:
        yield f"Left out, since they were made longer: {listed(old)}."
    if study.stored.missing_shards:
        yield f"Missing shards: {', '.join(study.stored.missing_shards)}."


def _meaning(study: Study) -> Iterator[str]:
    criterion = study.criterion
    if (guess := study.guess()) is not None and criterion.metric != "calibration":
        yield f"Always guessing the {_guessed(study, guess)}."
    if cut := [g.label for g in study.groups if g.budget and len(g.table) > len(g.tried)]:
        yield f"To keep the budgets equal, the later trials of {listed(cut)} are left out."
    if criterion.metric not in ("loss", "error", "rmse", *BUILT_IN):
        better = "Higher" if criterion.higher_is_better else "Lower"
        yield (
            f"{better} {criterion.name} counts as better. jaxdrop.Metric sets a metric's direction."
        )
    if criterion.best:
        yield f"Each run counts at its best epoch by validation {criterion.name}."
    yield from dict.fromkeys(c.caveat for c in study.comparisons if c.caveat)
    if len(study.comparisons) > SENTENCES:
        for group, base in {group.arm: (group, base) for group, base in study.pairs}.values():
            yield f"{what_differs(group, base)}."
    if len(study.comparisons) > 1:
        yield HOLM


def _targets(study: Study) -> Iterator[str]:
    count = len(study.data.target_names)
    if count and TASKS[study.data.task].standardised:
        yield "The overall RMSE is in standardised units, and a target's own RMSE in its units."
    if count > limits.REPORTED_TARGETS:
        yield f"The {count:,} targets are too many for a figure each. Run.predictions has them all."
    if len(study.beside) > tables.COLUMNS_BESIDE:
        for group in (group for group in study.groups[: 2 * SENTENCES] if group.on("test")):
            each = (
                f"{c.title('test')} {tables.figure_beside(study, group, c)}" for c in study.beside
            )
            yield f"By target, {group.label} has {', '.join(each)}."


def _choices(study: Study) -> Iterator[str]:
    criterion, searched = study.criterion, [group for group in study.groups if group.budget]
    yield from (f"{text[0].upper()}{text[1:]}." for text in study.data.done)
    if criterion.metric == study.data.metric == "brier":
        yield "The metric is the Brier score: the default in a suite, and for rare classes."
    if searched and (diverged := sum(run.status == "diverged" for run in study.stored.runs)):
        yield (
            f"{diverged:,} of {len(study.stored.runs):,} runs diverged, as some do in a wide range "
            "of rates. A seed counts as diverged only if all its trials did."
        )
    if tuned := dict.fromkeys(name for group in study.groups for name in group.tuned):
        each = "arm and seed" if searched else "arm and fold" if study.folds else "arm"
        yield f"Chosen for each {each} on validation {criterion.name}: {', '.join(tuned)}."
    if tuned or study.stored.searched:
        yield f"Budgets, in settings tried: {_budgets(study)}."
    for group in searched[: 2 * SENTENCES]:
        yield f"Each seed of {group.label} searched {describe(ranges_in(group.point))}."
        for edge in (edge for edge in tuning.edges_of_ranges(group) if edge.off):
            yield f"The search of {group.label} prefers {edge.name} off, at its range's {edge.end}."
    if probes := study.stored.manifest.probes:
        yield f"Tracked in results.csv, and drawn in figures/tracked.png: {listed(probes)}."


def _typical_choices(study: Study) -> Iterator[str]:
    names = varying([group.point for group in study.groups])
    for strength in strengths({"": study}, pooled=True)[: 2 * SENTENCES]:
        group = strength.group
        flag = strength.flag([*names, *group.tuned])
        yield f"The seeds' median choice for {group.label}, not itself tested: {flag}"


def _intervals(study: Study) -> Iterator[str]:
    covers = {c.covers for c in study.comparisons} or {"seeds"}
    tested = study.data.sizes.get("test", 0)
    seeds = "the seeds, with their searches," if study.stored.searched else "the seeds"
    if "seeds" in covers and any(group.count("ok") > 1 for group in study.groups):
        where = "these folds" if study.folds else f"this one test set of {tested:,} examples"
        yield f"Intervals cover the variation over seeds on {where}, not the drawing of other data."
    if "examples" in covers:
        rows = f"all {sum(study.data.sizes.values()):,} rows, in {study.folds} folds"
        yield (
            f"Intervals of differences cover {seeds} and the drawing of "
            f"{rows if study.folds else f'the {tested:,} test examples'}"
            f"{', by group' if study.data.grouped else ''}."
        )


def _budgets(study: Study) -> str:
    return listed(dict.fromkeys(f"{group.arm} {group.settings_tried}" for group in study.groups))


def _guessed(study: Study, guess: float) -> str:
    task, criterion = TASKS[study.data.task], study.criterion
    if criterion.metric == "error":
        return f"{task.guessed} gives {100 * guess:.2f}% test error"
    guessed = task.guessed if task.metric != "error" else "frequency of each class"
    return f"{guessed} gives a test {criterion.name} of {guess:.4g}"


def _is_tied(group: Group) -> bool:
    if not group.rivals[1:]:
        return False
    rivals = best_at_each(group.tried, group.tune, group.criterion)
    _, seeds = comparable({rival: rival.ended_seeds for rival in rivals})
    ranks = sorted(rival.rank(seeds) for rival in rivals)
    return (
        bool(ranks[1:])
        and ranks[0][1] < np.inf
        and np.allclose(ranks[0], ranks[1], rtol=1e-6, atol=0)
    )


def _ends_best(group: Group) -> bool:
    finished = [run for run in group.runs if run.status == "ok"]
    last = sum(group.criterion.position(run) == len(run.history["epoch"]) - 1 for run in finished)
    return last > len(finished) / 4
