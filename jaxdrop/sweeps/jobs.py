"""Jobs: chunks that are yet to be trained, each with the place from which it goes on."""

import dataclasses
from collections.abc import Sequence

from jaxdrop.store.chunk import Chunk, RunId, SavedRun
from jaxdrop.store.points import Point
from jaxdrop.sweeps import capacity
from jaxdrop.sweeps.checkpoints import Checkpoints, ShorterRun
from jaxdrop.sweeps.family import Family
from jaxdrop.sweeps.spec import Spec


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """One chunk, to be trained to its end.

    Attributes:
        settings, values: Of each of its runs: all, and the traced ones.
        saved: Where each goes on from: a checkpoint, or a shorter run. Empty for a fresh start.
        step: The one that those have reached.
        entered: The manifest's chunk that holds its runs, if any does. That may be a wider one.
    """

    family: Family
    chunk: Chunk
    settings: list[Point]
    values: list[Point]
    saved: list[SavedRun]
    step: int
    entered: Chunk | None = None

    @property
    def lengthens(self) -> bool:
        """Whether it starts at the end of shorter runs."""
        return 0 < self.step == self.chunk.after * self.family.steps_per_epoch


def recut(jobs: Sequence[Job], most: int) -> list[Job]:
    """The runs of jobs that start alike, in chunks of at most `most`."""
    first, runs = jobs[0], [run for job in jobs for run in job.chunk.runs]
    settings = dict(zip(runs, (point for job in jobs for point in job.settings), strict=True))
    values = dict(zip(runs, (point for job in jobs for point in job.values), strict=True))
    saved = dict(zip(runs, (run for job in jobs for run in job.saved), strict=False))
    return [
        dataclasses.replace(
            first,
            chunk=chunk,
            settings=[settings[run] for run in chunk.runs],
            values=[values[run] for run in chunk.runs],
            saved=[saved[run] for run in chunk.runs if saved],
        )
        for chunk in capacity.cut(first.chunk, values, most)
    ]


def new_jobs(spec: Spec, checkpoints: Checkpoints, family: Family, runs: list[RunId]) -> list[Job]:
    """A chunk's runs all start at one step, so each starting point gets chunks of its own."""
    # A search keeps too few weights to go on from, and other chunks would round differently.
    shorter, jobs = {} if spec.trials else checkpoints.shorter_runs(family, runs), []
    starts = {run: shorter[run].epochs if run in shorter else 0 for run in runs}
    for epochs in dict.fromkeys(starts.values()):
        rows = [(seed, [point]) for point, seed in runs if starts[point, seed] == epochs]
        uncut = Chunk(rows=rows, height=0, width=0, static=family.static, varying=[], after=epochs)
        jobs += recut(
            [_job(spec, checkpoints, family, uncut, shorter)],
            capacity.first_guess(spec, family, len(runs)),
        )
    return jobs


def resumed_jobs(spec: Spec, checkpoints: Checkpoints, family: Family, chunk: Chunk) -> list[Job]:
    """A begun chunk keeps its shape, and so its rounding, unless `max_parallel` forbids."""
    step = checkpoints.step_reached(chunk)
    shorter = checkpoints.shorter_runs(family, chunk.runs) if chunk.after and not step else {}
    job = dataclasses.replace(_job(spec, checkpoints, family, chunk, shorter), entered=chunk)
    if step:
        saved = [SavedRun(chunk.path(checkpoints.folder), row) for row in range(len(chunk.runs))]
        job = dataclasses.replace(job, saved=saved, step=step)
    most = spec.max_parallel
    return recut([job], most) if most and chunk.slots > most else [job]


def _job(
    spec: Spec,
    checkpoints: Checkpoints,
    family: Family,
    chunk: Chunk,
    shorter: dict[RunId, ShorterRun],
) -> Job:
    manifest = checkpoints.manifest
    goes_on = all(run in shorter and shorter[run].epochs == chunk.after for run in chunk.runs)
    settings = [manifest.settings_of(manifest.settings[i], seed) for i, seed in chunk.runs]
    return Job(
        family=family,
        chunk=chunk,
        settings=settings,
        values=[spec.values_of(run, family.traced) for run in settings],
        saved=[shorter[run].saved for run in chunk.runs] if goes_on else [],
        step=chunk.after * family.steps_per_epoch if goes_on else 0,
    )
