"""The `regularisers` study, tuned and judged once for each of three metrics."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

import jaxdrop as jd
from jaxdrop.analysis import style
from jaxdrop.analysis.groups import describe, in_words
from jaxdrop.analysis.study import Study
from jaxdrop.analysis.tables import Table

METRICS = ("error", "loss", "calibration")


def figure(results: jd.Results, folder: Path) -> Figure:
    """Draws the differences, and keeps the verdicts: a kept study has one metric's scores only."""
    studies = [Study(results, metric=metric) for metric in METRICS]
    verdicts = [row for study in studies for row in _verdicts(study)]
    pd.DataFrame(verdicts).to_csv(folder / "verdicts.csv", index=False)

    drawing, panels = style.panels(len(studies), 1.8)
    for panel, study in zip(panels, studies, strict=True):
        found = {in_words(c.label): c.difference for c in study.comparisons if c.difference}
        means = [study.criterion.factor * d.mean for d in found.values()]
        halves = [study.criterion.factor * (d.high - d.mean) for d in found.values()]
        panel.axvline(0, color="black", linestyle="--")
        panel.errorbar(means, list(found), xerr=halves, linestyle="", **style.look(0))
        panel.set_xlabel(f"change in {study.criterion.title('test')}")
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
                "chosen": describe(group.tuned),
                "seeds": str(test.n if test else 0),
                "test": criterion.number(test.mean) if test else "",
                "difference": criterion.interval(difference) if difference else "",
                "verdict": comparison.verdict if comparison else "baseline",
                "covers": comparison.covers if comparison else "",
            }
        )
    return rows


def _kept(results: Path) -> pd.DataFrame:
    return pd.read_csv(results / "regularisers/verdicts.csv", dtype=str, keep_default_na=False)


def table(results: Path) -> Table:
    rows = [["regulariser", "test error %", "test CE", "test calibration error %"]]
    for arm, own in _kept(results).groupby("arm", sort=False):
        rows.append([in_words(str(arm)), *(own["test"] + ", " + own["verdict"])])
    return rows


def choices(results: Path) -> Table:
    rows = [["regulariser", *(f"for {metric}" for metric in METRICS)]]
    for arm, own in _kept(results).groupby("arm", sort=False):
        values = (
            own["chosen"]
            .str.replace("learning_rate=", "rate ")
            .str.replace(r"\w+=", "", regex=True)
        )
        rows.append([in_words(str(arm)), *values])
    return rows
