"""The report on one study of several data sets: averaged over them, or side by side."""

import dataclasses
import itertools
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxdrop.analysis import budget, latex, leaderboard, pooled_wording, profile, strength, tables
from jaxdrop.analysis.compare import Comparison
from jaxdrop.analysis.effects import Effect, Pooled, every_pair, pooled
from jaxdrop.analysis.page import Page, Report, remove_figures, with_figures, write_page
from jaxdrop.analysis.poolable import check_poolable
from jaxdrop.analysis.results import Results
from jaxdrop.analysis.study import Study, check_options
from jaxdrop.errors import InputError, listed
from jaxdrop.store import formats
from jaxdrop.store.folder import given_or_temporary
from jaxdrop.store.points import PLAIN, Row
from jaxdrop.store.stored import StoredRuns


def pool(
    results: Iterable[Results],
    *,
    baseline: str | None = None,
    output: str | os.PathLike | None = None,
    margin: float | None = None,
    figures: bool = True,
) -> Report:
    """Judges each arm over several data sets, each of which has a study of its own.

    On one data set the effect is `log((a + 0.05 t) / (b + 0.05 t))`, for the mean test metrics of
    the arm and the baseline and the trivial guess's `t`, with AUC as `1 - AUC`. The verdict is on
    the mean of those effects, with a t interval over data sets, and needs at least three.

    Args:
        baseline, figures: As in `report`.
        output: The folder to write to; by default a temporary one.
        margin: Effects within this many percent are equivalent. There is no default.
    """
    results = [results] if isinstance(results, Results) else list(results)
    if not results or not all(isinstance(one, Results) for one in results):
        raise InputError("pool needs a list of Results. Pass [load_results(a), load_results(b)].")
    every = [stored for one in results for stored in one.datasets.values()]
    named, folder = dict(zip(_names(every), every, strict=True)), given_or_temporary(output)
    if len(named) < len(every):
        raise InputError("A folder is listed twice, so its data would count twice. List it once.")
    failed = {name: why for one in results for name, why in one.failed.items()}
    return pooled_report(named, failed, folder, baseline=baseline, margin=margin, figures=figures)


def pooled_report(
    named: Mapping[str, StoredRuns],
    failed: Mapping[str, str],
    folder: Path,
    *,
    baseline: str | None,
    margin: float | None,
    figures: bool,
    pool: bool = True,
    **options: Any,
) -> Report:
    """`failed` has why some data sets are unfinished or absent. `options` are each study's."""
    check_options((), {"margin": margin})
    if formats.load(folder) and any(one.workdir.parent != folder for one in named.values()):
        raise InputError(
            f"{folder} is a run folder, with a report of its own. Give another --output."
        )
    first = next(iter(named.values()))
    has_record = any(stored.manifest.recorded for stored in named.values())
    usual = PLAIN if has_record else first.points[0]["arm"]
    baseline = baseline or first.manifest.analysis.get("baseline") or usual
    # The folders of one data set may each hold only some of its points.
    whole = {
        str(s.workdir): dataclasses.replace(s.manifest, settings=s.points) for s in named.values()
    }
    check_poolable(whole, baseline, pool=pool)
    studies = {
        name: Study(stored, "all", baseline=baseline, **options) for name, stored in named.items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("profile.csv", "pairs.csv"):  # Each is of one kind of report only.
        (folder / name).unlink(missing_ok=True)
    effects = pooled(studies, _as_effect(margin))
    leaderboard.write_scores(folder, studies, effects)
    answer = (_averaged if pool else _side_by_side)(studies, effects, folder, margin)
    tables.write_comparisons(folder, answer.rows)
    strengths = strength.strengths(studies, pooled=pool)
    budget.write(folder, answer.curves)
    strength.write(folder, strengths)

    # What the user trained gets a line on its budget and its strength, and the figures of those.
    trained = [one.comparison.label for one in effects if one.is_trained]
    curves = {k: [c for c in answer.curves if c[max(c)].label == k] for k in trained}
    chosen = [one for one in strengths if one.group.label in (trained or [baseline])]
    tuning: list[str] = []
    for label in trained if len(trained) <= pooled_wording.SENTENCES else ():
        tuning += pooled_wording.on_the_budget(label, curves[label])
        own = [one for one in chosen if one.group.label == label]
        tuning += pooled_wording.on_the_strength(_where_it_helps(own, answer.comparisons))
    absent = listed(name for name in failed if name not in named)
    lacks = f" It lacks {absent}, which failed." if absent else ""
    page = Page(
        title=f"{len(studies)} data set{'s' * (len(studies) > 1)}",
        verdicts=[*(sentence + lacks for sentence in answer.sentences), *tuning],
        notes=[
            *(f"Warning: {name} failed: {why}" for name, why in failed.items()),
            *dict.fromkeys(pooled_wording.notes(studies, effects)),
        ],
        background=[*pooled_wording.background(studies, effects), answer.interval],
        table=answer.table,
        details=answer.details,
        details_title="Each data set",
    )
    remove_figures(folder)
    if figures:
        from jaxdrop.analysis import forest, tuning_figures

        shown = [curve for of_arm in curves.values() for curve in of_arm]
        drawn = itertools.chain(
            answer.figures(),
            tuning_figures.budget(shown, forest.percent, f"effect against {baseline} (%)"),
            tuning_figures.settings(chosen),
        )
        page = with_figures(page, drawn, folder, list(studies))
    return page.as_report(answer.comparisons, answer.rows, write_page(page, folder))


class _Answer(NamedTuple):
    """What differs between the two kinds of report. `interval` says what an interval covers."""

    comparisons: list[Comparison]
    rows: list[Row]
    table: tables.Table
    details: tables.Table
    sentences: list[str]
    interval: str
    curves: list[budget.Curve]
    figures: Callable[[], Iterable]


def _averaged(
    studies: Mapping[str, Study], effects: list[Pooled], folder: Path, margin: float | None
) -> _Answer:
    def compare(studies: Mapping[str, Study]) -> list[Comparison]:
        return [one.comparison for one in pooled(studies, None)]

    def figures() -> Iterable:
        from jaxdrop.analysis import forest

        return forest.pooled_figures(effects)

    comparisons, pairs = [one.comparison for one in effects], every_pair(effects)
    leaderboard.write(folder, effects, pairs, _caption(studies, f"over {len(studies)} data sets"))
    return _Answer(
        comparisons=comparisons,
        rows=[_row(one.comparison, one.effects, margin) for one in effects],
        table=leaderboard.leaderboard(effects),
        details=leaderboard.each_data_set(effects),
        sentences=pooled_wording.verdicts(effects, pairs, margin),
        interval="A pooled interval takes the data sets as a random sample of such data sets.",
        curves=budget.curves(studies, comparisons, compare),
        figures=figures,
    )


def _side_by_side(
    studies: Mapping[str, Study], effects: list[Pooled], folder: Path, margin: float | None
) -> _Answer:
    def figures() -> Iterable:
        from jaxdrop.analysis import heat_map

        return heat_map.heat_map(cells, list(studies))

    cells = profile.cells(studies, _as_effect(margin))
    comparisons = profile.as_reported(cells)
    profile.write(folder, cells, list(studies), _caption(studies, "on each data set, in percent"))
    of_cells = {(e.data, e.group.label, e.base.label): e for one in effects for e in one.effects}
    sentences = list(profile.sentences(cells, studies))
    sentences = [profile.KEY, *(sentences if len(sentences) <= pooled_wording.SENTENCES else [])]
    return _Answer(
        comparisons=comparisons,
        rows=[_row(c, [of_cells[c.dataset, c.label, c.baseline]], margin) for c in comparisons],
        table=profile.table(cells, list(studies)),
        details=profile.details(cells),
        sentences=sentences if cells else ["No verdict: no arm meets the baseline."],
        interval="Each interval covers the seeds, with their searches and any rows of their own.",
        curves=budget.curves(studies, comparisons, lambda s: profile.as_reported(profile.cells(s))),
        figures=figures,
    )


def _caption(studies: Mapping[str, Study], where: str) -> str:
    baseline = latex.readable(next(iter(studies.values())).baseline)
    return (
        f"Each method's effect against {baseline}, {where}. {pooled_wording.about_effects(studies)}"
    )


def _where_it_helps(
    strengths: list[strength.Strength], comparisons: Sequence[Comparison]
) -> list[strength.Strength]:
    """Of one arm's, that of the data set on which it does best. A pooled one is alone anyway."""
    effects = {(c.dataset, c.label): c.difference.mean for c in comparisons if c.difference}
    return sorted(strengths, key=lambda one: effects.get((one.dataset, one.group.label), 0))[:1]


def _names(every: Sequence[StoredRuns]) -> list[str]:
    """Those of the data sets, or of the folders if that is what tells them apart."""
    for names in ([one.name for one in every], [one.workdir.name for one in every]):
        if len(set(names)) == len(names):
            return names
    return [str(one.workdir) for one in every]


def _as_effect(percent: float | None) -> float | None:
    return percent and math.log1p(percent / 100)


def _row(c: Comparison, effects: Sequence[Effect], margin: float | None) -> Row:
    arms = (effects[0].group.arm, effects[0].base.arm) if effects else (c.label, c.baseline)
    tuning = pooled_wording.effort(effects)
    tuning += ", recorded" if any(effect.group.source != "trained" for effect in effects) else ""
    return tables.comparison_row(c, *arms, "relative", _as_effect(margin), tuning)
