"""The `regularisers` study, tuned and judged once for each of three metrics."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import jaxdrop as jd
from jaxdrop.analysis import style
from jaxdrop.analysis.choose import in_words
from jaxdrop.analysis.study import Study
from jaxdrop.analysis.tables import Table
from jaxdrop.store.points import spell

METRICS = ("error", "loss", "calibration")


def figure(results: jd.Results, folder: Path) -> Figure:
    """Draws the differences, and keeps the verdicts: a kept study has one metric's scores only."""
    studies = [Study(results, metric=metric) for metric in METRICS]
    verdicts = [row for study in studies for row in _verdicts(study)]
    pd.DataFrame(verdicts).to_csv(folder / "verdicts.csv", index=False)

    drawing, panels = style.panels(len(studies), 1.8)
    for panel, study in zip(panels, studies, strict=True):
        found = {in_words(c.label): c.difference for c in study.comparisons if c.difference}
        ends = [(d.mean, d.low, d.high) for d in found.values()]
        means, lows, highs = study.criterion.factor * np.transpose(ends)
        panel.axvline(0, color="black", linestyle="--")
        panel.hlines(list(found), lows, highs, color=style.COLOURS[0])
        panel.plot(means, list(found), linestyle="", **style.look(0))
        panel.set_xlabel(f"change in {study.criterion.title('test')}".replace("%", "points"))
        panel.invert_yaxis()
    return drawing


def _verdicts(study: Study) -> list[dict[str, str]]:
    criterion = study.criterion
    against = {c.label: c for c in study.comparisons}
    rows = []
    for group in study.groups:
        test, comparison = group.on("test"), against.get(group.label)
        difference = comparison and comparison.difference
        rows.append(
            {
                "metric": criterion.metric,
                "arm": group.arm,
                "rate": spell(group.tuned["learning_rate"]),
                "strength": "".join(
                    spell(v) for k, v in group.tuned.items() if k != "learning_rate"
                ),
                "seeds": str(test.n if test else 0),
                "test": criterion.number(test.mean) if test else "",
                "calibration": f"{jd.summarize(group.final('test_calibration')).mean:.4f}",
                "difference": criterion.interval(difference) if difference else "",
                "verdict": comparison.verdict if comparison else "baseline",
                "covers": comparison.covers if comparison else "",
            }
        )
    return rows


def _kept(results: Path) -> pd.DataFrame:
    return pd.read_csv(results / "regularisers/verdicts.csv", dtype=str, keep_default_na=False)


def table(results: Path) -> Table:
    header = ["error %", "CE", "calibration error", "calibration error, tuned for error"]
    rows = [["regulariser", *header]]
    for arm, own in _kept(results).groupby("arm", sort=False):
        verdicts = own["test"] + ", " + own["verdict"]
        rows.append([in_words(str(arm)), *verdicts, *own[own.metric == "error"]["calibration"]])
    return rows


def choices(results: Path) -> Table:
    rows = [["regulariser", *(f"for {metric}" for metric in METRICS)]]
    for arm, own in _kept(results).groupby("arm", sort=False):
        chosen = own["rate"] + ", " + own["strength"]
        rows.append([in_words(str(arm)), *chosen.str.removesuffix(", ")])
    return rows
