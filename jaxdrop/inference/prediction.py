"""Answers for a batch of examples, made of one pass or of many."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

from jaxdrop.core.task_interface import Decision, Task
from jaxdrop.errors import InputError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prediction:
    """Answers for a batch of examples. A pass is one seed's mean mask, or one draw of its noise.

    With several numbers, labels or tokens an example, `labels` and `spread` have a column for each.
    So has `probabilities`: that of a label's being 1, or of the likeliest id.

    Attributes:
        labels: `[examples]`: the likeliest class, or in regression the predictive mean.
        probabilities: `[examples, classes]`. Regression has no columns here.
        spread: The standard deviation over passes, of the probabilities or of the value.
        entropy: `[examples]`, of the probabilities, in nats.
        classes: The names of the probabilities' columns.
        passes: In regression, each pass's values: `[passes, examples]`.
        target_names: The names of the columns of `labels`, if they have any.
    """

    labels: np.ndarray
    probabilities: np.ndarray
    spread: np.ndarray
    entropy: np.ndarray
    classes: tuple[str, ...] = ()
    passes: np.ndarray | None = None
    target_names: tuple[str, ...] = ()

    def log_likelihood(self, targets: ArrayLike, precision: float) -> np.ndarray:
        """Of each target, under an equal mixture of `N(pass, 1 / precision)` over the passes."""
        if self.passes is None or np.shape(targets) != self.labels.shape or not precision > 0:
            raise InputError(
                "log_likelihood needs a regression, one target an example, and a precision above 0."
            )
        exponents = -precision / 2 * (self.passes - np.asarray(targets, float)) ** 2
        constant = math.log(precision / (2 * math.pi)) / 2 - math.log(len(self.passes))
        return special.logsumexp(exponents, axis=0) + constant

    def to_dataframe(self) -> pd.DataFrame:
        """`prediction`, each class's probability, and the `spread` of the prediction's own.

        Several targets have `prediction_NAME`, `probability_NAME` and `spread_NAME` each.
        """
        if self.labels.ndim > 1:
            names = self.target_names or range(self.labels.shape[1])
            parts = {
                "prediction": self.labels,
                "probability": self.probabilities,
                "spread": self.spread,
            }
            return pd.DataFrame(
                {
                    f"{part}_{name}": values[:, i]
                    for part, values in parts.items()
                    for i, name in enumerate(names if values.size else ())
                }
            )
        spread = self.spread
        if self.classes:
            spread = spread[np.arange(len(spread)), self.probabilities.argmax(axis=1)]
        columns = {f"probability_{c}": self.probabilities[:, i] for i, c in enumerate(self.classes)}
        return pd.DataFrame({"prediction": self.labels, **columns, "spread": spread})


def averaged(
    passes: Iterable[np.ndarray],
    classes: tuple[str, ...],
    task: Task,
    target_names: tuple[str, ...] = (),
) -> Prediction:
    """Probabilities are summed as they come (Welford), so many passes take no more memory."""
    mean, squares, kept = np.zeros(()), np.zeros(()), []
    for count, answers in enumerate(passes, start=1):
        change = answers - mean
        mean = mean + change.astype(float) / count
        squares = squares + change * (answers - mean)
        kept += [] if classes else [answers]
    found = task.decide(mean, np.sqrt(squares / count).astype(np.float32))
    if task.stratified:
        found = found._replace(labels=np.array(classes)[found.labels])
    return Prediction(
        **found._asdict(),
        classes=classes,
        passes=None if classes else np.stack(kept),
        target_names=target_names,
    )


def joined(blocks: list[Prediction]) -> Prediction:
    """The answers for several blocks of examples, one after another."""
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(block, name) for block in blocks])
        for name in Decision._fields
    }
    return dataclasses.replace(blocks[0], **arrays)
