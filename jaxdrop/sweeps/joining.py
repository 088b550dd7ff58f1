"""Whether a sweep's runs may join those that its folder holds."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from jaxdrop import limits
from jaxdrop.choices import DEFAULTS
from jaxdrop.core import streams
from jaxdrop.errors import Conflict, warn
from jaxdrop.store import formats
from jaxdrop.store.manifest import MANIFEST, Choices, Manifest, changed_parts
from jaxdrop.store.points import Point, exact, identity, length_axes
from jaxdrop.sweeps.asked import FEWER_RUNS
from jaxdrop.sweeps.devices import device_kind
from jaxdrop.sweeps.family import Family, family_key
from jaxdrop.sweeps.signature import versions
from jaxdrop.sweeps.spec import Spec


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
        settings=spec.points,
        recorded=spec.recorded,
    )
    manifest = dataclasses.replace(asked, settings=[])
    if (folder / MANIFEST).exists():
        manifest = formats.load_manifest(folder)
        _check_conditions(folder, manifest, asked)
        _note_environment(folder, manifest, asked)
        _check_search_metric(spec, folder, manifest)
        manifest.searched |= asked.searched
        trials = manifest.recorded["trials"] if manifest.recorded else 0
        manifest.recorded = spec.recorded and spec.recorded.copy()
        if manifest.recorded:  # Asking for fewer trials takes none away.
            manifest.recorded["trials"] = max(manifest.recorded["trials"], trials)

    known = {key(p): i for key in (identity, exact) for i, p in enumerate(manifest.settings)}
    before, positions = sum(map(len, manifest.seeds)), []
    for point in spec.points:
        index = known.get(exact(point), known.get(identity(point), len(manifest.settings)))
        if index == len(manifest.settings):
            manifest.settings.append(point)
            manifest.seeds.append([])
        manifest.seeds[index] = sorted({*spec.seeds_of(point), *manifest.seeds[index]})
        positions.append(index)
    manifest.length_axes = sorted(
        {*manifest.length_axes, *length_axes(manifest.settings, positions)}
    )
    total = sum(map(len, manifest.seeds))
    limits.check(total, limits.RUNS, f"runs in {folder}", FEWER_RUNS)

    whole = spec.runs == total
    manifest.commands = with_command(manifest.commands, spec.flags, whole, total > before)
    if spec.choices.get("metric", manifest.metric) != manifest.metric:
        manifest.analysis.pop("margin", None)  # It is in its metric's unit.
    manifest.analysis |= spec.choices
    return manifest, positions


def with_command(
    commands: list[list[str]], flags: Sequence[str], whole: bool, adds: bool
) -> list[list[str]]:
    """The commands that replay a folder, after one that asks for the `whole` of it, or `adds`."""
    if not (flags and whole):
        return [*commands, list(flags)] if flags and adds and [*flags] not in commands else commands
    # The folder still remembers the earlier ones' choices, such as their metric.
    typed = [itertools.takewhile(DEFAULTS.__ne__, command) for command in (*commands, flags)]
    *earlier, own = ({flag[2:].partition("=")[0]: flag for flag in command} for command in typed)
    unsaid = Choices.__annotations__.keys() - own.keys()
    kept = {name: flag for command in earlier for name, flag in command.items() if name in unsaid}
    return [[*kept.values(), *flags]]


def signature_of(spec: Spec, arm: str, family: Family) -> tuple[str, dict[str, str]]:
    """The key in `Manifest.signatures` of an arm's recipe, and its signature.

    An arm that names a user's function has one to itself, so an edited trick can be a new arm.
    """
    code = spec.code.get(arm, {}) if spec.flags else {}
    source = {f"version of {function}": version for function, version in code.items()}
    return _signature_key(family.key, family.point, arm), family.signature | source


def _signature_key(of_family: str, point: Point, arm: str) -> str:
    names_a_file = any(".py:" in str(point.get(setting)) for setting in ("trick", "model"))
    return f"{of_family} {arm}" if names_a_file else of_family


def check_old_runs(
    spec: Spec,
    folder: Path,
    manifest: Manifest,
    asked: Sequence[tuple[Point, Family]],
    family_of: Callable[[Point, Collection[str]], Family],
) -> None:
    """Refuses to add to runs that another `build` made."""
    if not manifest.chunks:
        return
    if spec.metric not in manifest.metrics:
        raise Conflict(f"The runs in {folder} did not record {spec.metric}. Use another workdir.")
    probes = {name for _, family in asked for name in family.facts.probes}
    if untracked := probes - set(manifest.probes):
        raise Conflict(f"The runs in {folder} did not track {min(untracked)}. Use another workdir.")

    asked_keys = {_signature_key(family.key, point, point["arm"]) for point, family in asked}
    lengths = {family.epochs for _, family in asked}
    old = {(i, tuple(chunk.static)) for chunk in manifest.chunks for i, _ in chunk.runs}
    for position, static in sorted(old):
        point, arm = manifest.settings[position], manifest.settings[position]["arm"]
        # Old runs matter if their recipe is asked for, at their own length or at any other.
        keys = (family_key(spec, point | {"epochs": n}, static) for n in lengths)
        if any(_signature_key(key, point, arm) in asked_keys for key in keys):
            key, signature = signature_of(spec, arm, family_of(point, static))
            if parts := changed_parts(manifest.signatures.get(key, {}), signature):
                raise changed_build(spec, arm, parts[0])


def changed_build(spec: Spec, arm: str, part: str) -> Conflict:
    remedy = (
        "Use another workdir, or for a changed model or trick, give its arm a new name."
        if spec.flags
        else "Use another workdir. Changing build_version whenever build changes has that noticed "
        "across upgrades too."
    )
    return Conflict(
        f"The folder's runs of arm {arm!r} had another {part} than these would "
        f"have, so they cannot be compared. {remedy}"
    )


def _check_conditions(folder: Path, manifest: Manifest, asked: Manifest) -> None:
    if conflicts := manifest.conflicts(asked):
        raise Conflict(
            f"{folder} holds runs that these could not be compared with:\n  "
            + "\n  ".join(conflicts)
            + "\nUse another workdir. For a changed arm, you can instead rename it, or list the "
            "old value beside the new one."
        )


def _check_search_metric(spec: Spec, folder: Path, manifest: Manifest) -> None:
    metric = manifest.metric
    if manifest.searched and manifest.chunks and spec.metric != metric:
        raise Conflict(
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
