"""The tables of the profile's page, from the record and the summaries that are kept."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

import jaxdrop as jd
from jaxdrop import record
from jaxdrop.analysis.leaderboard import in_percent
from jaxdrop.analysis.tables import Table
from jaxdrop.settings.methods import METHODS

NAMES = ("overfit", "one_pass", "deep", "regression", "text")
# Written down before the record was made: the data set, the method, and what it should do there.
EXPECTED = [
    ("overfit", "dropout", "helps"),
    ("overfit", "adversarial", "helps"),
    ("one_pass", "muon", "helps"),
    ("one_pass", "dropout", "does not help"),
    ("deep", "adamw", "helps"),
    ("deep", "muon", "helps"),
    ("deep", "dropout", "harms"),
    ("regression", "muon", "helps"),
    ("regression", "batch_norm", "helps"),
    ("text", "adamw", "helps"),
]
_DRAWS = 20_000


def cells(kept: Path) -> pd.DataFrame:
    return pd.read_csv(kept / "profile.csv").set_index(["arm", "dataset"])


def expected(kept: Path) -> Table:
    rows, found = [["data set", "expected", "effect (95% interval)", "verdict"]], cells(kept)
    for name, arm, does in EXPECTED:
        cell = found.loc[arm, name]
        rows.append([name, f"{arm} {does}", _interval(cell), cell["verdict"]])
    return rows


def masked_update(kept: Path) -> Table:
    rows = [["data set", "masked against dropout (95% interval)"]]
    for name in (name for name in NAMES if "masked" in record.scores(name)):
        effect = jd.summarize(_log_ratios(kept, name, "masked", "dropout"))
        rows.append([name, in_percent(effect.mean, effect.low, effect.high)])
    return rows


def precision(kept: Path) -> Table:
    found = cells(kept).query("source == 'recorded'")
    halves = ((found["high"] - found["low"]) / 2).groupby("dataset").median()
    return [
        ["", *NAMES],
        ["a cell's median half-width", *(f"{np.expm1(halves[name]):.1%}" for name in NAMES)],
        ["simulated coverage", *(f"{_coverage(kept, name):.1%}" for name in NAMES)],
    ]


def _coverage(kept: Path, name: str) -> float:
    """Of t intervals over seeds that are drawn from all the methods' standardised log ratios."""
    arms = [arm for arm in record.scores(name) if arm in METHODS and arm != "plain"]
    ratios = np.array([_log_ratios(kept, name, arm, "plain") for arm in arms])
    pool = stats.zscore(ratios[ratios.std(axis=1) > 0], axis=1).ravel()
    drawn = np.random.RandomState(0).choice(pool, (_DRAWS, ratios.shape[1]))
    return np.mean(stats.ttest_1samp(drawn, 0, axis=1).pvalue > 0.05)


def _log_ratios(kept: Path, name: str, *arms: str) -> Sequence[float]:
    guess = pd.read_csv(kept / "by_dataset.csv").groupby("dataset")["trivial"].first()[name]
    chosen = []
    for arm in arms:
        validation, test = record.scores(name)[arm].astype(float).transpose(2, 0, 1)
        chosen.append(test[np.arange(len(test)), np.nanargmin(validation, axis=1)] + 0.05 * guess)
    return np.log(chosen[0] / chosen[1]).tolist()


def _interval(cell: pd.Series) -> str:
    return in_percent(cell["effect"], cell["low"], cell["high"])
