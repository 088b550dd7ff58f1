"""The report: verdicts, table and figures, as one page and as files for a paper."""

from __future__ import annotations

import dataclasses
import os
import shlex
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from jaxdrop.analysis import tables, wording
from jaxdrop.analysis.compare import Comparison
from jaxdrop.analysis.notes import notes
from jaxdrop.analysis.page import Page, with_figures, write_page
from jaxdrop.analysis.study import Study
from jaxdrop.errors import InputError
from jaxdrop.store.folder import remember_margin
from jaxdrop.store.formats import without_implied
from jaxdrop.store.points import Row, spell, varying
from jaxdrop.store.results import Results
from jaxdrop.store.tidy import RESULTS

if TYPE_CHECKING:
    import pandas as pd

_ROWS_ON_SCREEN = 40
_DIVERGED_SHOWN = 100


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    """What `report` found. Printing it shows the table and the verdicts.

    Attributes:
        comparisons: Each arm against the baseline.
        text: The table and the verdicts.
        path: Of `report.html`.
    """

    comparisons: list[Comparison]
    text: str
    path: Path
    rows: list[Row] = dataclasses.field(default_factory=list, repr=False)

    def __str__(self) -> str:
        return f"{self.text}\n\nreport: {self.path}"

    def to_dataframe(self) -> pd.DataFrame:
        """A row for each comparison, as in `comparisons.csv`. Errors are fractions."""
        import pandas as pd

        return pd.DataFrame(self.rows, columns=tables.COMPARISON_COLUMNS)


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

    An option that is not given is taken from the sweep or command, if that set it.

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
    choices = {"metric": metric, "select": select, "covers": covers}
    tune = [tune] if isinstance(tune, str) else tune
    study = Study(results, baseline=baseline, margin=margin, tune=tune, **choices)
    folder = Path(output).expanduser() if output else results.workdir
    folder.mkdir(parents=True, exist_ok=True)
    if output is None:
        _restore_table(results)
        if margin is not None:
            remember_margin(folder, study.criterion.metric, margin)

    table, rows = tables.study_table(study), tables.comparison_rows(study)
    tables.write(folder, table, tables.caption(study), rows)
    hidden = len(table[_ROWS_ON_SCREEN + 1 :])
    page = Page(
        title=f"{study.data.name}: {len(results.runs):,} run{'s' if results.runs[1:] else ''}",
        verdicts=wording.verdicts(study),
        notes=notes(study) + ([f"table.md has {hidden:,} more rows."] if hidden else []),
        table=table[: _ROWS_ON_SCREEN + 1],
        details=tables.budget_table(study),
        details_title="The difference against the budget; only the whole budget carries a verdict",
    )
    if figures:
        from jaxdrop.analysis.figures import all_figures

        page = with_figures(page, all_figures(study), folder, [g.label for g in study.groups])
    path = write_page(page, folder, **_provenance(results))
    return Report(comparisons=study.comparisons, text=page.text, path=path, rows=rows)


def _provenance(results: Results) -> dict[str, object]:
    """What the page says of where its runs came from."""
    manifest, first = results.manifest, results.points[0]
    axes = [name for name in varying(results.points) if name != "trial" or not results.searched]
    named = [*axes, "trial"] if results.searched else axes
    commands = dict.fromkeys(_shell(c) for m in results.manifests.values() for c in m.commands)
    shared = without_implied(first, manifest.implied)
    diverged = [run for run in results.runs if run.status == "diverged"]
    return {
        "manifest": manifest,
        "commands": commands,
        "settings": {
            k: spell(v) for k, v in shared.items() if k not in ("arm", *named) and v is not None
        },
        "diverged": [
            (run, {k: spell(run.settings.get(k)) for k in named})
            for run in diverged[:_DIVERGED_SHOWN]
        ],
        "more_diverged": len(diverged[_DIVERGED_SHOWN:]),
    }


def _restore_table(results: Results) -> None:
    """Rebuilds a `results.csv` that was lost, if the chunks still have all its rows."""
    alone = list(results.manifests) == [results.workdir.resolve()]
    whole = results.finished_rows >= results.manifest.finished_rows
    if alone and whole and not (results.workdir / RESULTS).exists():
        results.write_table()


def _shell(flags: list[str]) -> str:
    """Every command of a study names one folder, so that together they rebuild it."""
    return " \\\n    ".join(["jaxdrop run", *map(shlex.quote, flags), "--workdir=runs/replay"])
