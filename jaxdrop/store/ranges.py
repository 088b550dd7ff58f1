"""Ranges of settings, and the values that each seed's trials draw from them.

A folder keeps the ranges and derives the values, so these draws are part of its format.
"""

import functools
import hashlib
import math
import numbers
from typing import TypedDict

import numpy as np

from jaxdrop.errors import InputError, check_choice
from jaxdrop.store.points import Point, is_range

# Each scale, as the function that makes it linear, and that function's inverse.
SCALES = {
    "linear": (lambda x: x, lambda y: y),
    "log": (math.log, math.exp),
    "log1m": (lambda x: -math.log1p(-x), lambda y: -math.expm1(-y)),
}
# Every arm gives these the first dimensions, so that arms with one range try the same values.
_COMMON = ("learning_rate", "weight_decay")


class Range(TypedDict):
    between: list[float]
    scale: str


def between(low: float, high: float, *, scale: str = "linear") -> Range:
    """A range for `sweep(..., trials=N)` to search, as a value in a point or in one of its lists.

    `scale` is "linear", "log", or "log1m", which is logarithmic in `1 - x` and suits momentum.

    >>> between(0.001, 1, scale="log")
    {'between': [0.001, 1.0], 'scale': 'log'}
    """
    check_choice("scale", scale, SCALES)
    text = f"The range {low}..{high}"
    if not all(isinstance(end, numbers.Real) and abs(end) < 1e38 for end in (low, high)):
        raise InputError(f"{text} is not finite. Give two finite numbers.")
    if not np.float32(low) < np.float32(high):
        raise InputError(
            f"{text} is {'reversed' if low > high else 'empty'}. Give a low end, then a higher one."
        )
    if scale == "log" and low <= 0:
        raise InputError(
            f"{text} is logarithmic, so it cannot touch zero. Raise its low end, or make it linear."
        )
    if scale == "log1m" and high >= 1:
        raise InputError(
            f"{text} is logarithmic in 1 - x, so it cannot touch 1. Lower its high end."
        )
    return Range(between=[float(low), float(high)], scale=scale)


def value_at(searched: Range, share: float) -> float:
    """The value that lies this share of the way up, as the shortest text of its float32."""
    (forward, back), (low, high) = SCALES[searched["scale"]], searched["between"]
    value = back(forward(low) + share * (forward(high) - forward(low)))
    return min(max(float(str(np.float32(value))), low), high)


def share_at(searched: Range, value: float) -> float:
    """The inverse of `value_at`."""
    forward, (low, high) = SCALES[searched["scale"]][0], searched["between"]
    return (forward(value) - forward(low)) / (forward(high) - forward(low))


def ranges_in(point: Point) -> dict[str, Range]:
    """By name. That of one layer's value is like `keep/1`, from 0."""
    return {name: value for name, value in by_layer(point).items() if is_range(value)}


def without_trial(point: Point) -> Point:
    """Equal for all the trials of one search."""
    return {k: v for k, v in point.items() if k != "trial"} if ranges_in(point) else point


def by_layer(point: Point) -> Point:
    """With a name for each value in a list."""
    found: Point = {}
    for name, value in point.items():
        is_list = isinstance(value, list)
        found |= {f"{name}/{i}": item for i, item in enumerate(value)} if is_list else {name: value}
    return found


def with_values(point: Point, values: Point) -> Point:
    """The point with these values, named as by `ranges_in`, in place of its ranges."""
    return {
        name: [values.get(f"{name}/{i}", item) for i, item in enumerate(value)]
        if isinstance(value, list)
        else values.get(name, value)
        for name, value in point.items()
    }


def at_share(point: Point, share: float) -> Point:
    """The point with every range at this share of its way."""
    return with_values(point, {k: value_at(r, share) for k, r in ranges_in(point).items()})


def drawn(point: Point, seed: int) -> Point:
    """The settings of one seed's trial: a Sobol sequence, shifted at random modulo 1."""
    if not (searched := ranges_in(point)):
        return point | {"trial": 1}
    order = [*_COMMON, *sorted(searched.keys() - set(_COMMON))]
    shares = _sobol(len(order), point["trial"].bit_length())[point["trial"] - 1]
    values = {
        name: value_at(searched[name], (shares[order.index(name)] + _shift(seed, name)) % 1)
        for name in searched
    }
    return with_values(point, values)


@functools.cache
def _sobol(dimensions: int, bits: int) -> np.ndarray:
    """Without scrambling it is a fixed table, and a longer one starts with the shorter."""
    from scipy.stats import qmc

    return qmc.Sobol(dimensions, scramble=False).random_base2(bits)


def _shift(seed: int, name: str) -> float:
    return int.from_bytes(hashlib.sha256(f"{seed}/{name}".encode()).digest()[:6]) / 2**48
