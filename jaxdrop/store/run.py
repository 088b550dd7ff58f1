"""One run of a sweep, read back."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from flax import traverse_util

from jaxdrop.core.model import Buffers, Params
from jaxdrop.core.tasks import TASKS
from jaxdrop.errors import InputError
from jaxdrop.store import fitted
from jaxdrop.store.chunk import SavedRun
from jaxdrop.store.files import Arrays
from jaxdrop.store.formats import settings_digest
from jaxdrop.store.manifest import Manifest
from jaxdrop.store.points import Point

KEPT_SCORES = "scores.npz"


def best_position(values: np.ndarray, higher_is_better: bool) -> np.ndarray:
    """Of the best epoch, along the last axis: the first of equal ones. NaN is the worst."""
    costs = -values if higher_is_better else values
    return np.argmin(np.where(np.isnan(costs), np.inf, costs), axis=-1)


def status_of(history: Mapping[str, np.ndarray], epochs: int) -> str:
    if not len(history.get("epoch", ())):
        return "unfinished"
    if history["diverged"][-1]:
        return "diverged"
    return "ok" if history["epoch"][-1] == epochs else "unfinished"


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, slots=True)
class Run:
    """One seed of one point. Its weights and predictions are read from disk when asked for.

    They are those of its last epoch, or of its best if the sweep had `select="best"`.

    Attributes:
        settings: Its point, with `arm` and `epochs`. In a search, `trial` and the values drawn.
        point: That point's position in `Results.points`.
        seed: Its seed.
        dataset: The name of its data set.
        folder, manifest, saved: Where it is. The last is None if its chunk's file is gone.
        history: `epoch`, `diverged` and each metric, with one value for each evaluated epoch.
        source: "trained". A suite's report also has runs that are "recorded", or a "reference".
    """

    settings: Point
    point: int
    seed: int
    dataset: str
    folder: Path
    manifest: Manifest = dataclasses.field(repr=False)
    saved: SavedRun | None = dataclasses.field(repr=False)
    history: Arrays = dataclasses.field(repr=False)
    source: str = dataclasses.field(default="trained", repr=False)

    @property
    def status(self) -> str:
        """It is "ok", "diverged", or "unfinished" if the sweep has yet to complete it."""
        return status_of(self.history, self.settings["epochs"])

    @property
    def epoch(self) -> int:
        """The last one that was evaluated, or 0."""
        return int(self.history["epoch"].max(initial=0))

    @property
    def params(self) -> Params:
        """The weights, as nested dicts. NaN if the run diverged."""
        return traverse_util.unflatten_dict(self._read("params/", "save_weights on"), sep="/")

    @property
    def buffers(self) -> Buffers:
        """The model's other state, such as BatchNorm's statistics, likewise."""
        if self.manifest.searched:
            self._read("params/")  # No buffers is an answer only where the weights were kept.
        return traverse_util.unflatten_dict(self._read("buffers/"), sep="/")

    @property
    def step(self) -> int:
        """The number of updates made."""
        return int(self._read("step", "its chunks kept")[""])

    @property
    def predictions(self) -> np.ndarray:
        """For the test set: probabilities, values or likeliest ids. NaN if the run diverged."""
        found = self._read("predictions", "a test split and save_predictions on")[""]
        if self.status == "diverged" and found.dtype.kind != "f":
            found = np.full(found.shape, np.nan, np.float32)
        if TASKS[self.manifest.data.task].standardised:
            found = fitted.load(self.fitted_path, self.manifest).own_units(found)
        return found[: len(self.targets)] if self.manifest.data.by_seed else found

    @property
    def targets(self) -> np.ndarray:
        """The test set's class indices, or its values in regression."""
        if (found := fitted.targets(self.fitted_path)) is None:
            raise InputError(f"{self.folder} does not keep its test targets. Run its sweep again.")
        return found

    @property
    def fitted_path(self) -> Path:
        return fitted.path_for(self.folder, self.manifest.data, self.seed)

    def per_example(self, part: str, *, best: bool = False) -> np.ndarray | None:
        """`scores/METRIC`, `examples/row` or `examples/group` for each test example, if kept."""
        if self.saved:
            return self.saved.outcome(part, best=best).get("")
        if not (path := self.folder / KEPT_SCORES).exists():
            return None
        kept, name = _kept(path, path.stat().st_mtime_ns), f"best/{part}" if best else part
        rows = np.flatnonzero(kept["runs"] == self.key)
        return kept[name][rows[0]] if name in kept and len(rows) else None

    @property
    def key(self) -> str:
        """Names the run in any folder, and in any release."""
        return f"{settings_digest(self.manifest, self.settings)}/{self.seed}"

    def _read(self, part: str, needs: str = "") -> Arrays:
        if self.status == "unfinished":
            raise InputError(f"Seed {self.seed} is unfinished. Run the sweep again to finish it.")
        saved = self.saved and self.saved.with_weights()
        found = saved.outcome(part, best=bool(self.manifest.best_by)) if saved else {}
        if saved and self.manifest.searched and part == "params/" and not found:
            raise InputError(
                f"{self.folder} does not keep the weights of seed {self.seed}'s trial "
                f"{self.settings['trial']}. With save_weights on, a search keeps those of each "
                "seed's best trial under its own metric. Train these settings in a new folder."
            )
        if needs and not found:
            raise InputError(
                f"{self.folder} does not keep this run's {part.rstrip('/')}. Run it in a new "
                f"folder, with {needs if self.saved else 'its chunks kept'}."
            )
        return found


@functools.lru_cache(maxsize=1)
def _kept(path: Path, _: int) -> Arrays:
    with np.load(path) as file:
        return dict(file)
