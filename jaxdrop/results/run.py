"""One run of a sweep, read back."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
from flax import traverse_util

from jaxdrop.errors import InputError
from jaxdrop.results.files import Arrays, load_rows
from jaxdrop.results.manifest import Point

METRICS = (
    *(
        f"{split}_{score}"
        for split in ("train", "validation", "test")
        for score in ("loss", "error")
    ),
    "frozen_fraction",
)
COLUMNS = ("seed", "epoch", "status", *METRICS)
HISTORY = ("epoch", "diverged", *METRICS)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, slots=True)
class Run:
    """One seed of one point. Its weights and predictions are read from disk when asked for.

    Attributes:
        settings: Its point, with `arm` and `epochs`.
        seed: Its seed.
        status: "ok", "diverged", or "unfinished" if the sweep has yet to complete it.
        epoch: The last epoch evaluated, or 0.
        folder: The run folder that holds it.
    """

    settings: Point
    seed: int
    status: str
    epoch: int
    folder: Path
    _history: np.ndarray = dataclasses.field(repr=False)  # [evaluations, HISTORY]
    _place: tuple[Path, int] | None = dataclasses.field(repr=False)  # A chunk's file, and a row.

    @property
    def history(self) -> Arrays:
        """`epoch`, `diverged` and each metric, with one value for each evaluated epoch."""
        columns = dict(zip(HISTORY, self._history.T, strict=True))
        return columns | {
            "epoch": columns["epoch"].astype(int),
            "diverged": columns["diverged"] > 0,
        }

    @property
    def params(self) -> Any:
        """The weights after the last epoch, as nested dicts. NaN if the run diverged."""
        return traverse_util.unflatten_dict(self._read("params"), sep="/")["params"]

    @property
    def step(self) -> int:
        """The number of updates made."""
        return int(self._read("step")["step"])

    @property
    def predictions(self) -> np.ndarray:
        """Probabilities for the test set after the last epoch. NaN if the run diverged."""
        return self._read("predictions")["predictions"]

    def _read(self, group: str) -> Arrays:
        if self.status == "unfinished":
            raise InputError(f"Seed {self.seed} is unfinished. Run the sweep again to finish it.")
        if self._place:
            path, row = self._place
            rows = load_rows(path, lambda name: name.split("/")[0] == group, slice(row, row + 1))
            if rows:
                return {name: array[0] for name, array in rows.items()}
        raise InputError(
            f"{self.folder} does not keep this run's {group}. Run it in a new folder, with a "
            "test split and with save_weights on."
        )
