"""`manifest.json`: what a run folder holds, and what may be added to it."""

import dataclasses
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypedDict

from jaxdrop.data.dataset import DataInfo
from jaxdrop.store.chunk import Chunk
from jaxdrop.store.files import write_atomically
from jaxdrop.store.points import DEFAULT_ARM, PLAIN, Point, identity, spell
from jaxdrop.store.ranges import drawn, ranges_in

FORMAT_VERSION = 5
MANIFEST = "manifest.json"
_DATA_CONDITIONS = ("checksum", "sizes", "example_shape", "classes", "scale", "center", "folds")
_TARGET_CONDITIONS = ("task", "target_shape", "target_names")


class MetricInfo(TypedDict):
    higher_is_better: bool
    unit: str


class Choices(TypedDict, total=False):
    """The options of `report` that were given."""

    baseline: str
    margin: float
    tune: list[str]
    metric: str
    select: str
    covers: str


class RecordedMethod(TypedDict):
    """One method's runs, which were trained elsewhere on the same data.

    Attributes:
        source: "recorded" for a standard method, or "reference".
        version: Of the jaxdrop that trained it.
        flops: The arithmetic of one of its runs, if that is known.
        scores: By seed and trial, the validation and the test score. Both are None if it diverged.
        chosen_only: Whether the trials that their seed did not choose are None too, as in format 4.
    """

    point: Point
    source: str
    version: str
    flops: float | None
    scores: list[list[list]]
    chosen_only: bool


class Recorded(TypedDict):
    """What the record has on one data set. Only the first `trials` of each seed are used."""

    metric: str
    seeds: list[int]
    trials: int
    methods: list[RecordedMethod]


class Commit(TypedDict):
    commit: str
    changed: bool


LOSS = MetricInfo(higher_is_better=False, unit="nats")
ERROR = MetricInfo(higher_is_better=False, unit="%")


@dataclasses.dataclass(kw_only=True)
class Manifest:
    """Its fields are the file's.

    Attributes:
        data, precision, generator, build_version, best_by, shard: What new runs must agree with.
        versions, device, deterministic, continued_on: The first environment, and any later ones.
        commands, analysis: For replaying, and the choices that `report` remembers.
        sources, git: The latest copy of each of the user's files, and each commit that added runs.
        code: By arm, a digest of each of the user's functions that it ran.
        metrics, step_metrics: Each metric's direction and unit; the names of the other columns.
        probes: Those of them that are `Recipe.probes`.
        flops: The arithmetic of one run, by the digest of its point without `trial`.
        trivial: By seed, the value of each column for a model that ignores its inputs. If the seeds
            share their splits, seed 1 stands for all.
        searched: Whether `trial` is the number of a search's trial.
        idle_ranges: By arm, the searched settings that its recipe does not use.
        signatures: Digests of each recipe's traced model, step and metrics, and of its source.
        length_axes: The points whose `epochs` were asked for as one value of several.
        finished_rows: How many `results.csv` must have.
        settings, seeds, chunks: The points, each one's seeds, and the chunks' layouts.
        recorded: What a pooled report sets beside these runs.
        former: What only an older format had. `formats.py` alone reads it.
    """

    format_version: int = FORMAT_VERSION
    data: DataInfo
    precision: str
    generator: str
    build_version: str
    shard: list[int] | None
    versions: dict[str, str]
    device: str
    deterministic: bool
    continued_on: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    commands: list[list[str]] = dataclasses.field(default_factory=list)
    sources: dict[str, str] = dataclasses.field(default_factory=dict)
    code: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    git: list[Commit] = dataclasses.field(default_factory=list)
    analysis: Choices = dataclasses.field(default_factory=lambda: Choices())
    metrics: dict[str, MetricInfo] = dataclasses.field(default_factory=dict)
    step_metrics: list[str] = dataclasses.field(default_factory=list)
    probes: list[str] = dataclasses.field(default_factory=list)
    flops: dict[str, float] = dataclasses.field(default_factory=dict)
    trivial: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)
    best_by: str | None = None
    searched: bool = False
    idle_ranges: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    signatures: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    length_axes: list[int] = dataclasses.field(default_factory=list)
    finished_rows: int = 0
    settings: list[Point] = dataclasses.field(default_factory=list)
    seeds: list[list[int]] = dataclasses.field(default_factory=list)
    chunks: list[Chunk] = dataclasses.field(default_factory=list)
    recorded: Recorded | None = None
    former: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def metric(self) -> str:
        """What its runs are chosen and judged by, unless a report is told otherwise."""
        return self.analysis.get("metric") or self.best_by or self.data.metric

    def trivial_scores(self, seed: int) -> dict[str, float]:
        return self.trivial.get(str(seed)) or self.trivial.get("1", {})

    def settings_of(self, point: Point, seed: int) -> Point:
        """What a run trains with: in a search, its trial's number and the values that it drew."""
        return drawn(point, seed) if self.searched else point

    def with_recorded(self, arms: Collection[str] = (PLAIN,)) -> "Manifest":
        """With these arms' recorded trials among its settings, which new runs must agree with."""
        if not self.recorded:
            return self
        points = [m["point"] for m in self.recorded["methods"] if m["point"]["arm"] in arms]
        more = [p | {"trial": n} for p in points for n in range(1, self.recorded["trials"] + 1)]
        return dataclasses.replace(self, settings=[*self.settings, *more])

    def conflicts(self, other: "Manifest") -> list[str]:
        """Every reason why `other`'s runs cannot be compared with these."""
        ours, theirs = self._conditions(), other._conditions()
        found = [f"{k}: {ours[k]!r}, then {theirs[k]!r}" for k in ours if ours[k] != theirs[k]]
        old, new = (_values_by_arm(side.with_recorded().settings) for side in (self, other))
        for arm in sorted(old.keys() & new.keys()):
            for name in sorted((old[arm].keys() | new[arm].keys()) - {"epochs"}):
                was, now = (side[arm].get(name, {"null": None}) for side in (old, new))
                # A fixed setting is part of what a name means. It may grow into an axis that
                # includes it, and an axis may take any new values. Only a range never changes.
                if any(ranges_in({name: value}) for value in (*was.values(), *now.values())):
                    changed = not (was.keys() <= now.keys() or now.keys() <= was.keys())
                else:
                    is_fixed = len(was) == 1 and arm != DEFAULT_ARM
                    changed = is_fixed and not was.keys() <= now.keys()
                if changed:
                    before, after = (", ".join(map(_shown, side.values())) for side in (was, now))
                    found.append(f"{name} of arm {arm!r}: {before}, then {after}")
        has_own_trial = any(
            "trial" in p and not ranges_in(p) for p in self.settings + other.settings
        )
        if has_own_trial and (self.searched or other.searched):
            found.append("trial: a setting on one side, and a search's number on the other")
        return found

    def _conditions(self) -> dict[str, Any]:
        # A file or a column that was only renamed still holds the same data.
        return (
            {f"data {name}": getattr(self.data, name) for name in _DATA_CONDITIONS}
            | {f"data {name}": getattr(self.data, name) for name in _TARGET_CONDITIONS}
            | {name: getattr(self, name) for name in ("precision", "generator", "build_version")}
            | {"select": f"best by {self.best_by}" if self.best_by else "last"}
        )


@dataclasses.dataclass(kw_only=True)
class SuiteManifest:
    """That of a suite's folder, in which each data set has a run folder of its own.

    Attributes:
        datasets: The names of all that were ever asked for, which are their folders' too.
        failed: Why each did not finish, if it failed when it was last asked for.
        commands, analysis: As in `Manifest`. The margin is the pooled verdict's.
        pool: Whether its report averages over the data sets.
    """

    format_version: int = FORMAT_VERSION
    datasets: list[str] = dataclasses.field(default_factory=list)
    failed: dict[str, str] = dataclasses.field(default_factory=dict)
    commands: list[list[str]] = dataclasses.field(default_factory=list)
    analysis: Choices = dataclasses.field(default_factory=lambda: Choices())
    pool: bool = True


def save_manifest(folder: Path, manifest: Manifest | SuiteManifest) -> None:
    def dump(value: object) -> str:
        """A long list gets a line for each item."""
        if isinstance(value, list) and value and isinstance(value[0], list | dict | Chunk):
            items = (json.dumps(item, default=vars) for item in value)
            return "[\n    " + ",\n    ".join(items) + "\n  ]"
        return json.dumps(value, default=vars)

    fields = (f'  "{name}": {dump(value)}' for name, value in vars(manifest).items())
    write_atomically(folder / MANIFEST, "{\n" + ",\n".join(fields) + "\n}\n")


def changed_parts(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """Where two signatures differ. This is the one test of whether code has changed.

    Traced programs say exactly what a recipe does, but other versions of the libraries trace it
    differently. Across those, only the weights' shapes and the functions' source can be compared.
    """
    is_comparable = old.get("libraries") == new["libraries"]
    parts = [
        part
        for part in old
        if part != "libraries" and part.startswith(("version of", "shape of")) != is_comparable
    ]
    return [part for part in parts if new.get(part, old[part]) != old[part]]


def _values_by_arm(points: list[Point]) -> dict[str, dict[str, dict[str, Any]]]:
    arms: dict[str, dict[str, dict[str, Any]]] = {}
    for point in points:
        for name, value in point.items():
            arms.setdefault(point["arm"], {}).setdefault(name, {})[identity(value)] = value
    return arms


def _shown(value: object) -> str:
    return spell(value) if ranges_in({"": value}) else repr(value)
