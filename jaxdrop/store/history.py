"""What a run's history says. The trainer and the report both ask here, and so agree."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxdrop.store.points import Point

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


class Rank(NamedTuple):
    """Of a trial among its seed's. Less is better, field by field: each breaks the last's ties."""

    failed: bool
    cost: float = math.inf  # The validation metric, with the sign that makes less better.
    loss: float = math.inf
    trial: int = 0


def trial_rank(
    history: History, point: Point, metric: str, higher_is_better: bool, best: bool
) -> Rank:
    if status(history, point["epochs"]) != "ok":
        return Rank(failed=True)
    values = history[f"validation_{metric}"]
    position = best_position(values, higher_is_better) if best else -1
    cost = float(-values[position] if higher_is_better else values[position])
    loss = float(history["validation_loss"][position])
    return Rank(False, math.inf if math.isnan(cost) else cost, loss, point.get("trial", 1))
