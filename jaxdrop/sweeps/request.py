"""What a sweep asks for, and how that joins what its folder already holds."""

import dataclasses
import importlib.metadata
import platform
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from jaxdrop import draws, limits
from jaxdrop.choices import PRECISIONS
from jaxdrop.data.dataset import Dataset, describe
from jaxdrop.errors import InputError, check_choice, warn
from jaxdrop.results.manifest import MANIFEST, Manifest, Point, identity
from jaxdrop.results.table import setting_names
from jaxdrop.sweeps.devices import device_kind
from jaxdrop.sweeps.family import Build
from jaxdrop.sweeps.points import FEWER_RUNS, traced_values

Static = Collection[str] | Callable[[Point], Collection[str]]
_PACKAGES = ("jaxdrop", "jax", "jaxlib", "flax", "optax", "numpy")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of `sweep`, with clean points and seeds, and the command line's notes."""

    build: Build
    points: list[Point]
    data: Dataset
    seeds: list[int]
    static: Static
    max_parallel: int | None
    eval_every: int | None
    precision: str
    shard: tuple[int, int] | None
    deterministic: bool
    save_weights: bool
    build_version: str
    command: list[str] | None = None
    analysis: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        check_choice("precision", self.precision, PRECISIONS)
        if not isinstance(self.data, Dataset):
            raise InputError("data is not a Dataset. Use load_dataset or Dataset.from_arrays.")
        for name in ("max_parallel", "eval_every"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise InputError(f"{name} is {value}. Give a positive whole number.")
        if self.shard and not 1 <= self.shard[0] <= self.shard[1]:
            raise InputError(
                f"shard is {self.shard[0]}/{self.shard[1]}. Give I/N, from 1/N to N/N."
            )
        for name in () if callable(self.static) else self.static:
            check_choice("static setting", name, setting_names(self.points))

    def static_for(self, point: Point) -> list[str]:
        names = self.static(point) if callable(self.static) else self.static
        return sorted(set(names) & set(traced_values(point, ())))

    def joined(self, folder: Path) -> tuple[Manifest, set[tuple[int, int]]]:
        """The folder's manifest with these runs added, and these runs as `(point, seed)`."""
        asked = self._manifest()
        manifest = dataclasses.replace(asked, settings=[], seeds=[])
        if (folder / MANIFEST).exists():
            manifest = Manifest.load(folder)
            _check_continuation(folder, manifest, asked)

        # By value, not position, so that a seed keeps its shard when more are added.
        share, count = self.shard or (1, 1)
        seeds = {seed for seed in self.seeds if (seed - 1) % count == share - 1}
        known = {identity(point): i for i, point in enumerate(manifest.settings)}
        before, wanted = sum(map(len, manifest.seeds)), set()
        for point in self.points:
            index = known.setdefault(identity(point), len(known))
            if index == len(manifest.settings):
                manifest.settings.append(point)
                manifest.seeds.append([])
            manifest.seeds[index] = sorted(seeds.union(manifest.seeds[index]))
            wanted |= {(index, seed) for seed in seeds}
        total = sum(map(len, manifest.seeds))
        limits.check(total, limits.RUNS, f"runs in {folder}", FEWER_RUNS)

        if self.command and len(wanted) == total:
            manifest.commands = [self.command]
        elif self.command and total > before:
            manifest.commands.append(self.command)
        manifest.analysis = self.analysis or manifest.analysis
        return manifest, wanted

    def _manifest(self) -> Manifest:
        versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
        return Manifest(
            data=describe(self.data),
            precision=self.precision,
            generator=draws.GENERATOR,
            build_version=self.build_version,
            shard=list(self.shard) if self.shard else None,
            versions={"python": platform.python_version(), **versions},
            device=device_kind(),
            deterministic=self.deterministic,
            settings=self.points,
        )


def _check_continuation(folder: Path, manifest: Manifest, asked: Manifest) -> None:
    if conflicts := manifest.conflicts(asked):
        raise InputError(
            f"{folder} holds runs that these could not be compared with:\n  "
            + "\n  ".join(conflicts)
            + "\nUse another workdir. For a changed arm, you can instead rename it, or list the "
            "old value beside the new one."
        )
    first, now = (
        {**m.versions, "device": m.device, "deterministic": m.deterministic}
        for m in (manifest, asked)
    )
    if now != first and now not in manifest.continued_on:
        manifest.continued_on.append(now)
        changes = [f"{k} {first.get(k)}, now {now[k]}" for k in now if first.get(k) != now[k]]
        warn(f"{folder} was started with {'; '.join(changes)}. New runs may round differently.")
