"""Copying what a finished study's figures rest on into `experiments/results/`."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import pandas as pd

import jaxdrop as jd
from experiments.publishing import extras
from experiments.publishing.tables import RESULTS
from jaxdrop.analysis import style
from jaxdrop.analysis.page import Report
from jaxdrop.analysis.study import Study
from jaxdrop.store.run import KEPT_SCORES, Run
from jaxdrop.store.stored import StoredRuns

# Those of a study's own report that the docs show.
FIGURES = {
    "dropout_mnist": ("curves",),
    "searched_2015": ("trials",),
    "best_mnist": ("curves",),
    "own_trick": ("profile",),
    "leaderboard": ("leaderboard",),
}
_SUMMARIES = ("comparisons.csv", "by_dataset.csv", "profile.csv")


def keep(workdir: Path) -> None:
    kept, results = RESULTS / workdir.name, jd.load_results(workdir)
    with tempfile.TemporaryDirectory() as scratch:
        report = jd.report(results, output=scratch)
        if results.suite:
            _keep_suite(results, report, kept)
        else:
            _keep_runs(results.stored, kept)
            if extra := extras.BY_STUDY.get(workdir.name):
                with matplotlib.rc_context(style.RC):
                    extra(results, kept).savefig(kept / "figure.png")
        for name in FIGURES.get(workdir.name, ()):
            shutil.copy(f"{scratch}/figures/{name}.png", kept)


def _keep_runs(stored: StoredRuns, kept: Path) -> None:
    study, workdir = Study(stored), stored.workdir
    if any(run.status == "unfinished" for run in stored.runs):
        raise SystemExit(f"error: {workdir} is unfinished. Run its study again first.")
    kept.mkdir(parents=True, exist_ok=True)
    shutil.copy(workdir / "results.csv", kept)
    # Its paths are made relative, so that they hold elsewhere.
    manifest = (workdir / "manifest.json").read_text().replace(f"{Path.cwd()}/", "")
    (kept / "manifest.json").write_text(manifest)
    chosen = [run for group in study.groups for run in group.runs]
    write_kept_scores(kept, chosen, study.criterion.metric)


def _keep_suite(results: jd.Results, report: Report, kept: Path) -> None:
    """Only its summaries are kept."""
    if results.failed:
        raise SystemExit(f"error: {results.workdir} lacks {', '.join(results.failed)}.")
    kept.mkdir(parents=True, exist_ok=True)
    (kept / "report.txt").write_text(report.summary.replace(f"{Path.cwd()}/", "") + "\n")
    for path in filter(Path.exists, map(report.path.with_name, _SUMMARIES)):
        pd.read_csv(path).to_csv(kept / path.name, index=False, float_format="%.6g")


def write_kept_scores(folder: Path, runs: Sequence[Run], metric: str) -> None:
    """What intervals over examples need of these runs, for a copy of a folder without chunks."""
    runs = [run for run in runs if run.status != "unfinished"]
    arrays: dict[str, Any] = {"runs": [run.key for run in runs]}
    for part in (f"scores/{metric}", f"scores/{metric}/bias", "examples/row", "examples/group"):
        for best in (False, True) if runs[0].manifest.best_by else (False,):
            rows = [run.per_example(part, best=best) for run in runs]
            if all(row is not None for row in rows):
                arrays[f"best/{part}" if best else part] = rows
    np.savez_compressed(folder / KEPT_SCORES, **arrays)
