"""Where the best rate lies in its default range, on small real data sets.

The UCI tables are read from `data/uci/`, and left out if they are not there.
"""

import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets

import jaxdrop as jd
from jaxdrop.analysis.study import Study
from jaxdrop.analysis.tables import Table
from jaxdrop.settings.crossing import DEFAULT_RANGES

RATES = [float(f"{rate:.2g}") for rate in np.logspace(-4.5, 1, 17)]
NETS = {"64/64, 100 epochs": (64, 100), "256/256, 20 epochs": (256, 20)}


def tables_and_tasks() -> Iterator[tuple[str, pd.DataFrame, str]]:
    for name in ("iris", "wine", "breast_cancer", "digits", "diabetes"):
        table = getattr(datasets, f"load_{name}")(as_frame=True).frame
        yield name, table, "regression" if name == "diabetes" else "classification"
    for path in sorted(Path("data/uci").glob("*.csv")):
        yield path.stem, pd.read_csv(path), "regression"


def build(
    data: jd.Dataset, optimizer: str, width: int, keep: list[float], learning_rate: float
) -> jd.Recipe:
    return jd.Recipe(
        model=jd.mlp((data.features, width, width, data.num_classes)),
        noise=jd.bernoulli(keep),
        optimizer=getattr(jd, optimizer)(learning_rate),
    )


def tables(_: Path) -> Iterator[Table]:
    rows = [["data", "optimiser", "range", *(f"{net}: plain, dropout" for net in NETS)]]
    keeps = {"plain": [1.0] * 3, "dropout": [0.9, 0.7, 0.7]}
    for (name, table, task), optimizer in itertools.product(
        tables_and_tasks(), ("momentum", "adamw")
    ):
        with warnings.catch_warnings(action="ignore", category=jd.JaxdropWarning):
            scale = "unit" if name == "digits" else "standard"
            data = jd.load_dataset(table, label_column=table.columns[-1], task=task, scale=scale)
        searched = DEFAULT_RANGES[
            f"learning_rate of {optimizer}{'' if data.classes else ' for numbers'}"
        ]
        rows.append([name, optimizer, "{:g} to {:g}".format(*searched["between"])])
        for width, epochs in NETS.values():
            points = [
                {
                    "arm": arm,
                    "keep": keep,
                    "optimizer": optimizer,
                    "width": width,
                    "learning_rate": rate,
                }
                for arm, keep in keeps.items()
                for rate in RATES
            ]
            results = jd.sweep(
                build, points, data, seeds=2, epochs=epochs, eval_every=epochs, metric="loss"
            )
            rows[-1].append(
                ", ".join(f"{g.tuned['learning_rate']:g}" for g in Study(results.stored).groups)
            )
    yield rows
