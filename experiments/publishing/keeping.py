"""Copying what a finished study's figures rest on into `experiments/results/`."""

import json
import shutil
from pathlib import Path

import matplotlib
import pandas as pd

import jaxdrop as jd
from experiments.publishing import extras, regularisers
from experiments.publishing.tables import RESULTS
from jaxdrop.analysis import style
from jaxdrop.analysis.effects import pooled
from jaxdrop.analysis.study import Study
from jaxdrop.cli import flags, suite
from jaxdrop.store.run import write_kept_scores

# Those of a study's own report that the docs show.
FIGURES = {
    "dropout_mnist": ("curves",),
    "searched_2015": ("trials",),
    "best_mnist": ("curves",),
    "own_trick": ("forest",),
    "searched_regularisers": ("forest",),
}


def keep(workdir: Path) -> None:
    kept = RESULTS / workdir.name
    if (workdir / suite.INDEX).exists():
        _keep_suite(workdir, kept)
    else:
        results = _keep_runs(workdir, kept).results
        jd.report(results)
        if extra := extras.BY_STUDY.get(workdir.name):
            with matplotlib.rc_context(style.RC):
                extra(results, kept).savefig(kept / "figure.png")
    for name in FIGURES.get(workdir.name, ()):
        shutil.copy(workdir / f"figures/{name}.png", kept)


def _keep_runs(workdir: Path, kept: Path) -> Study:
    study = Study(jd.load_results(workdir))
    if any(run.status == "unfinished" for run in study.results.runs):
        raise SystemExit(f"error: {workdir} is unfinished. Run its study again first.")
    kept.mkdir(parents=True, exist_ok=True)
    shutil.copy(workdir / "results.csv", kept)
    # Its paths are made relative, so that they hold elsewhere.
    manifest = (workdir / "manifest.json").read_text().replace(f"{Path.cwd()}/", "")
    (kept / "manifest.json").write_text(manifest)
    chosen = [run for group in study.groups for run in group.runs]
    write_kept_scores(kept, chosen, study.criterion.metric)
    return study


def _keep_suite(workdir: Path, kept: Path) -> None:
    """`jaxdrop report` can pool the copy again. The docs read its summaries, which is quicker."""
    index = json.loads((workdir / suite.INDEX).read_text())
    if index["failed"]:
        raise SystemExit(f"error: {workdir} lacks {', '.join(index['failed'])}. Run it again.")
    studies = {name: _keep_runs(workdir / name, kept / name) for name in index["names"]}
    report = suite.report_suite(workdir, flags.parse("report", []))
    for name in (suite.INDEX, "comparisons.csv"):
        shutil.copy(workdir / name, kept)
    (kept / "report.txt").write_text(report.text + "\n")
    effects = [
        {"arm": e.group.arm, "data": e.data, "effect": e.value, "low": e.low, "high": e.high}
        | {"pairs": len(e.comparison.differences), "verdict": e.comparison.verdict}
        for arm in pooled(studies, None)
        for e in arm.effects
    ]
    pd.DataFrame(effects).to_csv(kept / "effects.csv", index=False, float_format="%.5f")
    both = [RESULTS / name for name in regularisers.STUDIES.values()]
    if kept in both and all(folder.exists() for folder in both):
        with matplotlib.rc_context(style.RC):
            regularisers.figure(RESULTS).savefig(both[0] / "figure.png")
