"""How often the interval of a search holds the truth, over fresh draws of small synthetic tables.

Each draw is a whole study of dropout against none, with new seeds. The truth is the difference
that its chosen models have on a large unseen set.
"""

import dataclasses
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import jaxdrop as jd
from experiments.benchmarks import coverage
from experiments.benchmarks.coverage import UNSEEN, Task, unseen_scores
from jaxdrop.analysis.study import Study
from jaxdrop.analysis.tables import Table
from jaxdrop.store.ranges import drawn

DRAWS, TRIALS, SEEDS = 200, 8, 10
RATE, KEEP = jd.between(0.003, 1, scale="log"), jd.between(0.4, 1)
ARMS: list[dict[str, Any]] = [
    {"arm": "plain", "keep": 1.0, "learning_rate": RATE},
    {"arm": "dropout", "keep": KEEP, "learning_rate": RATE},
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Search(Task):
    """With `shared`, all seeds train one seed's trials, and choose on their mean."""

    metric: str
    folds: int | None = None
    shared: bool = False
    keep: float = 1.0
    epochs: int = 15


SEARCHES = (
    Search(name="classes, 400 rows", sizes=(1,) * 400, metric="loss"),
    Search(name="regression, 300 rows", sizes=(1,) * 300, metric="rmse", regression=True),
    Search(name="classes, 300 rows in 5 folds", sizes=(1,) * 300, metric="error", folds=5),
    Search(name="the first, with one shared search", sizes=(1,) * 400, metric="loss", shared=True),
)


def build(data: jd.Dataset, keep: float, learning_rate: float) -> jd.Recipe:
    return dataclasses.replace(coverage.build(data, keep, learning_rate), metrics={})


def _one_draw(search: Search, number: int, unseen: tuple[np.ndarray, ...], folder: Path) -> dict:
    x, y, _ = search.draw(np.random.default_rng([len(search.sizes), search.regression, number]))
    task = "regression" if search.regression else "classification"
    data = jd.Dataset.from_arrays(x, y, task=task, folds=search.folds)
    seeds = range(number * SEEDS + 1, (number + 1) * SEEDS + 1)
    options: dict[str, Any] = {"trials": TRIALS, "metric": search.metric, "save_predictions": False}
    points, tune = ARMS, None
    if search.shared:
        trials = [drawn(arm | {"trial": t}, seeds[0]) for arm in ARMS for t in range(1, TRIALS + 1)]
        points = [{name: trial[name] for name in ARMS[0]} for trial in trials]
        options["trials"], tune = None, ["keep", "learning_rate"]
    epochs = search.epochs
    results = jd.sweep(
        build,
        points,
        data,
        seeds=seeds,
        epochs=epochs,
        eval_every=epochs,
        workdir=folder,
        **options,
    )
    (found,) = jd.report(results, tune=tune, figures=False).to_dataframe().itertuples()
    study = Study(results.stored, tune=tune, covers="seeds")
    plain, dropout = (
        np.mean([unseen_scores(run, *unseen)[search.metric] for run in group.runs])
        for group in study.groups
    )
    sign = {"better": -1, "worse": 1}.get(found.verdict, 0)
    return {
        "task": search.name,
        "truth": dropout - plain,
        "low": found.low,
        "high": found.high,
        "sign": sign,
    }


def measure(
    folder: Path, draws: int = DRAWS, searches: tuple[Search, ...] = SEARCHES
) -> pd.DataFrame:
    """A row for each draw. Sweeps that `folder` already holds are not run again."""
    rows = []
    for search in searches:
        unseen = search.draw(np.random.default_rng(1234), UNSEEN // len(search.sizes))[:2]
        with warnings.catch_warnings(action="error", category=jd.JaxdropWarning):
            for number in range(draws):
                rows.append(
                    _one_draw(search, number, unseen, folder / f"{SEARCHES.index(search)}-{number}")
                )
    return pd.DataFrame(rows)


def summary(rows: pd.DataFrame) -> Table:
    mean = rows.groupby("task")["truth"].transform("mean")
    shares = pd.DataFrame(
        {
            "holds the truth %": rows["truth"].between(rows["low"], rows["high"]),
            "holds the mean over draws %": mean.between(rows["low"], rows["high"]),
            "wrong sign %": rows["sign"] * rows["truth"] < 0,
            "found %": rows["sign"] * rows["truth"] > 0,
        }
    )
    table = [["task", "mean truth", "width", *shares]]
    for task, draws in rows.groupby("task", sort=False):
        table.append(
            [task, f"{draws['truth'].mean():+.4f}", f"{(draws['high'] - draws['low']).mean():.4f}"]
        )
        table[-1] += [f"{100 * share:.1f}" for share in shares.loc[draws.index].mean()]
    pooled = shares[rows["task"].isin([search.name for search in SEARCHES if not search.shared])]
    return [
        *table,
        ["pooled, each seed's own search", "", "", *(f"{100 * s:.1f}" for s in pooled.mean())],
    ]


def tables(scratch: Path) -> Iterator[Table]:
    yield summary(measure(scratch))
