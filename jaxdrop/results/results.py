"""Reading run folders, finished or not, whole or in shards."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdrop.errors import InputError, check_choice, warn
from jaxdrop.results import table
from jaxdrop.results.files import DamagedFile, load_rows
from jaxdrop.results.folder import RESULTS, shards_in
from jaxdrop.results.manifest import MANIFEST, Manifest, Point, identity
from jaxdrop.results.run import HISTORY, Run

if TYPE_CHECKING:
    import pandas as pd


class Results:
    """All the runs of one study. `sweep` and `load_results` make it.

    Attributes:
        runs: Every `Run` that was asked for, by point and then by seed.
        points: The settings of each point.
        classes: The name of each class, in the order of the predictions' columns.
        workdir: The folder that was read, or the first of them.
        missing_shards: Those that have not started, such as "2/8".
    """

    def __init__(self, workdir: Path, manifests: dict[Path, Manifest]) -> None:
        _check_comparable(manifests)
        self.workdir = workdir
        self._manifests = list(manifests.values())
        self.classes = tuple(self._manifests[0].data["classes"])
        shards = [manifest.shard for manifest in self._manifests if manifest.shard]
        self.missing_shards = [
            f"{i}/{n}"
            for n in sorted({n for _, n in shards})
            for i in range(1, n + 1)
            if [i, n] not in shards
        ]
        points: dict[str, Point] = {}
        runs: dict[str, dict[int, Run]] = {}
        for folder, manifest in manifests.items():
            keys = [identity(point) for point in manifest.settings]
            shared = [
                points.setdefault(*pair) for pair in zip(keys, manifest.settings, strict=True)
            ]
            for index, run in _read_runs(folder, manifest, shared):
                if (twin := runs.setdefault(keys[index], {}).setdefault(run.seed, run)) is not run:
                    raise InputError(
                        f"{twin.folder} and {folder} both hold seed {run.seed} of arm "
                        f"{run.settings['arm']!r}: duplicate runs. Leave one folder out."
                    )
        self.points = list(points.values())
        self.runs = [run for key in points for _, run in sorted(runs.get(key, {}).items())]

    def __repr__(self) -> str:
        return f"<Results: {len(self.runs)} runs of {len(self.points)} points in {self.workdir}>"

    def run(self, *, seed: int | None = None, **settings: Any) -> Run:
        """The one run with this seed and these settings: `results.run(arm="plain", seed=3)`."""
        for name in settings:
            check_choice("setting", name, table.setting_names(self.points))
        wanted = {name: np.asarray(value).tolist() for name, value in settings.items()}
        for name, value in wanted.items():
            if value not in (known := [point.get(name) for point in self.points]):
                choices = ", ".join(list(dict.fromkeys(map(repr, known)))[:12])
                raise InputError(f"No run has {name}={value!r}. Choose from {choices}.")
        found = [
            run
            for run in self.runs
            if seed in (None, run.seed) and all(run.settings.get(k) == v for k, v in wanted.items())
        ]
        if len(found) != 1:
            pool = found or self.runs
            axes = table.varying([{**run.settings, "seed": run.seed} for run in pool])
            raise InputError(
                f"{len(found)} runs match seed={seed} and {settings}. Pick one by "
                f"{', '.join(axes) or 'the settings in Results.points'}."
            )
        return found[0]

    def to_dataframe(self) -> pd.DataFrame:
        """The rows of `results.csv`: one for each run and evaluated epoch."""
        return table.to_dataframe(self.points, self.runs)


def load_results(*workdirs: str | os.PathLike) -> Results:
    """Reads run folders, and folders of shards, as one study. They may still be running."""
    roots = [Path(workdir).expanduser() for workdir in workdirs]
    if not roots:
        raise InputError("No folder was given. Name the workdir of a sweep.")
    manifests: dict[Path, Manifest] = {}
    for root in roots:
        folders = [f for f in (root, *shards_in(root).values()) if (f / MANIFEST).exists()]
        if not folders:
            why = f"has no {MANIFEST} and no shards" if root.exists() else "does not exist"
            raise InputError(f"{root} {why}. Name a sweep's workdir.")
        manifests |= {folder.resolve(): Manifest.load(folder) for folder in folders}
    results = Results(roots[0], manifests)
    if results.missing_shards:
        warn(f"Missing shards: {', '.join(results.missing_shards)}. Their seeds are left out.")
    return results


def _check_comparable(manifests: dict[Path, Manifest]) -> None:
    (first, ours), *others = manifests.items()
    for folder, theirs in others:
        if conflicts := ours.conflicts(theirs):
            raise InputError(
                f"The manifests of {first} and {folder} do not match, so their runs cannot be "
                "merged:\n  " + "\n  ".join(conflicts) + "\nRead them separately."
            )


def _read_runs(folder: Path, manifest: Manifest, points: list[Point]) -> Iterator[tuple[int, Run]]:
    histories: dict[tuple[int, int], np.ndarray] = {}
    places: dict[tuple[int, int], tuple[Path, int]] = {}
    if not (folder / "chunks").exists() and (folder / RESULTS).exists():
        histories = table.read_histories(folder / RESULTS, manifest.settings)
    for chunk in manifest.chunks:
        if not (path := chunk.path(folder)).exists():
            continue
        try:
            saved = load_rows(path, lambda name: name.startswith("history/"))
        except DamagedFile as error:
            warn(str(error))
            continue
        stacked = np.stack([saved[f"history/{name}"] for name in HISTORY], axis=-1, dtype=float)
        for row, pair in enumerate(chunk.runs):
            histories[pair], places[pair] = stacked[row][stacked[row, :, 0] > 0], (path, row)

    nothing = np.empty((0, len(HISTORY)))
    for index, (point, seeds) in enumerate(zip(points, manifest.seeds, strict=True)):
        for seed in seeds:
            history = histories.get((index, seed), nothing)
            epoch, diverged = history[-1, :2] if len(history) else (0, False)
            status = "diverged" if diverged else "ok" if epoch == point["epochs"] else "unfinished"
            run = Run(
                settings=point,
                seed=seed,
                status=status,
                epoch=int(epoch),
                folder=folder,
                _history=history,
                _place=places.get((index, seed)),
            )
            yield index, run
