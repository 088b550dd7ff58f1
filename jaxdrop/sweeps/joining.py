"""Whether a sweep's runs may join those that its folder holds."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection
from pathlib import Path

from jaxdrop import limits
from jaxdrop.core import streams, trees
from jaxdrop.core.tasks import TASKS
from jaxdrop.data.corrections import why_read_differently
from jaxdrop.data.dataset import Dataset
from jaxdrop.errors import InputError, warn
from jaxdrop.store import chunk as chunk_file
from jaxdrop.store import formats, sources
from jaxdrop.store.files import DamagedFile
from jaxdrop.store.manifest import FORMAT_VERSION, MANIFEST, Manifest, changed_parts
from jaxdrop.store.points import Point, exact, identity, length_axes
from jaxdrop.sweeps.devices import device_kind
from jaxdrop.sweeps.points import FEWER_RUNS
from jaxdrop.sweeps.signature import versions
from jaxdrop.sweeps.spec import Spec
from jaxdrop.sweeps.trace import Family, family_key


def join(spec: Spec, folder: Path) -> tuple[Manifest, list[int]]:
    """The folder's manifest with the spec's runs added, and the positions of its points there."""
    asked = Manifest(
        data=spec.splits.info,
        precision=spec.precision,
        generator=streams.GENERATOR,
        build_version=spec.build_version,
        shard=list(spec.shard) if spec.shard else None,
        versions=versions(),
        device=device_kind(),
        deterministic=spec.deterministic,
        best_by=spec.best_by,
        searched=bool(spec.trials),
        default_ranges=spec.default_ranges,
        implied=spec.implied,
        settings=spec.points,
    )
    manifest = dataclasses.replace(asked, settings=[])
    if (folder / MANIFEST).exists():
        manifest = formats.load_manifest(folder)
        formats.add_settings(manifest, spec.implied)
        _check_conditions(folder, manifest, asked, spec.splits.data)
        _note_environment(folder, manifest, asked)
        _check_search_metric(spec, folder, manifest)
        manifest.searched |= asked.searched
        manifest.default_ranges = asked.default_ranges | manifest.default_ranges
        manifest.data = dataclasses.replace(manifest.data, guess=asked.data.guess)

    known = {key(p): i for key in (identity, exact) for i, p in enumerate(manifest.settings)}
    before, positions = sum(map(len, manifest.seeds)), []
    for point in spec.points:
        index = known.get(exact(point), known.get(identity(point), len(manifest.settings)))
        if index == len(manifest.settings):
            manifest.settings.append(point)
            manifest.seeds.append([])
        manifest.seeds[index] = sorted({*spec.seeds, *manifest.seeds[index]})
        positions.append(index)
    manifest.length_axes = sorted(
        {*manifest.length_axes, *length_axes(manifest.settings, positions)}
    )
    total = sum(map(len, manifest.seeds))
    limits.check(total, limits.RUNS, f"runs in {folder}", FEWER_RUNS)

    if spec.flags and len(positions) * len(spec.seeds) == total:
        manifest.commands = [spec.flags]
    elif spec.flags and total > before:
        manifest.commands.append(spec.flags)
    manifest.analysis = spec.choices or manifest.analysis
    return manifest, positions


def check_old_runs(
    spec: Spec,
    folder: Path,
    manifest: Manifest,
    asked: dict[str, Family],
    family_of: Callable[[Point, Collection[str]], Family],
    adding: bool,
) -> None:
    """Refuses to add to runs that another `build`, or a since corrected jaxdrop, made."""
    if manifest.chunks and spec.metric not in manifest.metrics:
        raise InputError(f"The runs in {folder} did not record {spec.metric}. Use another workdir.")
    lengths = {family.epochs for family in asked.values()}
    formats_by_family: dict[Family, int] = {}
    for chunk in manifest.chunks:
        point, static = manifest.settings[chunk.runs[0][0]], chunk.compiled_in
        # A chunk matters if its family is asked for, at its own length or at any other.
        if not any(family_key(spec, point | {"epochs": n}, static) in asked for n in lengths):
            continue
        if (family := family_of(point, static)) not in formats_by_family:
            if parts := changed_parts(manifest.signatures.get(family.key, {}), family.signature):
                raise changed_build(spec, family, parts[0])
            _check_files(spec, folder, manifest, family)
            _check_weights(spec, family, chunk.path(folder))
        oldest = formats_by_family.get(family, FORMAT_VERSION)
        formats_by_family[family] = min(oldest, formats.format_of(manifest, chunk.runs[0][0]))
    for family, version in formats_by_family.items():
        from jaxdrop.sweeps.corrections import corrected_since  # It imports NNX, which is slow.

        if causes := corrected_since(version, spec, family):
            message = (
                f"The runs of arm {family.point['arm']!r} in {folder} are from jaxdrop "
                f"0.{version}, in which {' and '.join(causes)}. That is corrected, so"
            )
            if adding:
                raise InputError(f"{message} new runs cannot join them. Use another workdir.")
            warn(f"{message} run them again in another workdir.")


def changed_build(spec: Spec, family: Family, part: str) -> InputError:
    remedy = (
        "Use another workdir, or for a changed model or trick, another function name and arm."
        if spec.flags
        else "Use another workdir. Changing build_version whenever build changes has that noticed "
        "across upgrades too."
    )
    return InputError(
        f"The folder's runs of arm {family.point['arm']!r} had another {part} than these would "
        f"have, so they cannot be compared. {remedy}"
    )


def _check_files(spec: Spec, folder: Path, manifest: Manifest, family: Family) -> None:
    """If other libraries traced the old runs, only an unedited file surely means the same."""
    if manifest.signatures.get(family.key, {}).get("libraries") != family.signature["libraries"]:
        for file, path in spec.files.items() if spec.flags else ():
            copy = sources.copy_of(folder, manifest, file)
            if copy and copy.exists() and copy.read_bytes() != path.read_bytes():
                raise changed_build(spec, family, f"version of {file}")


def _check_weights(spec: Spec, family: Family, path: Path) -> None:
    """Shapes can be compared even where signatures cannot."""
    state = family.carry.state
    weights = trees.flatten({"params": state.params, "buffers": state.buffers})
    with contextlib.suppress(FileNotFoundError, DamagedFile):
        if chunk_file.weight_shapes(path) not in ({}, {k: w.shape for k, w in weights.items()}):
            raise changed_build(spec, family, "model")


def _check_conditions(folder: Path, manifest: Manifest, asked: Manifest, data: Dataset) -> None:
    if conflicts := manifest.conflicts(asked):
        remedy = (
            "Use another workdir. For a changed arm, you can instead rename it, or list the old "
            "value beside the new one."
        )
        if manifest.format_2_points and manifest.data.checksum != asked.data.checksum:
            remedy += why_read_differently(manifest.data.columns, data)
        raise InputError(
            f"{folder} holds runs that these could not be compared with:\n  "
            + "\n  ".join(conflicts)
            + f"\n{remedy}"
        )


def _check_search_metric(spec: Spec, folder: Path, manifest: Manifest) -> None:
    metric = manifest.analysis.get("metric") or TASKS[manifest.data.task].metric
    if manifest.searched and manifest.chunks and spec.metric != metric:
        raise InputError(
            f"The search in {folder} keeps each seed's weights by {metric}, not {spec.metric}. "
            "Give that metric, or use another workdir. jaxdrop report can use any that it recorded."
        )


def _note_environment(folder: Path, manifest: Manifest, asked: Manifest) -> None:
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
