"""What a run's history says. The trainer and the report both ask here, and so agree."""

from collections.abc import Mapping

import numpy as np

History = Mapping[str, np.ndarray]  # `epoch`, `diverged` and each metric, by evaluation.


def status(history: History, epochs: int) -> str:
    if not len(history.get("epoch", ())):
        return "unfinished"
    if history["diverged"][-1]:
        return "diverged"
    return "ok" if history["epoch"][-1] == epochs else "unfinished"


def best_position(values: np.ndarray, higher_is_better: bool) -> np.ndarray:
    """Of the epoch that counts, along the last axis: the first of the best. NaN is the worst."""
    costs = -values if higher_is_better else values
    return np.argmin(np.where(np.isnan(costs), np.inf, costs), axis=-1)
