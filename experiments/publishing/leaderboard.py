"""The tables of the studies on the suite `tables`, from the summaries that are kept of them."""

from pathlib import Path

import pandas as pd

from jaxdrop.analysis.leaderboard import in_percent
from jaxdrop.analysis.tables import Table
from jaxdrop.settings.methods import METHODS


def as_printed(kept: Path) -> str:
    leaderboard = (kept / "report.txt").read_text().split("\n\n")[0]
    return f"```text\n{leaderboard}\n```\n"


def controls(kept: Path) -> Table:
    found = pd.read_csv(kept / "comparisons.csv")
    found = found[~found["arm"].isin(METHODS)]
    return [["arm", "effect (95% interval)", "verdict"]] + [
        [row.arm, in_percent(row.mean, row.low, row.high), row.verdict]
        for row in found.itertuples()
    ]
