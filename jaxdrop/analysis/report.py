"""The report: verdicts, table and figures, as one page and as files for a paper."""

import base64
import dataclasses
import io
import os
import shlex
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

from jaxdrop.analysis import tables, wording
from jaxdrop.analysis.compare import Comparison
from jaxdrop.analysis.study import Study
from jaxdrop.errors import InputError
from jaxdrop.store.files import write_atomically
from jaxdrop.store.formats import without_implied
from jaxdrop.store.points import setting_names, spell, varying
from jaxdrop.store.results import Results
from jaxdrop.store.tidy import RESULTS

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
    metric: str | None = None,
    select: str | None = None,
    covers: str | None = None,
) -> Report:
    """Judges a study, and writes `report.html`, `table.md`, `table.tex` and `figures/`.

    An option that is not given is taken from the sweep or command, if that set it.

    Args:
        baseline: The arm that the others are compared with; by default the first.
        margin: Differences within this are equivalent, in the metric's unit. For the error that
            is percentage points, and 0.1 by default; other metrics have no default.
        tune: The axes on which each arm gets its best value on validation data; by default
            `learning_rate`.
        output: The folder to write to; by default the results' own.
        metric: What is tuned on and judged: "error" ("rmse" in regression), "loss", or any
            other that the runs recorded.
        select: "last", or "best": each run counts at its best epoch by the validation metric.
        covers: "examples", for intervals over seeds and test examples; or "seeds".
    """
    import jinja2

    if not isinstance(results, Results):
        raise InputError(f"{results!r} is not a Results. Pass load_results(workdir).")
    manifest, tune = results.manifest, [tune] if isinstance(tune, str) else tune
    choices = {"metric": metric, "select": select, "covers": covers}
    study = Study(results, baseline=baseline, margin=margin, tune=tune, **choices)
    if output is None:
        _restore_table(results)
    folder = Path(output).expanduser() if output else results.workdir
    (folder / "figures").mkdir(parents=True, exist_ok=True)

    table = tables.study_table(study)
    write_atomically(folder / "table.md", tables.as_markdown(table))
    write_atomically(folder / "table.tex", tables.as_latex(table, tables.caption(study)))
    shown, hidden = table[: _ROWS_ON_SCREEN + 1], len(table[_ROWS_ON_SCREEN + 1 :])
    verdicts = wording.verdicts(study)
    notes = wording.notes(study) + ([f"table.md has {hidden:,} more rows."] if hidden else [])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # Once is enough: see the note.
        figures = _save_figures(study, folder / "figures")
    if figures and _lacks_letters("".join(group.label for group in study.groups)):
        notes.append("The figures' font lacks some letters; set matplotlib's font.family.")

    commands = dict.fromkeys(_shell(c) for m in results.manifests.values() for c in m.commands)
    axes = varying(results.points)
    page = jinja2.Environment(loader=jinja2.PackageLoader("jaxdrop.analysis", "."), autoescape=True)
    html = page.get_template("report.html").render(
        manifest=manifest,
        runs=len(results.runs),
        verdicts=verdicts,
        notes=notes,
        table=shown,
        figures=figures,
        commands=commands,
        settings={
            name: spell(value)
            for name in setting_names([without_implied(results.points[0], manifest.implied)])[1:]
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


def _restore_table(results: Results) -> None:
    """Rebuilds a `results.csv` that was lost, if the chunks still have all its rows."""
    alone = list(results.manifests) == [results.workdir.resolve()]
    whole = results.finished_rows >= results.manifest.finished_rows
    if alone and whole and not (results.workdir / RESULTS).exists():
        results.write_table()


def _lacks_letters(text: str) -> bool:
    from matplotlib import font_manager

    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    return not all(font.get_char_index(ord(letter)) for letter in text)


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
                figure.set_layout_engine("none")  # It is laid out now, and that is half the work.
                write_atomically(folder / f"{name}.{kind}", picture.getvalue())
            saved.append({"caption": caption, "png": base64.b64encode(picture.getvalue()).decode()})
    return saved
