"""Reading run folders, finished or not, whole or in shards."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdrop.errors import InputError, check_choice, warn
from jaxdrop.store import chunk as chunk_file
from jaxdrop.store import tidy
from jaxdrop.store.chunk import RunId, SavedRun
from jaxdrop.store.files import Arrays, DamagedFile
from jaxdrop.store.folder import run_folders
from jaxdrop.store.formats import add_settings, load_manifest
from jaxdrop.store.history import status
from jaxdrop.store.manifest import MANIFEST, Manifest, changed_parts
from jaxdrop.store.points import Point, exact, identity, setting_names, varying
from jaxdrop.store.run import Run

if TYPE_CHECKING:
    import pandas as pd


class Results:
    """All the runs of one study. `sweep` and `load_results` make it.

    Attributes:
        runs: Every `Run` that was asked for, by point and then by seed.
        points: The settings of each point. In a search, each has its ranges and a `trial`.
        classes: The name of each class, in the order of the predictions' columns.
        metrics: Each metric's `higher_is_better` and `unit`, by name.
        columns: The names of the series in each run's history.
        workdir: The folder that was read, or the first of them.
        manifests: Of each folder. `manifest` is the first, which speaks for their data.
        missing_shards: Those that have not started, such as "2/8".
    """

    def __init__(self, workdir: Path, manifests: dict[Path, Manifest]) -> None:
        self.workdir, self.manifests = workdir, manifests
        every = list(manifests.values())
        for manifest in every:
            add_settings(manifest, {k: v for other in every for k, v in other.implied.items()})
        _check_comparable(manifests)
        self.manifest = every[0]
        self.classes = tuple(self.manifest.data.classes)
        self.metrics = {name: about for m in every for name, about in m.metrics.items()}
        averaged = dict.fromkeys(name for m in every for name in m.step_metrics)
        self.columns = tidy.metric_columns(self.metrics, averaged)
        shards = [manifest.shard for manifest in every if manifest.shard]
        self.missing_shards = [
            f"{i}/{n}"
            for n in sorted({n for _, n in shards})
            for i in range(1, n + 1)
            if [i, n] not in shards
        ]
        self.points: list[Point] = []
        positions: dict[str, int] = {}
        runs: dict[RunId, Run] = {}
        for folder, manifest in manifests.items():
            for run in self._read(folder, manifest, self._merge(manifest.settings, positions)):
                if (other := runs.setdefault((run.point, run.seed), run)) is not run:
                    raise InputError(
                        f"{other.folder} and {folder} both hold seed {run.seed} of arm "
                        f"{run.settings['arm']!r}: duplicate runs. Leave one folder out."
                    )
        self.runs = [runs[key] for key in sorted(runs)]

    def __repr__(self) -> str:
        return f"<Results: {len(self.runs)} runs of {len(self.points)} points in {self.workdir}>"

    def run(self, *, seed: int | None = None, **settings: Any) -> Run:
        """The one run with this seed and these settings: `results.run(arm="plain", seed=3)`."""
        settings = {name: np.asarray(value).tolist() for name, value in settings.items()}
        matching = every = {id(run.settings): run.settings for run in self.runs}  # Runs share them.
        for name, value in settings.items():
            check_choice("setting", name, self.setting_names)
            wanted, known = identity(value), {key: s.get(name) for key, s in every.items()}
            same = {
                key for key, other in known.items() if other == value or identity(other) == wanted
            }
            if not same:
                choices = ", ".join(list(dict.fromkeys(map(repr, known.values())))[:12])
                raise InputError(f"No run has {name}={value!r}. Choose from {choices}.")
            matching = {key: matching[key] for key in same & matching.keys()}
        found = [
            run for run in self.runs if seed in (None, run.seed) and id(run.settings) in matching
        ]
        found = [run for run in found if settings.items() <= run.settings.items()] or found
        if len(found) != 1:
            axes = varying([{**run.settings, "seed": run.seed} for run in found or self.runs])
            raise InputError(
                f"{len(found)} runs match seed={seed} and {settings}. Pick one by "
                f"{', '.join(axes) or 'the settings in Results.points'}."
            )
        return found[0]

    def to_dataframe(self) -> pd.DataFrame:
        """The rows of `results.csv`, one a run and evaluated epoch. Folds add `fold`."""
        table = tidy.to_dataframe(self.setting_names, self.runs, self.columns)
        if (folds := self.manifest.data.folds) and "fold" not in table:
            table.insert(table.columns.get_loc("seed") + 1, "fold", (table["seed"] - 1) % folds)
        return table

    def write_table(self) -> None:
        tidy.write_csv(self.workdir / tidy.RESULTS, self.setting_names, self.runs, self.columns)

    @property
    def searched(self) -> bool:
        return any(manifest.searched for manifest in self.manifests.values())

    @property
    def setting_names(self) -> list[str]:
        return setting_names([*self.points, {"trial": 1} if self.searched else {}])

    @property
    def length_axes(self) -> set[int]:
        """The points whose epochs were asked for as one value of several."""
        asked = {identity(m.settings[i]) for m in self.manifests.values() for i in m.length_axes}
        return {i for i, point in enumerate(self.points) if asked and identity(point) in asked}

    @property
    def finished_rows(self) -> int:
        return sum(len(run.history["epoch"]) for run in self.runs if run.status != "unfinished")

    def _merge(self, points: list[Point], positions: dict[str, int]) -> list[int]:
        """Adds a folder's points, and returns their positions among all."""
        keys: dict[str, None] = {}
        for point in points:
            # Format 1 could hold two points that are one in float32.
            key = identity(point) if identity(point) not in keys else f"exactly {exact(point)}"
            keys[key] = None
            if positions.setdefault(key, len(positions)) == len(self.points):
                self.points.append(point)
        return [positions[key] for key in keys]

    def _read(self, folder: Path, manifest: Manifest, positions: list[int]) -> Iterator[Run]:
        histories, saved = read_histories(folder, manifest)
        for index, seeds in enumerate(manifest.seeds):
            point = self.points[positions[index]]
            for seed in seeds:
                series = histories.pop((index, seed), {})
                epochs = np.asarray(series.get("epoch", ()), int)
                absent = np.full(len(epochs), np.nan)
                history = {"epoch": epochs, "diverged": series.get("diverged", absent) > 0}
                history |= {k: np.asarray(series.get(k, absent), float) for k in self.columns}
                yield Run(
                    settings=manifest.settings_of(point, seed),
                    point=positions[index],
                    seed=seed,
                    status=status(series, point["epochs"]),
                    epoch=int(epochs.max(initial=0)),
                    folder=folder,
                    manifest=manifest,
                    saved=saved.get((index, seed)),
                    history=history,
                )


def load_results(*workdirs: str | os.PathLike) -> Results:
    """Reads run folders, and folders of shards, as one study. They may still be running."""
    roots = [Path(workdir).expanduser() for workdir in workdirs]
    if not roots:
        raise InputError("No folder was given. Name the workdir of a sweep.")
    manifests: dict[Path, Manifest] = {}
    for root in roots:
        if not (folders := run_folders(root)):
            why = f"has no {MANIFEST} and no shards" if root.exists() else "does not exist"
            raise InputError(f"{root} {why}. Name a sweep's workdir, or one folder of a suite.")
        manifests |= {folder.resolve(): load_manifest(folder) for folder in folders}
    results = Results(roots[0], manifests)
    if results.missing_shards:
        warn(f"Missing shards: {', '.join(results.missing_shards)}. Their seeds are left out.")
    return results


def read_histories(
    folder: Path, manifest: Manifest
) -> tuple[dict[RunId, Arrays], dict[RunId, SavedRun]]:
    """From the chunks' files, and for the runs that those do not finish, from `results.csv`."""
    histories: dict[RunId, Arrays] = {}
    saved: dict[RunId, SavedRun] = {}
    for chunk in manifest.chunks:
        try:
            found = chunk_file.histories(path) if (path := chunk.path(folder)).exists() else []
        except DamagedFile as error:
            warn(str(error))
            continue
        for row, (run, history) in enumerate(zip(chunk.runs, found, strict=False)):
            histories[run], saved[run] = history, SavedRun(path, row)

    def finished(run: RunId, among: Mapping[RunId, Arrays]) -> bool:
        return status(among.get(run, {}), manifest.settings[run[0]]["epochs"]) != "unfinished"

    runs = [(point, seed) for point, seeds in enumerate(manifest.seeds) for seed in seeds]
    lacking = [run for run in runs if not finished(run, histories)]
    rows = sum(len(histories[run]["epoch"]) for run in histories if finished(run, histories))
    incomplete = rows < manifest.finished_rows or any(run not in saved for run in lacking)
    if incomplete and (table := folder / tidy.RESULTS).exists():
        listed = tidy.read_histories(table, manifest)
        for run in lacking:
            if finished(run, listed) or (run in listed and run not in saved):
                histories[run] = listed[run]
                saved.pop(run, None)
                rows += len(listed[run]["epoch"]) * finished(run, listed)
        if rows < manifest.finished_rows:
            raise tidy.not_whole(table, f"it lacks {manifest.finished_rows - rows:,} rows")
    return histories, saved


def _check_comparable(manifests: dict[Path, Manifest]) -> None:
    (first, ours), *others = manifests.items()
    for folder, theirs in others:
        conflicts = ours.conflicts(theirs)
        for key in ours.signatures.keys() & theirs.signatures.keys():
            parts = changed_parts(ours.signatures[key], theirs.signatures[key])
            conflicts += [f"build: another {part}" for part in parts]
        if conflicts:
            raise InputError(
                f"The manifests of {first} and {folder} do not match, so their runs cannot be "
                "merged:\n  " + "\n  ".join(dict.fromkeys(conflicts)) + "\nRead them separately."
            )
