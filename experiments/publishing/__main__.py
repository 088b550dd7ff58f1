"""Keeps finished studies, and regenerates the docs' tables from what is kept.

./launch.sh NAME --workdir=runs/NAME
python -m experiments.publishing runs/NAME...
"""

import shutil
import sys
from pathlib import Path

import matplotlib

import jaxdrop as jd
from experiments.publishing import extras, tables
from jaxdrop.analysis import style
from jaxdrop.analysis.study import Study
from jaxdrop.store.run import Run, write_kept_scores

FIGURES = {
    "dropout_mnist": ("curves", "seeds"),
    "best_mnist_tuning": ("heat_map",),
    "best_mnist_variants": ("seeds",),
    "best_dropout_mnist": ("curves",),
    "best_mnist": ("curves",),
    "virtual_tuning": ("seeds",),
    "adversarial_mnist": ("curves",),
    "adversarial_tuning": ("seeds",),
    "linear_fashion": ("curves",),
    "bfloat16_mnist": ("curves",),
    "quickstart": ("seeds",),
}


def _chosen(study: Study) -> tuple[list[Run], str]:
    return [run for group in study.groups for run in group.runs], study.criterion.metric


def keep(workdir: Path) -> None:
    results, kept = jd.load_results(workdir), tables.RESULTS / workdir.name
    if any(run.status == "unfinished" for run in results.runs):
        raise SystemExit(f"error: {workdir} is unfinished. Run its study again first.")
    jd.report(results)
    kept.mkdir(parents=True, exist_ok=True)
    figures = [f"figures/{name}.png" for name in FIGURES.get(workdir.name, ())]
    for name in ("results.csv", "manifest.json", *figures):
        shutil.copy(workdir / name, kept)
    manifest = kept / "manifest.json"  # Its paths are made relative, so that they hold elsewhere.
    manifest.write_text(manifest.read_text().replace(f"{Path.cwd()}/", ""))
    write_kept_scores(kept, *_chosen(Study(results)))
    if extra := extras.BY_STUDY.get(workdir.name):
        with matplotlib.rc_context(style.RC):
            extra(results, kept).savefig(kept / "figure.png")


for argument in sys.argv[1:]:
    keep(Path(argument))
for page in tables.PAGES:
    page.write_text(tables.refreshed(page.read_text()))
