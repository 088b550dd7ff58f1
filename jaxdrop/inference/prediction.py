"""Answers for a batch of examples, made of one pass or of many."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from jaxdrop.errors import InputError

if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prediction:
    """Answers for a batch of examples. A pass is one seed's mean mask, or one draw of its noise.

    Attributes:
        labels: `[examples]`: the likeliest class, or in regression the predictive mean.
        probabilities: `[examples, classes]`. Regression has no columns here.
        spread: The standard deviation over passes, of the probabilities or of the value.
        entropy: `[examples]`, of the probabilities, in nats.
        classes: The names of the probabilities' columns.
        passes: In regression, each pass's values: `[passes, examples]`.
    """

    labels: np.ndarray
    probabilities: np.ndarray
    spread: np.ndarray
    entropy: np.ndarray
    classes: tuple[str, ...] = ()
    passes: np.ndarray | None = None

    def log_likelihood(self, targets: ArrayLike, precision: float) -> np.ndarray:
        """Of each target, under an equal mixture of `N(pass, 1 / precision)` over the passes."""
        from scipy.special import logsumexp

        if self.passes is None or np.shape(targets) != self.labels.shape or not precision > 0:
            raise InputError(
                "log_likelihood needs a regression, one target an example, and a precision above 0."
            )
        exponents = -precision / 2 * (self.passes - np.asarray(targets, float)) ** 2
        constant = math.log(precision / (2 * math.pi)) / 2 - math.log(len(self.passes))
        return logsumexp(exponents, axis=0) + constant

    def to_dataframe(self) -> pd.DataFrame:
        """`prediction`, each class's probability, and the `spread` of the prediction's own."""
        import pandas as pd

        spread = self.spread
        if self.classes:
            spread = spread[np.arange(len(spread)), self.probabilities.argmax(axis=1)]
        columns = {f"probability_{c}": self.probabilities[:, i] for i, c in enumerate(self.classes)}
        return pd.DataFrame({"prediction": self.labels, **columns, "spread": spread})


def averaged(passes: Iterable[np.ndarray], classes: tuple[str, ...]) -> Prediction:
    """Probabilities are summed as they come (Welford), so many passes take no more memory."""
    from scipy.special import entr

    mean, squares, kept = np.zeros(()), np.zeros(()), []
    for count, answers in enumerate(passes, start=1):
        change = answers - mean
        mean = mean + change.astype(float) / count
        squares = squares + change * (answers - mean)
        kept += [] if classes else [answers]
    probabilities = mean.astype(np.float32) if classes else np.empty((len(mean), 0))
    return Prediction(
        labels=np.array(classes)[mean.argmax(axis=1)] if classes else mean,
        probabilities=probabilities,
        spread=np.sqrt(squares / count).astype(np.float32),
        entropy=entr(probabilities).sum(axis=1),
        classes=classes,
        passes=None if classes else np.stack(kept),
    )
