"""The work that a request leaves to do in its folder. Making a plan checks, and changes nothing."""

import shutil
from collections.abc import Collection
from pathlib import Path

from jaxdrop.core import trees
from jaxdrop.errors import InputError, size, warn
from jaxdrop.store import chunk as chunk_file
from jaxdrop.store.chunk import Chunk, Place, RunId
from jaxdrop.store.files import DamagedFile
from jaxdrop.store.manifest import changed_parts
from jaxdrop.store.points import identity
from jaxdrop.store.results import read_histories, status
from jaxdrop.sweeps import layout
from jaxdrop.sweeps.corrections import corrected_since_format_1
from jaxdrop.sweeps.family import Family, family_key
from jaxdrop.sweeps.request import Request

_ROW_BYTES = 300  # Of results.csv.


class Plan:
    """What is left to train, and from where.

    Attributes:
        manifest, wanted: The folder's manifest with the request's runs added, and those runs.
        unfinished: By family, the recorded chunks that have steps left.
        missing: By family, the runs that are in no chunk yet.
        shorter: For a run that continues a shorter one, that one's epochs and place.
        steps_left: By family, for each run that is left.
        damaged: Files whose runs are to be redone.
    """

    def __init__(self, request: Request, folder: Path) -> None:
        self.request, self.folder = request, folder
        self.manifest, self.wanted = request.joined(folder)
        self.unfinished: dict[Family, list[Chunk]] = {}
        self.missing: dict[Family, list[RunId]] = {}
        self.shorter: dict[RunId, tuple[int, Place]] = {}
        self.steps_left: dict[Family, dict[RunId, int]] = {}
        self.damaged: list[Path] = []
        self._families: dict[str, Family] = {}
        self._by_point: dict[tuple, Family] = {}
        self._old_metrics = list(self.manifest.metrics)
        self._reached: dict[Path, int | None] = {}
        self._listed: dict | None = None

        missing = set(self.wanted)
        for chunk in self.manifest.chunks:
            if not missing.isdisjoint(chunk.runs):
                missing.difference_update(chunk.runs)
                family = self._recorded_family(chunk)
                if (step := self._step_reached(chunk)) is not None:
                    self.unfinished.setdefault(family, []).append(chunk)
                    self._leave(family, chunk.runs, step)
        for run in sorted(missing):
            self.missing.setdefault(family := self._family(run[0]), []).append(run)
            self._leave(family, [run], 0)
        self._check_against_old_runs()
        self._find_shorter_runs()
        for family in self.families:
            layout.first_capacity(family)
            self.manifest.metrics = self.manifest.metrics | family.metrics
            self.manifest.step_metrics = [
                *dict.fromkeys(self.manifest.step_metrics + family.sums[1:])
            ]

    @property
    def families(self) -> list[Family]:
        """Those with work left."""
        return list(self.steps_left)

    @property
    def runs_left(self) -> int:
        return sum(map(len, self.steps_left.values()))

    def disk(self, *, weights: bool, predictions: bool) -> tuple[int, int]:
        """The bytes that the runs will add, and those that checkpoints need meanwhile."""
        kept = meanwhile = 0
        for family, runs in self.steps_left.items():
            own, copies = family.bytes, 1 + bool(self.request.best_by)
            every = 1 if self.request.best_by else self.request.eval_every
            run = copies * (own.scores + predictions * own.predictions)
            run += weights * (own.state + (copies - 1 + family.scores_other_weights) * own.weights)
            kept += len(runs) * (run + _ROW_BYTES * (family.epochs // every if every else 10))
            together = min(len(runs), self.request.max_parallel or layout.first_capacity(family))
            # A checkpoint stands beside the one that it replaces.
            meanwhile = max(meanwhile, together * (2 - weights) * own.state)
        return kept, meanwhile

    def check_disk(self) -> None:
        existing = next(f for f in (self.folder, *self.folder.absolute().parents) if f.exists())
        free, request = shutil.disk_usage(existing).free, self.request

        def needs(*off: str) -> int:
            weights = request.save_weights and "weights" not in off
            predictions = request.save_predictions and "predictions" not in off
            return sum(self.disk(weights=weights, predictions=predictions))

        if needs() > free:
            ways = [("predictions",), ("weights",), ("predictions", "weights")]
            way = next((way for way in ways if needs(*way) <= free), ())
            flags = " ".join(f"--nosave_{name}" for name in way or ways[-1])
            least = needs(*way or ways[-1])
            rest = "" if way else "; use fewer runs, a smaller --max_parallel or another disk too"
            raise InputError(
                f"The sweep needs about {size(needs())} on the disk of {self.folder}, and "
                f"{size(free)} is free. With {flags} it needs {size(least)}{rest}."
            )

    def _family(self, point: int, static: Collection[str] | None = None) -> Family:
        if (known := (point, None if static is None else tuple(static))) not in self._by_point:
            settings = self.manifest.settings[point]
            static = self.request.static_for(settings) if static is None else static
            if (key := family_key(self.request, settings, static)) not in self._families:
                self._families[key] = Family(self.request, settings, static, self._old_metrics)
            self._by_point[known] = self._families[key]
        return self._by_point[known]

    def _recorded_family(self, chunk: Chunk) -> Family:
        return self._family(chunk.runs[0][0], chunk.static + chunk.added)

    def _leave(self, family: Family, runs: list[RunId], step: int) -> None:
        self.steps_left.setdefault(family, {}).update(dict.fromkeys(runs, family.steps - step))

    def _step_reached(self, chunk: Chunk) -> int | None:
        """None if the chunk is finished, even if only `results.csv` is left to show it."""
        path = chunk.path(self.folder)
        if path not in self._reached:
            try:
                self._reached[path] = chunk_file.step_reached(path) if path.exists() else 0
            except DamagedFile:
                warn(f"{path} is damaged. Its {len(chunk.runs)} runs will be redone.")
                self.damaged.append(path)
                self._reached[path] = 0
            if not path.exists() and all(map(self._is_listed_as_finished, chunk.runs)):
                self._reached[path] = None
        return self._reached[path]

    def _is_listed_as_finished(self, run: RunId) -> bool:
        if self._listed is None:
            self._listed = read_histories(self.folder, self.manifest)[0]
        return status(self.manifest.settings[run[0]], self._listed.get(run, {})) != "unfinished"

    def _check_against_old_runs(self) -> None:
        """Refuses to add to runs that another `build`, or a since corrected jaxdrop, made."""
        manifest, request = self.manifest, self.request
        if manifest.chunks and request.metric not in self._old_metrics:
            raise InputError(
                f"The runs in {self.folder} did not record {request.metric}. Use another workdir."
            )
        lengths = {family.epochs for family in self._families.values()}
        seen: set[Family] = set()
        from_format_1: dict[Family, None] = {}
        for chunk in manifest.chunks:
            point, static = manifest.settings[chunk.runs[0][0]], chunk.static + chunk.added
            # A chunk matters if its family is asked for, at its own length or at any other.
            keys = {family_key(request, point | {"epochs": n}, static) for n in lengths}
            if keys.isdisjoint(self._families):
                continue
            family, path = self._recorded_family(chunk), chunk.path(self.folder)
            if parts := changed_parts(manifest.signatures.get(family.key, {}), family.signature):
                raise family.changed(parts[0])
            if family not in seen and self._step_reached(chunk) != 0 and path.exists():
                seen.add(family)
                ours = {"params": family.state.params, "buffers": family.state.buffers}
                shapes = {name: leaf.shape for name, leaf in trees.flatten(ours).items()}
                if chunk_file.weight_shapes(path) not in ({}, shapes):
                    raise family.changed("model")
            if chunk.runs[0][0] < manifest.format_1_points:
                from_format_1[family] = None
        for family in from_format_1:
            self._check_corrections(family)
        manifest.signatures = manifest.signatures | {
            k: f.signature for k, f in self._families.items()
        }

    def _check_corrections(self, family: Family) -> None:
        if causes := corrected_since_format_1(family):
            message = (
                f"The runs of arm {family.point['arm']!r} in {self.folder} are from jaxdrop 0.1, "
                f"in which {' and '.join(causes)}. That is corrected, so"
            )
            if self.steps_left:
                raise InputError(f"{message} new runs cannot join them. Use another workdir.")
            warn(f"{message} run them again in another workdir.")

    def _find_shorter_runs(self) -> None:
        """For each run that has not begun, the longest finished one that it can go on from."""
        points = self.manifest.settings
        done: dict[tuple[str, int], list[tuple[int, Chunk, int]]] = {}
        recipes = [identity(point | {"epochs": None}) for point in points]
        for chunk in self.manifest.chunks:
            for row, (point, seed) in enumerate(chunk.runs):
                done.setdefault((recipes[point], seed), []).append(
                    (points[point]["epochs"], chunk, row)
                )
        for family, left in self.steps_left.items():
            afresh = {run: c for c in self.unfinished.get(family, ()) for run in c.runs}
            obstacles: dict[str, int] = {}
            for run in (run for run, steps in left.items() if steps == family.steps):
                found = [f for f in done.get((recipes[run[0]], run[1]), ()) if f[0] < family.epochs]
                if run in afresh:  # Its chunk is recorded, and with it where it starts.
                    found = [f for f in found if f[0] == afresh[run].after]
                for epochs, chunk, row in sorted(found, key=lambda f: -f[0]):
                    if not (obstacle := self._obstacle(family, epochs, chunk)):
                        self.shorter[run] = epochs, Place(chunk.path(self.folder), row)
                        left[run] -= epochs * family.steps_per_epoch
                        break
                if found and run not in self.shorter:
                    obstacles[obstacle] = obstacles.get(obstacle, 0) + 1
            for obstacle, count in obstacles.items():
                warn(
                    f"{count} runs of {family.epochs} epochs train from the start, and do not "
                    f"continue the shorter ones, since {obstacle}."
                )

    def _obstacle(self, family: Family, epochs: int, chunk: Chunk) -> str:
        key = family_key(self.request, point := family.point | {"epochs": epochs}, family.static)
        if key not in self._families:
            self._families[key] = Family(self.request, point, family.static, self._old_metrics)
        if self._families[key].signature != family.signature:
            return "their steps depend on the length of the run, as under a schedule"
        if self._step_reached(chunk) is not None:
            return "those are unfinished"
        path = chunk.path(self.folder)
        if not (path.exists() and chunk_file.can_continue(path)):
            return "their optimiser's state was not saved"
        return ""
