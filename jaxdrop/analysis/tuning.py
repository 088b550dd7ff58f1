"""What the tuning found: whether the choices crowd at an end of their range."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxdrop.analysis.groups import Group
from jaxdrop.store.ranges import SCALES, ranges_in, share_at

OUTER = 1 / 8  # The share of a range, at either end, that counts as its edge.
# A range that ends here or beyond reaches practically off, as those of the standard methods do.
_OFF_BELOW = {"weight_decay": 1e-3, "consistency": 0.02, "average_decay": 0.5}
_OFF_BELOW |= dict.fromkeys(("label_smoothing", "mixup", "adversarial", "sd", "radius"), 0.005)
_OFF_ABOVE = {"max_norm": 10} | dict.fromkeys(("keep", "input_keep", "hidden_keep"), 0.99)
_CROWDED, _FEWEST_SEEDS = 3 / 4, 5


class Edge(NamedTuple):
    """A setting whose chosen values lie at the "top" or "bottom" `end` of what was tried.

    Attributes:
        off: Whether that end switches the trick off, so that nothing lies beyond it.
    """

    name: str
    end: str
    off: bool


def edges_of_ranges(group: Group) -> Iterator[Edge]:
    for name, shares in _chosen_shares(group).items():
        low, high = ranges_in(group.point)[name]["between"]
        if len(shares) < _FEWEST_SEEDS:
            continue
        setting = name.partition("/")[0]
        if np.mean(np.less(shares, OUTER)) >= _CROWDED:
            is_off = setting != "learning_rate" and low <= _OFF_BELOW.get(setting, 0)
            yield Edge(name, "bottom", off=is_off)
        if np.mean(np.greater(shares, 1 - OUTER)) >= _CROWDED:
            is_off = high >= _OFF_ABOVE.get(setting, math.inf) or (high == 1 and "keep" in name)
            yield Edge(name, "top", off=is_off)


def edges_of_grids(group: Group) -> Iterator[Edge]:
    for name, chosen in group.tuned.items():
        values: list = [rival.get(name) for rival in group.rivals]
        if all(type(value) in (int, float) for value in values) and len(set(values)) > 1:
            tried = sorted(set(values))
            share = _evenly_spaced(tried)[tried.index(chosen)]
            if share < OUTER:
                yield Edge(name, "bottom", off=tried[0] == 0)
            elif share > 1 - OUTER:
                yield Edge(name, "top", off=tried[-1] == 0 or (tried[-1] == 1 and "keep" in name))


def _evenly_spaced(values: Sequence[float]) -> np.ndarray:
    """From 0 to 1, on the scale that leaves the smallest gaps between them."""
    scales: list[Callable[[float], float]] = [SCALES["linear"][0]]
    if values[0] >= 0:  # On a logarithmic grid, a zero stands for a step below the rest.
        scales.append(lambda value: SCALES["log"][0](value or values[1] / 10))
    if values[-1] < 1:
        scales.append(SCALES["log1m"][0])
    placed = [np.array([scale(value) for value in values]) for scale in scales]
    return min(((x - x[0]) / np.ptp(x) for x in placed), key=lambda x: np.diff(x).max())


def _chosen_shares(group: Group) -> dict[str, list[float]]:
    """How far up each range lies each finished seed's choice."""
    searched = ranges_in(group.point)
    return {
        name: [share_at(searched[name], value) for value in values]
        for name, values in group.chosen_values.items()
    }
