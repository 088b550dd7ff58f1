"""The regularisers on ten data sets, searched beside untuned."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from jaxdrop.analysis import style
from jaxdrop.analysis.tables import Table
from jaxdrop.store.points import in_words

STUDIES = {"searched": "searched_regularisers", "untuned": "untuned_regularisers"}


def _read(results: Path, study: str, name: str) -> pd.DataFrame:
    return pd.read_csv(results / STUDIES[study] / f"{name}.csv", keep_default_na=False)


def pooled_table(results: Path) -> Table:
    rows = [
        ["regulariser", "searched", "better/worse/of", "untuned", "better/worse/of", "diverged"]
    ]
    for arm, untuned in _read(results, "untuned", "effects").groupby("arm", sort=False):
        cells = [cell for study in STUDIES for cell in _judged(results, study, arm)]
        rows.append(
            [in_words(arm), *cells, f"{untuned['diverged'].sum()}/{untuned['pairs'].sum()}"]
        )
    return rows


def _judged(results: Path, study: str, arm: str) -> list[str]:
    """The pooled verdict, and the count of those on single data sets."""
    pooled = _read(results, study, "comparisons").set_index("arm").loc[arm]
    each = list(_read(results, study, "effects").set_index("arm").loc[arm, "verdict"])
    mean, low, high = (f"{100 * np.expm1(pooled[name]):+.0f}" for name in ("mean", "low", "high"))
    counts = each.count("better"), each.count("worse"), len(each)
    return [f"{mean}% ({low} to {high}), {pooled['verdict']}", "/".join(map(str, counts))]


def figure(results: Path) -> Figure:
    drawing, (panel,) = style.panels(1, 3.2)
    lines = {}
    for index, study in enumerate(STUDIES):
        pooled, look = _read(results, study, "comparisons"), style.look(index)
        y = pooled.index + 0.3 * (index - 0.5)
        low, mean, high = (100 * np.expm1(pooled[name]) for name in ("low", "mean", "high"))
        panel.hlines(y, low, high, color=look["color"])
        (lines[study],) = panel.plot(mean, y, linestyle="", **look)
    panel.axvline(0, color="#555555", linewidth=0.8)
    panel.set_yticks(pooled.index, map(in_words, pooled["arm"]))
    panel.set_xlabel("difference from plain (%; left is better)")
    panel.invert_yaxis()
    style.legend(drawing, lines)
    return drawing
