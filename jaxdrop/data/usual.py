"""The values that a model met in training, and the doubts about new ones that are unlike them."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxdrop.data import gap_codes
from jaxdrop.data.doubts import Doubt

_WIDTHS = 25  # Of its range, by which a new value may pass that. Further out, an answer is void.


class Usual(NamedTuple):
    """A feature's range over the training rows, and how far beyond it a new value may lie."""

    low: float
    high: float
    reach: float


def of_features(x: np.ndarray, trusted: Collection[int]) -> tuple[Usual | None, ...]:
    """None for a feature that is `trusted`, or that has too few values to have a range."""
    ends = zip(x.min(axis=0).tolist(), x.max(axis=0).tolist(), strict=True)
    return tuple(
        None if i in trusted or low == high else Usual(low, high, _WIDTHS * (high - low))
        for i, (low, high) in enumerate(ends)
    )


def doubts_about(
    x: np.ndarray, usual: Sequence[Usual | None], names: Sequence[str]
) -> Iterator[Doubt]:
    """`x` is `[new rows, features]`, before any scaling."""
    for values, known, name in zip(x.T, usual, names, strict=False):
        if known is None:
            continue
        is_far = (values < known.low - known.reach) | (values > known.high + known.reach)
        if (is_odd := is_far | gap_codes.far_codes(values, known.low, known.high)).any():
            where = f" (first at row {is_odd.argmax()}, counted from 0)"
            yield gap_codes.doubt_about(name, values[is_odd], where)
