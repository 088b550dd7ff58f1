"""Which trials keep their weights: each seed's best so far. No other can still be chosen."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from jaxdrop.analysis.criterion import Criterion
from jaxdrop.analysis.selection import select, table_of
from jaxdrop.store.chunk import Chunk, SavedRun, weight_shapes
from jaxdrop.store.files import Arrays, DamagedFile
from jaxdrop.store.manifest import Manifest
from jaxdrop.store.run import Run
from jaxdrop.store.stored import StoredRuns
from jaxdrop.sweeps.spec import Spec


class Winners:
    """The best trial of each search and seed in a folder."""

    def __init__(self, spec: Spec, folder: Path, manifest: Manifest) -> None:
        self._spec, self._folder, self._manifest = spec, folder, manifest
        stored = StoredRuns(folder, {folder: manifest}).runs if manifest.chunks else []
        self._best = self._best_of(stored)
        self._beaten: list[SavedRun] = []

    def among(self, chunk: Chunk, histories: Sequence[Arrays]) -> list[int]:
        """Enters a finished chunk's runs. Returns the rows that are their seed's best."""
        manifest, path, seeds = self._manifest, chunk.path(self._folder), set(chunk.seeds)
        new = [
            Run(
                settings=manifest.settings_of(manifest.settings[point], seed),
                point=point,
                seed=seed,
                dataset=manifest.data.name,
                folder=self._folder,
                manifest=manifest,
                saved=SavedRun(path, row),
                history=histories[row],
            )
            for row, (point, seed) in enumerate(chunk.runs)
        ]
        rivals, entered = [run for run in self._best if run.seed in seeds], set(chunk.runs)
        best = self._best_of([*(r for r in rivals if (r.point, r.seed) not in entered), *new])
        self._best = [run for run in self._best if run.seed not in seeds] + best
        kept = {run.saved for run in best}
        self._beaten += [run.saved for run in rivals if run.saved and run.saved not in kept]
        return [row for row in range(len(new)) if SavedRun(path, row) in kept]

    def delete_beaten(self) -> None:
        """Once the trials that beat them are saved."""
        while self._beaten:
            self._beaten.pop().own_file.unlink(missing_ok=True)

    def without_weights(self) -> list[SavedRun]:
        """Those whose chunk is there, but not the file of their weights."""
        found = []
        for saved in (run.saved for run in self._best if run.saved):
            with contextlib.suppress(DamagedFile):  # Damage is found, and mended, elsewhere.
                found += [] if saved.own_file.exists() or weight_shapes(saved.path) else [saved]
        return found

    def _best_of(self, runs: Sequence[Run]) -> list[Run]:
        if not (finished := [run for run in runs if run.status == "ok"]):
            return []
        metric, manifest = self._spec.metric, self._manifest
        criterion = Criterion(
            metric=metric, best=bool(manifest.best_by), **manifest.metrics[metric]
        )
        return select(table_of(finished, manifest.settings, criterion))["run"].tolist()
