"""One verdict from the same study on several data sets."""

import dataclasses
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxdrop.analysis import leaderboard, tables, wording
from jaxdrop.analysis.effects import FEWEST_DATA_SETS, Effect, Pooled, new_data_set, pooled
from jaxdrop.analysis.groups import Group
from jaxdrop.analysis.leaderboard import in_percent
from jaxdrop.analysis.page import Page, Report, remove_figures, with_figures, write_page
from jaxdrop.analysis.poolable import check_poolable
from jaxdrop.analysis.results import Results
from jaxdrop.analysis.statistics import Estimate
from jaxdrop.analysis.study import Study, check_options
from jaxdrop.errors import InputError, listed
from jaxdrop.store import formats
from jaxdrop.store.folder import given_or_temporary
from jaxdrop.store.points import Row
from jaxdrop.store.stored import StoredRuns

_SENTENCES = 4
_CAPTION = "Effects against the baseline, in percent, pooled over data sets. Below zero is better."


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
    **options: Any,
) -> Report:
    """`failed` has why some data sets are unfinished or absent. `options` are each study's."""
    check_options((), {"margin": margin})
    if formats.load(folder) and any(one.workdir.parent != folder for one in named.values()):
        raise InputError(
            f"{folder} is a run folder, with a report of its own. Give another --output."
        )
    first = next(iter(named.values()))
    baseline = baseline or first.manifest.analysis.get("baseline") or first.points[0]["arm"]
    # The folders of one data set may each hold only some of its points.
    whole = {
        str(s.workdir): dataclasses.replace(s.manifest, settings=s.points) for s in named.values()
    }
    check_poolable(whole, baseline)
    studies = {name: Study(stored, baseline=baseline, **options) for name, stored in named.items()}
    found = pooled(studies, _as_effect(margin))

    table, rows = leaderboard.leaderboard(found), [_row(one, margin) for one in found]
    absent = listed(name for name in failed if name not in named)
    lacks = f" It lacks {absent}, which failed." if absent else ""
    page = Page(
        title=f"{len(studies)} data sets",
        verdicts=[sentence + lacks for sentence in _verdicts(found, margin)],
        notes=[
            *(f"Warning: {name} failed: {why}" for name, why in failed.items()),
            *_notes(studies, found),
        ],
        table=table,
        details=leaderboard.each_data_set(found),
        details_title="Each data set",
    )
    folder.mkdir(parents=True, exist_ok=True)
    tables.write(folder, table, _CAPTION, rows)
    leaderboard.write(folder, studies, found)
    remove_figures(folder)
    if figures:
        from jaxdrop.analysis.forest import pooled_figures

        page = with_figures(page, pooled_figures(found), folder, list(studies))
    comparisons = [one.comparison for one in found]
    return Report(comparisons=comparisons, text=page.text, path=write_page(page, folder), rows=rows)


def _names(every: Sequence[StoredRuns]) -> list[str]:
    """Those of the data sets, or of the folders if that is what tells them apart."""
    for names in ([one.name for one in every], [one.workdir.name for one in every]):
        if len(set(names)) == len(names):
            return names
    return [str(one.workdir) for one in every]


def _as_effect(percent: float | None) -> float | None:
    return percent and math.log1p(percent / 100)


def _verdicts(found: Sequence[Pooled], margin: float | None) -> list[str]:
    """With many arms, the leaderboard speaks for them, and the notes say how they differ."""
    if len(found) <= _SENTENCES:
        return [_sentence(one, margin) for one in found] or [
            "No verdict: no arm meets the baseline."
        ]
    effects = [effect for one in found for effect in one.effects]
    return [f"The leaderboard has {len(found)} verdicts, {_effort(effects)}."]


def _effort(effects: Sequence[Effect]) -> str:
    return " or ".join(
        dict.fromkeys(wording.effort(effect.group, effect.base) for effect in effects)
    )


def _sentence(one: Pooled, margin: float | None) -> str:
    c, count = one.comparison, len(one.effects)
    if not (mean := c.difference):
        return (
            f"No pooled verdict on {c.label} against {c.baseline}, which needs {FEWEST_DATA_SETS} "
            f"data sets and has {count}."
        )
    low, high = map(in_percent, new_data_set(mean))
    sentences = [
        f"{wording.claim(c, f'{margin or 0:g}%')}: {in_percent(mean.mean, mean.low, mean.high)} "
        f"over {count} data sets, {_effort(one.effects)}",
        *(_what_is_known(mean, one.effects) if c.verdict == "undecided" else ()),
        f"On a new data set, expect {low} to {high}",
        *wording.its_cost(c),
        wording.what_differs(one.effects[0].group, one.effects[0].base),
    ]
    return ". ".join(sentences) + "."


def _what_is_known(mean: Estimate, effects: Sequence[Effect]) -> Iterator[str]:
    gain, loss = (in_percent(end).lstrip("+-") for end in (mean.low, mean.high))
    bounds = [f"gain is under {gain}"] * (mean.low < 0) + [f"loss is under {loss}"] * (
        mean.high > 0
    )
    yield f"Any {', and any '.join(bounds)}"
    # Whether the seeds' luck explains half of the variance between the data sets.
    is_luck = np.mean([effect.noise**2 for effect in effects]) > mean.sd**2 / 2
    yield f"More {'seeds or more ' * bool(is_luck)}data sets would narrow that"


def _row(one: Pooled, margin: float | None) -> Row:
    c, first = one.comparison, next(iter(one.effects), None)
    arms = (first.group.arm, first.base.arm) if first else (c.label, c.baseline)
    return tables.comparison_row(c, *arms, "relative", _as_effect(margin), _effort(one.effects))


def _is_too_narrow(group: Group) -> bool:
    return any(wording.too_narrow(group))


def _notes(studies: Mapping[str, Study], found: Sequence[Pooled]) -> Iterator[str]:
    for c, effects in found:
        narrow = [e.data for e in effects if any(map(_is_too_narrow, (e.group, e.base)))]
        if narrow:
            yield f"Warning: for {c.label} or {c.baseline} a range is too narrow: {listed(narrow)}."
        if effects and len(found) > _SENTENCES:
            yield f"{c.label}: {wording.what_differs(effects[0].group, effects[0].base)}."
        if lacking := [name for name in studies if name not in {effect.data for effect in effects}]:
            yield (
                f"{c.label} is not compared on {listed(lacking)}: it was skipped there, or has no "
                "finished pair."
            )
        if lost := [effect.data for effect in effects if any(effect.comparison.diverged)]:
            yield (
                f"Seeds of {c.label} or {c.baseline} diverged on {listed(lost)}. Each scores what "
                "always guessing scores."
            )
    if busy := [
        k for k, s in studies.items() if any(run.status == "unfinished" for run in s.stored.runs)
    ]:
        yield f"Warning: unfinished runs of {listed(busy)} are left out."
    if grouped := [name for name, study in studies.items() if study.data.done]:
        yield f"Rows that belong together stay on one side of every split in {listed(grouped)}."
    yield "An effect is the change in a data set's metric, in percent. Below zero is better."
    yield "All this holds for data sets like these: the interval takes them as a random sample."
    if found[1:]:
        yield "Verdicts are adjusted for their number (Holm); intervals are not."
