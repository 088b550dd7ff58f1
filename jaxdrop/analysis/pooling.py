"""One verdict from the same study on several data sets."""

import collections
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from jaxdrop.analysis import tables, wording
from jaxdrop.analysis.choose import describe
from jaxdrop.analysis.effects import FEWEST_DATA_SETS, Effect, Pooled, new_data_set, pooled
from jaxdrop.analysis.page import Page, with_figures, write_page
from jaxdrop.analysis.report import Report
from jaxdrop.analysis.study import Study, check_options
from jaxdrop.errors import InputError, listed
from jaxdrop.store.folder import given_or_temporary
from jaxdrop.store.manifest import MANIFEST
from jaxdrop.store.points import Row, varying
from jaxdrop.store.ranges import ranges_in
from jaxdrop.store.results import Results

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
    named, folder = list(zip(_names(results), results, strict=True)), given_or_temporary(output)
    return pooled_report(named, {}, folder, baseline=baseline, margin=margin, figures=figures)


def pooled_report(
    named: Sequence[tuple[str, Results]],
    failed: Mapping[str, str],
    folder: Path,
    *,
    baseline: str | None,
    margin: float | None,
    figures: bool,
) -> Report:
    """`failed` has the data sets that should be there too, each with why it is not."""
    check_options((), {"margin": margin})
    _refuse_repeats(named)
    if (folder / MANIFEST).exists():
        raise InputError(
            f"{folder} is a run folder, with a report of its own. Give another --output."
        )
    baseline = baseline or Study(named[0][1], covers="seeds").baseline
    for name, results in named:
        if baseline not in {point["arm"] for point in results.points}:
            raise InputError(
                f"{name} has no arm {baseline!r}. Name a baseline that every study has."
            )
    studies = {name: Study(results, baseline=baseline) for name, results in named}
    found = pooled(studies, margin and margin / 100)

    table, rows = _table(found), [_row(one, margin) for one in found]
    lacks = f" It lacks {listed(failed)}, which failed." if failed else ""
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
    if figures:
        from jaxdrop.analysis.forest import forest

        page = with_figures(page, forest(found), folder, list(studies))
    comparisons = [one.comparison for one in found]
    return Report(comparisons=comparisons, text=page.text, path=write_page(page, folder), rows=rows)


def _names(results: Sequence[Results]) -> list[str]:
    """Those of the data sets, or of the folders if that is what tells them apart."""
    for names in ([r.manifest.data.name for r in results], [r.workdir.name for r in results]):
        if len(set(names)) == len(names):
            return names
    return [str(one.workdir) for one in results]


def _refuse_repeats(named: Sequence[tuple[str, Results]]) -> None:
    for (_, a), (_, b) in itertools.combinations(named, 2):
        ours, theirs = a.manifest.data, b.manifest.data
        if ours.raw_checksum and theirs.raw_checksum:
            same = ours.raw_checksum == theirs.raw_checksum
        else:  # An older folder knows its data only as preprocessed.
            same = len({(d.name, sum(d.sizes.values()), *d.classes) for d in (ours, theirs)}) == 1
        if same or ours.checksum == theirs.checksum:
            raise InputError(
                f"{a.workdir} and {b.workdir} hold the same data, which would count twice. Leave "
                "one out."
            )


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
        if len({(e.group.settings_tried, e.base.settings_tried) for e in effects}) > 1:
            each = listed(
                f"{e.data} {e.group.settings_tried} against {e.base.settings_tried}"
                for e in effects
            )
            yield f"Warning: the budgets of {c.label} differ between data sets: {each}."
        if len(meanings := {_meaning(effect): effect.data for effect in effects}) > 1:
            each = "; ".join(f"{text or 'nothing'} on {data}" for text, data in meanings.items())
            yield (
                f"Warning: what sets {c.label} apart from {c.baseline} differs between data sets: "
                f"{each}."
            )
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
            yield f"Diverged seeds of {c.label} or {c.baseline} are left out on {listed(lost)}."
    if busy := [
        k for k, s in studies.items() if any(run.status == "unfinished" for run in s.results.runs)
    ]:
        yield f"Warning: unfinished runs of {listed(busy)} are left out."
    yield "A difference is relative to the mean of the two sides' metrics. Below zero is better."
    yield "All this holds for data sets like these: the interval takes them as a random sample."
    if found[1:]:
        yield "Verdicts are adjusted for their number (Holm); intervals are not."


def _meaning(effect: Effect) -> str:
    """The settings in which an arm differs from the baseline, but for ranges that both search."""
    ours, theirs = effect.group.point, effect.base.point
    searched = ranges_in(ours).keys() & ranges_in(theirs).keys()
    chosen = {"arm", *searched, *effect.group.tuned, *effect.base.tuned}
    return describe(
        {
            k: ours.get(k)
            for k in sorted(varying([ours, theirs]))
            if k not in chosen and ours.get(k) is not None
        }
    )
