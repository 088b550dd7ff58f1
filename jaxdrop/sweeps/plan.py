"""The work that a spec leaves to do in its folder. Planning checks all, and changes nothing."""

import dataclasses
from collections.abc import Collection
from pathlib import Path

from jaxdrop.errors import NoMeaning, listed, warn
from jaxdrop.store import formats
from jaxdrop.store.chunk import RunId
from jaxdrop.store.manifest import Manifest, MetricInfo
from jaxdrop.store.points import Point, digest
from jaxdrop.store.ranges import ranges_in, without_trial
from jaxdrop.store.sources import version_of
from jaxdrop.sweeps import joining
from jaxdrop.sweeps.checkpoints import Checkpoints
from jaxdrop.sweeps.family import Family, family_key, trace_family
from jaxdrop.sweeps.jobs import Job, new_jobs, resumed_jobs
from jaxdrop.sweeps.recipe_checks import refuse_reading_ahead
from jaxdrop.sweeps.spec import Spec
from jaxdrop.sweeps.trivial import trivial_scores
from jaxdrop.sweeps.winners import Winners


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """What is to be done on one data set.

    Attributes:
        name: The data set's in a suite, or else "".
        manifest: The folder's, with the spec's runs added.
    """

    name: str
    spec: Spec
    folder: Path
    manifest: Manifest
    jobs: dict[Family, list[Job]]

    @property
    def flops_left(self) -> float:
        """Where a family's are not known, they count as many."""
        return sum(n * f.steps * (f.step_flops or 1e12) for f, n in self.runs_left.items())

    @property
    def runs_left(self) -> dict[Family, int]:
        return {f: sum(len(job.settings) for job in jobs) for f, jobs in self.jobs.items()}


def plan(name: str, spec: Spec, folder: Path, checked: set) -> Plan:
    """`checked` is shared by a suite's data sets: see `trace_family`."""
    families: dict[str, Family] = {}
    old_metrics = getattr(formats.load(folder), "metrics", ())

    def family_of(point: Point, static: Collection[str]) -> Family:
        if (key := family_key(spec, point, static)) not in families:
            families[key] = trace_family(spec, point, static, old_metrics, checked)
        return families[key]

    asked: list[tuple[Point, Family]] = []  # Of a search, only the first trial.
    skipped: set[str] = set()
    for point, static in zip(spec.points, spec.static, strict=True):
        if point["arm"] in skipped or (spec.trials and point.get("trial", 1) > 1):
            continue
        try:
            asked.append((point, family_of(point, static)))
        except NoMeaning as why:
            if not name or point["arm"] == spec.baseline:
                raise
            skipped.add(point["arm"])
            warn(f"Arm {point['arm']!r} is skipped on {name}. {why}")
    spec, asked = spec.without(skipped), [pair for pair in asked if pair[0]["arm"] not in skipped]

    manifest, positions = joining.join(spec, folder)
    joining.check_old_runs(spec, folder, manifest, asked, family_of)
    jobs = _jobs(spec, Checkpoints(folder, manifest, family_of), positions)
    if jobs or spec.recorded:
        refuse_reading_ahead(spec.splits.data, jobs)
        manifest.trivial |= trivial_scores(spec, jobs)
    _describe(manifest, spec, asked, jobs)
    return Plan(name=name, spec=spec, folder=folder, manifest=manifest, jobs=jobs)


def _jobs(spec: Spec, checkpoints: Checkpoints, positions: list[int]) -> dict[Family, list[Job]]:
    """The chunks that were begun and not finished, and new ones for the runs that have none."""
    manifest, family_of = checkpoints.manifest, checkpoints.family_of
    if spec.trials and spec.save_weights:
        checkpoints.redo(Winners(spec, checkpoints.folder, manifest).without_weights())
    asked = {(i, seed) for i in positions for seed in spec.seeds_of(manifest.settings[i])}
    jobs: dict[Family, list[Job]] = {}
    for chunk in manifest.chunks:
        if not (asked.isdisjoint(chunk.runs) or checkpoints.is_finished(chunk)):
            family = family_of(manifest.settings[chunk.runs[0][0]], chunk.static)
            jobs.setdefault(family, []).extend(resumed_jobs(spec, checkpoints, family, chunk))

    missing = asked.difference(run for chunk in manifest.chunks for run in chunk.runs)
    new: dict[Family, list[RunId]] = {}
    for point, static in zip(positions, spec.static, strict=True):
        if runs := [(point, seed) for seed in spec.seeds if (point, seed) in missing]:
            new.setdefault(family_of(manifest.settings[point], static), []).extend(runs)
    for family, runs in new.items():
        jobs.setdefault(family, []).extend(new_jobs(spec, checkpoints, family, runs))
    return jobs


def _describe(
    manifest: Manifest, spec: Spec, asked: list[tuple[Point, Family]], training: Collection[Family]
) -> None:
    """Enters what tracing has shown in the manifest."""
    manifest.code |= spec.code
    manifest.sources |= {file: version_of(file, text) for file, text in spec.sources.items()}
    for point, family in asked:
        key, signature = joining.signature_of(spec, point["arm"], family)
        manifest.signatures[key] = signature
        _note_idle_ranges(manifest, point, family)
        if family in training and family.step_flops:
            manifest.flops.setdefault(
                digest(without_trial(point)), family.step_flops * family.steps
            )
    for family in training:
        manifest.metrics |= family.metrics
        columns = [*manifest.step_metrics, *family.step_metrics, *family.facts.probes]
        manifest.step_metrics = [*dict.fromkeys(columns)]
        manifest.probes = [*dict.fromkeys(manifest.probes + family.facts.probes)]
    if spec.recorded:
        manifest.metrics.setdefault(spec.metric, MetricInfo(higher_is_better=False, unit=""))


def _note_idle_ranges(manifest: Manifest, point: Point, family: Family) -> None:
    """Trials that differ only in such settings are one run many times over, and no search."""
    searched = {name.partition("/")[0] for name in ranges_in(point)}
    if searched and (idle := sorted(family.ignored & searched)):
        manifest.idle_ranges[point["arm"]] = idle
        warn(
            f"Arm {point['arm']!r} searches {listed(idle)}, which its recipe does not use. A trick "
            "that replaces the optimiser or the noise must take them as arguments; else fix them."
        )
