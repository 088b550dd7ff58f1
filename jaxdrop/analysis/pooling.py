"""One verdict from the same study on several data sets."""

import collections
import dataclasses
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxdrop.analysis import tables, wording
from jaxdrop.analysis.effects import FEWEST_DATA_SETS, Effect, Pooled, new_data_set, pooled
from jaxdrop.analysis.page import Page, Report, remove_figures, with_figures, write_page
from jaxdrop.analysis.poolable import check_poolable
from jaxdrop.analysis.results import Results
from jaxdrop.analysis.study import Study, check_options
from jaxdrop.errors import InputError, listed
from jaxdrop.store import formats
from jaxdrop.store.folder import given_or_temporary
from jaxdrop.store.points import Row
from jaxdrop.store.stored import StoredRuns

_CAPTION = "Relative differences from the baseline, in percent, pooled over data sets."


def pool(
    results: Iterable[Results],
    *,
    baseline: str | None = None,
    output: str | os.PathLike | None = None,
    margin: float | None = None,
    figures: bool = True,
) -> Report:
    """Judges each arm over several data sets, each of which has a study of its own.

    On one data set the effect is `(a - b) / ((a + b) / 2)`, for the mean test metrics of the arm
    and the baseline, with AUC as `1 - AUC`. The verdict is on the mean of those effects, with a t
    interval over data sets, and needs at least three.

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
    found = pooled(studies, margin and margin / 100)

    table, rows = _table(found), [_row(one, margin) for one in found]
    absent = listed(name for name in failed if name not in named)
    lacks = f" It lacks {absent}, which failed." if absent else ""
    page = Page(
        title=f"{len(studies)} data sets",
        verdicts=[_sentence(one, margin) + lacks for one in found]
        or ["No verdict: no arm meets the baseline."],
        notes=[
            *(f"Warning: {name} failed: {why}" for name, why in failed.items()),
            *_notes(studies, found),
        ],
        table=table,
        details=_by_data_set(found),
        details_title="Each data set",
    )
    folder.mkdir(parents=True, exist_ok=True)
    tables.write(folder, table, _CAPTION, rows)
    remove_figures(folder)
    if figures:
        from jaxdrop.analysis.forest import forest

        page = with_figures(page, forest(found), folder, list(studies))
    comparisons = [one.comparison for one in found]
    return Report(comparisons=comparisons, text=page.text, path=write_page(page, folder), rows=rows)


def _names(every: Sequence[StoredRuns]) -> list[str]:
    """Those of the data sets, or of the folders if that is what tells them apart."""
    for names in ([one.name for one in every], [one.workdir.name for one in every]):
        if len(set(names)) == len(names):
            return names
    return [str(one.workdir) for one in every]


def _percent(mean: float, low: float, high: float) -> str:
    ends = f" ({100 * low:+.1f} to {100 * high:+.1f})" if math.isfinite(high) else ""
    return f"{100 * mean:+.1f}%{ends}"


def _counts(effects: Sequence[Effect]) -> str:
    tally = collections.Counter(effect.comparison.verdict for effect in effects)
    counts = {verdict: tally[verdict] for verdict in ("better", "worse", "undecided")} | tally
    return ", ".join(
        f"{n} {verdict.replace('none', 'without one')}" for verdict, n in counts.items()
    )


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
    low, high = (f"{100 * end:+.1f}%" for end in new_data_set(mean))
    narrow = [
        e.data
        for e in one.effects
        if any(wording.too_narrow(e.group)) or any(wording.too_narrow(e.base))
    ]
    return (
        f"{wording.claim(c, f'{margin or 0:g}%')}: {_percent(mean.mean, mean.low, mean.high)} over "
        f"{count} data sets, {_effort(one.effects)}. On a new data set, expect {low} to {high}."
        + "".join(f" {text}." for text in wording.its_cost(c))
        + f" {wording.what_differs(one.effects[0].group, one.effects[0].base)}."
        + (f" But a range is too narrow on {listed(narrow)}." if narrow else "")
    )


def _table(found: Sequence[Pooled]) -> tables.Table:
    rows = [["arm", "data sets", "verdicts on each", "mean difference (95% interval)", "verdict"]]
    for c, effects in found:
        mean = _percent(d.mean, d.low, d.high) if (d := c.difference) else ""
        rows.append([c.label, str(len(effects)), _counts(effects), mean, c.verdict])
    return rows


def _by_data_set(found: Sequence[Pooled]) -> tables.Table:
    return [["arm", "data", "metric", "pairs", "difference (95% interval)", "verdict"]] + [
        [
            c.label,
            e.data,
            e.group.criterion.name,
            str(len(e.comparison.differences)),
            _percent(e.value, e.low, e.high),
            e.comparison.verdict,
        ]
        for c, effects in found
        for e in effects
    ]


def _row(one: Pooled, margin: float | None) -> Row:
    c, first = one.comparison, next(iter(one.effects), None)
    arms = (first.group.arm, first.base.arm) if first else (c.label, c.baseline)
    return tables.comparison_row(
        c, *arms, "relative", margin and margin / 100, _effort(one.effects)
    )


def _notes(studies: Mapping[str, Study], found: Sequence[Pooled]) -> Iterator[str]:
    for c, effects in found:
        if large := [effect.data for effect in effects if abs(effect.value) > 1]:
            yield (
                f"Warning: {c.label} differs by over 100% on {listed(large)}, which may rest on a "
                "handful of errors."
            )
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
    yield "A difference is relative to the mean of the two sides' metrics. Below zero is better."
    yield "All this holds for data sets like these: the interval takes them as a random sample."
    if found[1:]:
        yield "Verdicts are adjusted for their number (Holm); intervals are not."
