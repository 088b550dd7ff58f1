"""A study's runs as one table, and the choice among them on validation data.

Saving weights, the report and predictions all choose with `select`.
"""

import math
from collections.abc import Sequence

import numpy as np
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
    by_position, previous, key = {}, None, None
    for position in sorted({run.point for run in runs}):
        point = without_trial(points[position])
        if point != previous:  # A search's trials follow each other.
            key = identity(point) if ranges_in(point) else None
        by_position[position] = point, candidates.setdefault(key or position, position)
        previous = point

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
    """The rows of the best runs: one candidate and trial for each data set, cell and chooser."""
    chosen = table[ranks(table) == 0]
    return chosen.iloc[np.lexsort([_codes(chosen, name) for name in ("seed", "cell", "dataset")])]


def ranks(table: pd.DataFrame) -> np.ndarray:
    """For each row, the place of its candidate and trial in their contest, from 0.

    On a grid all seeds choose together, by their mean scores. A tie goes to the earlier trial.
    """
    names = ("dataset", "cell", "chooser", "trial", "candidate")
    keys = np.column_stack([_codes(table, name) for name in names])
    entries, entry_of_row = np.unique(keys, axis=0, return_inverse=True)

    def mean(column: str, if_none: float) -> np.ndarray:
        values = table[column].to_numpy(float)
        sums = np.bincount(entry_of_row, np.where(np.isnan(values), 0, values))
        counts = np.bincount(entry_of_row, ~np.isnan(values))
        return np.where(counts > 0, sums / np.maximum(counts, 1), if_none)

    _, first_of_contest, contest = np.unique(
        entries[:, :3], axis=0, return_index=True, return_inverse=True
    )
    # The entries are in the order of contests, trials and candidates, which a tie keeps.
    order = np.lexsort([mean("loss", np.inf), mean("cost", np.inf), mean("lost", 1), contest])
    return (np.argsort(order) - first_of_contest[contest])[entry_of_row]


def _codes(table: pd.DataFrame, column: str) -> np.ndarray:
    return np.unique(table[column].to_numpy(), return_inverse=True)[1]


def subset_weights(trials: int, budget: int) -> np.ndarray:
    """The chance that each trial, best first, is the best of a random subset of `budget` of them.

    >>> subset_weights(4, 2).tolist() == [3 / 6, 2 / 6, 1 / 6, 0]
    True
    """
    subsets = math.comb(trials, budget)
    return np.array([math.comb(trials - i, budget - 1) / subsets for i in range(1, trials + 1)])
