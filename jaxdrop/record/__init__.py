"""The record: every trial of the standard methods and the references, as really trained.

`index.json` has an `Entry` for each data set. `NAME.npz` has an array for each method, of
`[seeds, trials, validation and test]` scores, which are NaN where a trial diverged.
`python -m experiments.record` makes both.
"""

import functools
import json
from pathlib import Path
from typing import NotRequired, TypedDict

import numpy as np

from jaxdrop.store.points import Point

FOLDER = Path(__file__).parent
INDEX = FOLDER / "index.json"


class Method(TypedDict):
    """A standard method has the `digest` of its settings, and a reference its `point`."""

    version: str
    flops: float | None
    digest: NotRequired[str]
    point: NotRequired[Point]


class Entry(TypedDict):
    """`conditions` is a digest of the flags that decide the results, and `checksum` of the data."""

    conditions: str
    checksum: str
    metric: str
    seeds: list[int]
    trials: int
    methods: dict[str, Method]


@functools.cache
def index() -> dict[str, Entry]:
    return json.loads(INDEX.read_bytes())


def scores(name: str) -> dict[str, np.ndarray]:
    with np.load(FOLDER / f"{name}.npz") as file:
        return dict(file)
