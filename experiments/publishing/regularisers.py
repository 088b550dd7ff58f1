"""The regularisers on ten data sets, searched beside untuned."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from jaxdrop.analysis import style
from jaxdrop.analysis.choose import in_words
from jaxdrop.analysis.tables import Table

STUDIES = {"searched": "searched_regularisers", "untuned": "untuned_regularisers"}


def _read(results: Path, study: str, name: str) -> pd.DataFrame:
    return pd.read_csv(results / STUDIES[study] / f"{name}.csv", keep_default_na=False)


def pooled_table(results: Path) -> Table:
    columns = []
    for study in STUDIES:
        effects = _read(results, study, "effects")
        tallies = pd.crosstab(effects["arm"], effects["verdict"])
        tallies = tallies.reindex(columns=["better", "worse"], fill_value=0)
        pooled = _read(results, study, "comparisons")
        columns.append(
            [f"{c.mean:+.1%} ({c.low:+.1%} to {c.high:+.1%}), {c.verdict}" for c in _rows(pooled)]
        )
        columns.append(
            ["/".join(map(str, [*tallies.loc[c.arm], c.pairs])) for c in _rows(pooled)],
        )
    header = ["regulariser", "searched", "better/worse/of", "untuned", "better/worse/of"]
    return [header, *map(list, zip(map(in_words, pooled["arm"]), *columns, strict=True))]


def _rows(table: pd.DataFrame) -> list:
    return list(table.itertuples())


def figure(results: Path) -> Figure:
    drawing, (panel,) = style.panels(1, 3.2)
    lines = {}
    for index, study in enumerate(STUDIES):
        pooled, look = _read(results, study, "comparisons"), style.look(index)
        y = pooled.index + 0.3 * (index - 0.5)
        panel.hlines(y, 100 * pooled["low"], 100 * pooled["high"], color=look["color"])
        (lines[study],) = panel.plot(100 * pooled["mean"], y, linestyle="", **look)
    panel.axvline(0, color="#555555", linewidth=0.8)
    panel.set_yticks(pooled.index, map(in_words, pooled["arm"]))
    panel.set_xlabel("difference from plain (%; left is better)")
    panel.invert_yaxis()
    style.legend(drawing, lines)
    return drawing
