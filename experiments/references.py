"""The references `linear` and `trees`: scikit-learn's models, on the rows that the nets get."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, Ridge

import jaxdrop as jd
from jaxdrop.store.ranges import drawn

# Each range is searched on a logarithmic scale.
RANGES: dict[str, dict[str, tuple[float, float]]] = {
    "linear": {"penalty": (1e-3, 1e4)},
    "trees": {
        "shrinkage": (0.01, 0.5),
        "leaves": (2, 32),
        "leaf_rows": (2, 50),
        "penalty": (1e-3, 30),
    },
}


def scores(name: str, data: jd.Dataset, seeds: Sequence[int], trials: int) -> np.ndarray:
    """`[seeds, trials, validation and test]`: the RMSE in regression, and else the Brier score."""
    found = np.empty((len(seeds), trials, 2), np.float32)
    for row, seed in enumerate(seeds):
        fold = data.for_seed(seed)
        for trial in range(trials):
            values = drawn(point(name) | {"trial": trial + 1}, seed)
            settings = {setting: values[setting] for setting in RANGES[name]}
            model = _model(name, data.task, **settings).fit(*fold.train)
            found[row, trial] = [_score(model, fold, split) for split in ("validation", "test")]
    return found


def point(name: str) -> dict[str, Any]:
    """Its search, spelt as a net's is, so that its trials are drawn in the same way."""
    ranges = {setting: jd.between(*ends, scale="log") for setting, ends in RANGES[name].items()}
    return {"arm": name, "epochs": 1} | ranges


def _model(name: str, task: str, *, penalty: float, **of_trees: float) -> Any:
    is_regression = task == "regression"
    if name == "linear":
        return Ridge(penalty) if is_regression else LogisticRegression(C=1 / penalty, max_iter=5000)
    return (HistGradientBoostingRegressor if is_regression else HistGradientBoostingClassifier)(
        learning_rate=of_trees["shrinkage"],
        max_leaf_nodes=round(of_trees["leaves"]),
        min_samples_leaf=round(of_trees["leaf_rows"]),
        l2_regularization=penalty,
        early_stopping=False,
    )


def _score(model: Any, fold: jd.Dataset, split: str) -> float:
    x, targets = fold.splits[split]
    if fold.task == "regression":
        in_units = fold.preprocessing.own_units
        return np.sqrt(np.mean((in_units(model.predict(x)) - in_units(targets)) ** 2))
    probabilities = np.zeros((len(x), fold.num_classes))  # A rare class may miss the training rows.
    probabilities[:, model.classes_] = model.predict_proba(x)
    return np.mean(np.sum((probabilities - np.eye(fold.num_classes)[targets]) ** 2, axis=1))
