"""What a folder holds that runs can go on from: their own checkpoints, or shorter runs."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from jaxdrop.errors import listed, warn
from jaxdrop.store import chunk as chunk_file
from jaxdrop.store.chunk import Chunk, RunId, SavedRun
from jaxdrop.store.files import DamagedFile, row_shapes
from jaxdrop.store.manifest import Manifest
from jaxdrop.store.points import Point, without_epochs
from jaxdrop.store.run import status_of
from jaxdrop.store.stored import read_histories
from jaxdrop.sweeps.family import Family


class ShorterRun(NamedTuple):
    epochs: int
    saved: SavedRun


@dataclasses.dataclass
class Checkpoints:
    """Reads each file once. `family_of` traces a point, given its compiled-in floats."""

    folder: Path
    manifest: Manifest
    family_of: Callable[[Point, Collection[str]], Family]
    _steps: dict[Path, int | None] = dataclasses.field(default_factory=dict)

    def redo(self, runs: Collection[SavedRun]) -> None:
        """Takes the chunks of these trials, whose weights are gone, as not begun."""
        if runs:
            gone = listed(run.own_file for run in runs)
            warn(f"The weights of chosen trials are missing, so those train again: {gone}.")
        self._steps |= dict.fromkeys((run.path for run in runs), 0)

    def is_finished(self, chunk: Chunk) -> bool:
        return self.step_reached(chunk) is None

    def step_reached(self, chunk: Chunk) -> int | None:
        """None if the chunk is finished, even if only `results.csv` is left to show it."""
        if (path := chunk.path(self.folder)) not in self._steps:
            try:
                self._steps[path] = chunk_file.step_reached(path)
                for row in range(len(chunk.runs)) if self.manifest.searched else ():
                    if (own_file := SavedRun(path, row).own_file).exists():
                        chunk_file.step_reached(own_file)
            except FileNotFoundError:
                self._steps[path] = None if self._finished.issuperset(chunk.runs) else 0
            except DamagedFile as error:  # It stays until a checkpoint of its runs replaces it.
                warn(str(error))
                self._steps[path] = 0
        return self._steps[path]

    def shorter_runs(self, family: Family, runs: list[RunId]) -> dict[RunId, ShorterRun]:
        """For each run, the longest finished one that it can go on from, if there is one."""
        points, found, obstacles = self.manifest.settings, {}, {}
        has_state = functools.cache(lambda path: "key" in row_shapes(path))
        wanted = {(self._recipes[point], seed): (point, seed) for point, seed in runs}
        for chunk in sorted(self.manifest.chunks, key=lambda c: points[c.runs[0][0]]["epochs"]):
            epochs = points[chunk.runs[0][0]]["epochs"]
            longer = [wanted.get((self._recipes[point], seed)) for point, seed in chunk.runs]
            if epochs >= family.epochs or not any(longer):
                continue
            obstacle, path = self._obstacle(family, chunk, epochs), chunk.path(self.folder)
            for row, run in enumerate(longer):
                saved = SavedRun(path, row).with_weights()
                if run and obstacle:
                    obstacles[run] = obstacle
                elif run and saved.path.exists() and has_state(saved.path):
                    found[run] = ShorterRun(epochs, saved)
                elif run:
                    obstacles[run] = "their optimiser's state was not saved"
        reasons = collections.Counter(why for run, why in obstacles.items() if run not in found)
        for why, count in reasons.items():
            warn(
                f"{count} runs of {family.epochs} epochs train from the start, and do not continue "
                f"the shorter ones, since {why}."
            )
        return found

    def _obstacle(self, family: Family, chunk: Chunk, epochs: int) -> str | None:
        shorter = self.family_of(family.point | {"epochs": epochs}, family.static)
        if shorter.signature != family.signature:
            return "their steps depend on the length of the run, as under a schedule"
        if not self.is_finished(chunk):
            return "those are unfinished or damaged"
        return None

    @functools.cached_property
    def _recipes(self) -> list[str]:
        return list(map(without_epochs, self.manifest.settings))

    @functools.cached_property
    def _finished(self) -> set[RunId]:
        histories, _ = read_histories(self.folder, self.manifest)
        epochs = [point["epochs"] for point in self.manifest.settings]
        return {
            run for run in histories if status_of(histories[run], epochs[run[0]]) != "unfinished"
        }
