"""The report: verdicts, table and figures, as one page and as files for a paper."""

import base64
import dataclasses
import io
import os
import shlex
from collections.abc import Collection
from pathlib import Path
from typing import Any

from jaxdrop.analysis import tables
from jaxdrop.analysis.study import Comparison, Study
from jaxdrop.errors import InputError
from jaxdrop.results.files import write_atomically
from jaxdrop.results.results import Results
from jaxdrop.results.table import setting_names, spell, varying

_ROWS_ON_SCREEN = 40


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

    def __str__(self) -> str:
        return f"{self.text}\n\nreport: {self.path}"


def report(
    results: Results,
    *,
    baseline: str | None = None,
    margin: float | None = None,
    tune: Collection[str] | None = None,
    output: str | os.PathLike | None = None,
) -> Report:
    """Judges a study, and writes `report.html`, `table.md`, `table.tex` and `figures/`.

    An option that is not given is taken from the command that ran the study, if that set it.

    Args:
        baseline: The arm that the others are compared with; by default the first.
        margin: Test errors within this many percentage points are equivalent; by default 0.1.
        tune: The axes on which each arm gets its best value by validation error; by default
            `learning_rate`.
        output: The folder to write to; by default the results' own.
    """
    import jinja2

    if not isinstance(results, Results):
        raise InputError(f"{results!r} is not a Results. Pass load_results(workdir).")
    given: dict[str, Any] = {
        "baseline": baseline,
        "margin": margin,
        "tune": [tune] if isinstance(tune, str) else tune,
    }
    manifest = results._manifests[0]
    study = Study(results, **manifest.analysis | {k: v for k, v in given.items() if v is not None})
    folder = Path(output).expanduser() if output else results.workdir
    (folder / "figures").mkdir(parents=True, exist_ok=True)

    table = tables.study_table(study)
    write_atomically(folder / "table.md", tables.as_markdown(table))
    write_atomically(folder / "table.tex", tables.as_latex(table))
    shown, hidden = table[: _ROWS_ON_SCREEN + 1], len(table[_ROWS_ON_SCREEN + 1 :])
    verdicts = study.verdicts()
    notes = study.notes() + [f"table.md has {hidden:,} more rows."] * bool(hidden)

    commands = dict.fromkeys(_shell(c) for m in results._manifests for c in m.commands)
    axes = varying(results.points)
    page = jinja2.Environment(loader=jinja2.PackageLoader("jaxdrop.analysis", "."), autoescape=True)
    html = page.get_template("report.html").render(
        manifest=manifest,
        runs=len(results.runs),
        verdicts=verdicts,
        notes=notes,
        table=shown,
        figures=_save_figures(study, folder / "figures"),
        commands=commands,
        settings={
            name: spell(value)
            for name in setting_names(results.points)[1:]
            if name not in axes and (value := results.points[0].get(name)) is not None
        },
        diverged=[
            (run, {k: spell(run.settings.get(k)) for k in axes})
            for run in results.runs
            if run.status == "diverged"
        ],
    )
    write_atomically(folder / "report.html", html)
    text = "\n\n".join(filter(None, [tables.as_text(shown), "\n".join(verdicts), "\n".join(notes)]))
    return Report(comparisons=study.comparisons, text=text, path=folder / "report.html")


def _shell(lines: list[str]) -> str:
    return " \\\n    ".join(["jaxdrop run", *map(shlex.quote, lines)])


def _save_figures(study: Study, folder: Path) -> list[dict[str, Any]]:
    import matplotlib

    from jaxdrop.analysis import figures, style

    saved = []
    with matplotlib.rc_context(style.RC):
        for name, caption, figure in figures.all_figures(study):
            for kind in ("pdf", "png"):
                picture = io.BytesIO()
                figure.savefig(picture, format=kind)
                write_atomically(folder / f"{name}.{kind}", picture.getvalue())
            saved.append({"caption": caption, "png": base64.b64encode(picture.getvalue()).decode()})
    return saved
