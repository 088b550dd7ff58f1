"""What a sweep asks for, and how that joins what its folder already holds."""

import dataclasses
import importlib.metadata
import platform
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxdrop
from jaxdrop import limits
from jaxdrop.choices import PRECISIONS, SELECTIONS
from jaxdrop.core import streams
from jaxdrop.data.dataset import Dataset, describe, with_train_size
from jaxdrop.data.examples import Examples, examples_of
from jaxdrop.errors import InputError, check_choice, warn
from jaxdrop.store.chunk import RunId
from jaxdrop.store.manifest import MANIFEST, Manifest
from jaxdrop.store.points import Point, exact, identity, setting_names
from jaxdrop.sweeps.devices import device_kind
from jaxdrop.sweeps.points import FEWER_RUNS, traced_values
from jaxdrop.training.step import Recipe

Build = Callable[..., Recipe]
Static = Collection[str] | Callable[[Point], Collection[str]]


def versions() -> dict[str, str]:
    libraries = {
        n: importlib.metadata.version(n) for n in ("jax", "jaxlib", "flax", "optax", "numpy")
    }
    return {"python": platform.python_version(), "jaxdrop": jaxdrop.__version__, **libraries}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of `sweep`, with clean points and seeds.

    Attributes:
        analysis: The choices for `report` to remember, `metric` and `select` among them.
        command: The flags that asked for it, if any did.
        implied: What each of `build`'s newer settings meant before it existed.
    """

    build: Build
    points: list[Point]
    data: Dataset
    seeds: list[int]
    static: Static = ()
    max_parallel: int | None = None
    eval_every: int | None = None
    precision: str = "float32"
    shard: tuple[int, int] | None = None
    deterministic: bool = False
    save_weights: bool = True
    save_predictions: bool = True
    build_version: str = ""
    analysis: dict[str, Any] = dataclasses.field(default_factory=dict)
    command: list[str] | None = None
    implied: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        check_choice("precision", self.precision, PRECISIONS)
        check_choice("select", self.analysis.get("select", "last"), SELECTIONS)
        for name in ("max_parallel", "eval_every"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise InputError(f"{name} is {value}. Give a positive whole number.")
        if self.shard and not 1 <= self.shard[0] <= self.shard[1]:
            raise InputError(
                f"shard is {self.shard[0]}/{self.shard[1]}. Give I/N, from 1/N to N/N."
            )
        for name in () if callable(self.static) else self.static:
            check_choice("static setting", name, setting_names(self.points))
        if self.best_by and (self.data.validation is None or (self.eval_every or 1) > 1):
            raise InputError(
                "select=best needs a validation split and an evaluation at every epoch. Leave "
                "out --novalidation and --eval_every."
            )
        if self.data.folds and 0 in self.seeds:
            raise InputError("With folds, seeds start at 1, which tests on the first fold.")

    @property
    def metric(self) -> str:
        return self.analysis.get("metric") or ("error" if self.data.classes else "rmse")

    @property
    def best_by(self) -> str | None:
        return self.metric if self.analysis.get("select") == "best" else None

    @property
    def own_seeds(self) -> list[int]:
        """By value, not position, so that a seed keeps its shard when more are added."""
        share, count = self.shard or (1, 1)
        return [seed for seed in self.seeds if (seed - 1) % count == share - 1]

    def data_for(self, point: Point, seed: int) -> Dataset:
        """What a run trains on. Only with folds does the seed matter."""
        if self.data.folds:
            return raw_examples(self.data).padded_fold(
                self.data.folds, seed, point.get("train_size")
            )
        return with_train_size(self.data, point.get("train_size"))

    def static_for(self, point: Point) -> list[str]:
        names = self.static(point) if callable(self.static) else self.static
        return sorted(set(names) & set(traced_values(point, ())))

    def joined(self, folder: Path) -> tuple[Manifest, set[RunId]]:
        """The folder's manifest with these runs added, and these runs."""
        asked = self._manifest()
        manifest = dataclasses.replace(asked, settings=[], seeds=[], metrics={})
        if (folder / MANIFEST).exists():
            manifest = Manifest.load(folder)
            manifest.add_settings(self.implied)
            _check_continuation(folder, manifest, asked, self.data)
            manifest.data = asked.data | manifest.data

        known = {
            f(point): i for f in (identity, exact) for i, point in enumerate(manifest.settings)
        }
        before, wanted = sum(map(len, manifest.seeds)), set()
        for point in self.points:
            index = known.get(exact(point), known.get(identity(point), len(manifest.settings)))
            if index == len(manifest.settings):
                manifest.settings.append(point)
                manifest.seeds.append([])
            manifest.seeds[index] = sorted({*self.own_seeds, *manifest.seeds[index]})
            wanted |= {(index, seed) for seed in self.own_seeds}
        total = sum(map(len, manifest.seeds))
        limits.check(total, limits.RUNS, f"runs in {folder}", FEWER_RUNS)

        if self.command and len(wanted) == total:
            manifest.commands = [self.command]
        elif self.command and total > before:
            manifest.commands.append(self.command)
        manifest.analysis = self.analysis or manifest.analysis
        return manifest, wanted

    def _manifest(self) -> Manifest:
        shape = self.data_for({}, seed=1).example_shape  # Folds have room for every category.
        return Manifest(
            data=describe(self.data) | {"example_shape": list(shape), "guess": _guess(self.data)},
            precision=self.precision,
            generator=streams.GENERATOR,
            build_version=self.build_version,
            shard=list(self.shard) if self.shard else None,
            versions=versions(),
            device=device_kind(),
            deterministic=self.deterministic,
            best_by=self.best_by,
            implied=self.implied,
            settings=self.points,
        )


def raw_examples(data: Dataset) -> Examples:
    if (examples := examples_of(data)) is None:
        raise InputError(
            "Folds need the raw examples, and this Dataset was changed after it was loaded. Pass "
            "it as load_dataset or Dataset.from_arrays made it."
        )
    return examples


def _guess(data: Dataset) -> float | None:
    """The test error of always answering with the training majority, or the RMSE of the mean."""
    if data.test is None:
        return None
    seen, tested = jax.device_get((data.train.labels, data.test.labels))
    if not data.classes:
        seen, tested = map(data.preprocessing.own_units, (seen, tested))
    if data.folds:
        seen = tested = raw_examples(data).targets
    if data.classes:
        return float(np.mean(tested != np.bincount(seen).argmax()))
    return float(np.sqrt(np.mean((tested - seen.mean()) ** 2)))


def _check_continuation(folder: Path, manifest: Manifest, asked: Manifest, data: Dataset) -> None:
    if conflicts := manifest.conflicts(asked):
        remedy = (
            "Use another workdir. For a changed arm, you can instead rename it, or list the old "
            "value beside the new one."
        )
        if manifest.format_1_points and manifest.data["checksum"] != asked.data["checksum"]:
            remedy += _corrected_reading(manifest.data["columns"], data)
        raise InputError(
            f"{folder} holds runs that these could not be compared with:\n  "
            + "\n  ".join(conflicts)
            + f"\n{remedy}"
        )
    first, now = (
        {**m.versions, "device": m.device, "deterministic": m.deterministic}
        for m in (manifest, asked)
    )
    if now != first and now not in manifest.continued_on:
        manifest.continued_on.append(now)
        # A newer jaxdrop alone is no cause for doubt: its results are held to the older ones.
        others = [k for k in now if first.get(k) != now[k] and k != "jaxdrop"]
        if changes := "; ".join(f"{k} {first.get(k)}, now {now[k]}" for k in others):
            warn(f"{folder} was started with {changes}. New runs may round differently.")


def _corrected_reading(columns: list[str], data: Dataset) -> str:
    """Why the file that a folder of format 1 was made from may read otherwise today."""
    if columns and columns != list(data.columns):
        return f" To grow it on the columns that it had, add --feature_columns={','.join(columns)}."
    if data.preprocessing.origins:
        return (
            " The folder's runs lost a feature's spread to float32. That is now corrected, and no "
            "flag brings it back."
        )
    return (
        " If the file is the same, --decimal=point reads it as it was read then." if columns else ""
    )
