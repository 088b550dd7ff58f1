"""A study's runs as one table, and the choice among them on validation data.

Saving weights, the report and predictions all choose with `select`.
"""

import math
from collections.abc import Sequence

import pandas as pd

from jaxdrop.analysis.criterion import Criterion
from jaxdrop.store.points import Point, identity
from jaxdrop.store.ranges import ranges_in, without_trial
from jaxdrop.store.run import Run

_ALL_SEEDS = -1


def table_of(runs: Sequence[Run], points: Sequence[Point], criterion: Criterion) -> pd.DataFrame:
    """A row for each run. `points` are those of its folder.

    dataset, arm, seed, status, run    which run it is
    point, candidate    its settings, with a search's ranges; and a number for those
    trial               its draw from those ranges, or 1
    cell                a number for the candidates that compete. At first each is alone
    chooser             its seed, if each seed chooses by itself
    lost, cost, loss    its scores on validation data, at the epoch that counts. Less is better
    """
    candidates: dict[object, int] = {}
    by_position = {}
    for position in sorted({run.point for run in runs}):
        point = without_trial(points[position])
        key = identity(point) if ranges_in(point) else position
        by_position[position] = point, candidates.setdefault(key, position)

    def row(run: Run) -> tuple:
        (point, candidate), searched = by_position[run.point], run.manifest.searched
        # A search is repeated whole by each seed. A fold's validation rows are others' test rows.
        chooser = run.seed if searched or run.manifest.data.by_seed else _ALL_SEEDS
        trial = run.settings["trial"] if searched else 1
        which = run.dataset, point["arm"], run.seed, run.status, run
        return *which, point, candidate, trial, candidate, chooser, *_scores(run, criterion)

    columns = "dataset arm seed status run point candidate trial cell chooser lost cost loss"
    return pd.DataFrame(map(row, runs), columns=columns.split())


def _scores(run: Run, criterion: Criterion) -> tuple[float, float, float]:
    """Whether it has no score; its score; and in a search its loss, which breaks ties."""
    searched = run.manifest.searched
    if run.status == "unfinished":  # It comes first in a search, whose seed cannot choose yet.
        return -1 if searched else math.nan, math.nan, math.nan
    cost = criterion.sign * criterion.value(run, f"validation_{criterion.metric}")
    loss = criterion.value(run, "validation_loss") if searched else math.nan
    if math.isfinite(cost):
        return 0, cost, loss
    # An error has a worst value, 100%. Under any other metric, fewer lost seeds come first.
    return (0, 1, loss) if criterion.metric == "error" else (1, math.nan, loss)


def select(table: pd.DataFrame) -> pd.DataFrame:
    """The rows of the best runs: one candidate and trial for each data set, cell and chooser.

    On a grid all seeds choose together, by their mean scores. A tie goes to the earlier trial.
    """
    contest, entry = ["dataset", "cell", "chooser"], ["trial", "candidate"]
    means = table.groupby([*contest, *entry], as_index=False)[["lost", "cost", "loss"]].mean()
    ranked = means.fillna({"lost": 1}).sort_values(["lost", "cost", "loss", *entry])
    best = ranked.drop_duplicates(contest)[[*contest, *entry]]
    return table.merge(best).sort_values(["dataset", "cell", "seed"])
