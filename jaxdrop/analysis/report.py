"""The report: verdicts, table and figures, as one page and as files for a paper."""

import itertools
import os
import shlex
from collections.abc import Collection
from pathlib import Path
from typing import Any

from jaxdrop.analysis import budget, strength, tables, wording
from jaxdrop.analysis.effects import FEWEST_DATA_SETS
from jaxdrop.analysis.notes import background, notes
from jaxdrop.analysis.page import Page, Report, remove_figures, with_figures, write_page
from jaxdrop.analysis.pooling import pooled_report
from jaxdrop.analysis.results import Results
from jaxdrop.analysis.study import Study
from jaxdrop.choices import DEFAULTS
from jaxdrop.errors import InputError
from jaxdrop.store.folder import read_margins, remember_margin
from jaxdrop.store.manifest import MANIFEST
from jaxdrop.store.points import spell, varying
from jaxdrop.store.stored import StoredRuns
from jaxdrop.store.tidy import RESULTS

_ROWS_ON_SCREEN = 40
_DIVERGED_SHOWN = 100


def report(
    results: Results,
    *,
    baseline: str | None = None,
    margin: float | None = None,
    tune: Collection[str] | None = None,
    output: str | os.PathLike | None = None,
    metric: str | None = None,
    select: str | None = None,
    covers: str | None = None,
    figures: bool = True,
) -> Report:
    """Judges a study, and writes `report.html`, its tables and its figures.

    An option that is not given is taken from the sweep or command, if that set it. A suite's data
    sets are pooled, as by `pool`, and its margin is in percent. If it has fewer than three, or was
    run with `pool=False`, each gets a column of its own.

    Args:
        baseline: The arm that the others are compared with; by default the first.
        margin: Differences within this are equivalent, in the metric's unit. For the error that
            is percentage points, and 0.1 by default; other metrics have no default.
            The folder remembers it.
        tune: The axes on which each arm gets its best value on validation data; by default
            `learning_rate`.
        output: The folder to write to; by default the results' own.
        metric: What is tuned on and judged: "error" ("rmse" in regression), "loss", or any
            other that the runs recorded.
        select: "last", or "best": each run counts at its best epoch by the validation metric.
        covers: "examples", for intervals over seeds and test examples; or "seeds".
        figures: False leaves them out, which is much quicker.
    """
    if not isinstance(results, Results):
        raise InputError(f"{results!r} is not a Results. Pass load_results(workdir).")
    tune = [tune] if isinstance(tune, str) else tune
    options: dict[str, Any] = {"tune": tune, "metric": metric, "select": select, "covers": covers}
    folder = Path(output).expanduser() if output else results.workdir
    if not results.suite:
        study = Study(results.stored, "baseline", baseline=baseline, margin=margin, **options)
        found, judged_by = report_on(study, folder, figures), study.criterion.metric
    else:
        remembered, judged_by = results.suite.analysis, "pooled"
        last = read_margins(results.workdir).get(judged_by, remembered.get("margin"))
        found = pooled_report(
            results.datasets,
            results.failed,
            folder,
            baseline=baseline or remembered.get("baseline"),
            margin=last if margin is None else margin,
            figures=figures,
            pool=results.suite.pool and len(results.datasets) >= FEWEST_DATA_SETS,
            **options,
        )
    if output is None:
        for stored in results.datasets.values():
            _restore_table(stored)
        if margin is not None:
            remember_margin(folder, judged_by, margin)
    return found


def report_on(study: Study, folder: Path, figures: bool) -> Report:
    """That of one data set."""
    folder.mkdir(parents=True, exist_ok=True)
    runs = study.stored.runs
    table, rows = tables.study_table(study), tables.comparison_rows(study)
    tables.write(folder, table, tables.caption(study))
    tables.write_comparisons(folder, rows)
    curves = budget.curves({"": study}, study.comparisons, lambda fewer: fewer[""].comparisons)
    budget.write(folder, curves)
    strength.write(folder, strength.strengths({"": study}, pooled=True))
    hidden = len(table[_ROWS_ON_SCREEN + 1 :])
    page = Page(
        title=f"{study.data.name}: {len(runs):,} run{'s' if runs[1:] else ''}",
        verdicts=wording.verdicts(study),
        notes=notes(study) + ([f"table.md has {hidden:,} more rows."] if hidden else []),
        background=background(study),
        table=table[: _ROWS_ON_SCREEN + 1],
        details=tables.budget_table(study, curves),
        details_title="The difference against the budget; only the whole budget carries a verdict",
    )
    remove_figures(folder)
    if figures:
        from jaxdrop.analysis.figures import all_figures

        page = with_figures(
            page, all_figures(study, curves), folder, [g.label for g in study.groups]
        )
    path = write_page(page, folder, **_provenance(study.stored))
    return page.as_report(study.comparisons, rows, path)


def _provenance(stored: StoredRuns) -> dict[str, object]:
    """What the page says of where its runs came from."""
    manifest, first = stored.manifest, stored.points[0]
    axes = [name for name in varying(stored.points) if name != "trial" or not stored.searched]
    named = [*axes, "trial"] if stored.searched else axes
    commands = dict.fromkeys(_shell(c) for m in stored.manifests.values() for c in m.commands)
    diverged = [run for run in stored.runs if run.status == "diverged"]
    return {
        "manifest": manifest,
        "commands": commands,
        "settings": {
            k: spell(v) for k, v in first.items() if k not in ("arm", *named) and v is not None
        },
        "diverged": [
            (run, {k: spell(run.settings.get(k)) for k in named})
            for run in diverged[:_DIVERGED_SHOWN]
        ],
        "more_diverged": len(diverged[_DIVERGED_SHOWN:]),
    }


def _restore_table(stored: StoredRuns) -> None:
    """Rebuilds a lost `results.csv` if the chunks have all its rows, and merges those of shards."""
    alone = list(stored.manifests) == [stored.workdir.resolve()]
    whole = stored.finished_rows >= stored.manifest.finished_rows
    lost = alone and whole and not (stored.workdir / RESULTS).exists()
    if lost or not (stored.workdir / MANIFEST).exists():
        stored.write_table()


def _shell(flags: list[str]) -> str:
    """Every command of a study names one folder, so that together they rebuild it."""
    typed = itertools.takewhile(lambda flag: flag != DEFAULTS, flags)
    words = [shlex.quote(flag) for flag in typed if not flag.startswith("--source=")]
    return " \\\n    ".join(["jaxdrop run", *words, "--workdir=runs/replay"])
