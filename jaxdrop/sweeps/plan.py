"""The work that a request leaves to do in its folder, and doing it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np

from jaxdrop.errors import InputError, warn
from jaxdrop.results import table
from jaxdrop.results.files import DamagedFile, load_rows, save_rows
from jaxdrop.results.folder import PREPROCESSING, RESULTS, locked, write_flags
from jaxdrop.results.manifest import Chunk
from jaxdrop.results.results import Results
from jaxdrop.sweeps.cohort import Cohort, is_finished
from jaxdrop.sweeps.engine import Callback, Engine
from jaxdrop.sweeps.family import Family, family_key, ignored_by
from jaxdrop.sweeps.layout import plan_chunks, runs_that_fit
from jaxdrop.sweeps.program import EVERYWHERE, Program
from jaxdrop.sweeps.request import Request


@dataclasses.dataclass
class Job:
    """The unfinished runs of one family.

    Attributes:
        recorded: Chunks that the manifest already has.
        loose: Runs that are in no chunk yet.
        steps_done: How far each run with a checkpoint has come.
    """

    family: Family
    recorded: list[Chunk] = dataclasses.field(default_factory=list)
    loose: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    steps_done: int = 0

    @property
    def runs(self) -> int:
        return len(self.loose) + sum(len(chunk.runs) for chunk in self.recorded)

    @property
    def cost(self) -> float:
        steps = self.runs * self.family.steps - self.steps_done
        return steps * self.family.epoch_cost / self.family.steps_per_epoch


class Plan:
    """Making one checks the whole request, but neither compiles nor writes."""

    def __init__(self, request: Request, folder: Path) -> None:
        self.request, self.folder = request, folder
        self.manifest, self.wanted = request.joined(folder)
        self._jobs: dict[str, Job] = {}
        self._ignored = ignored_by(request.build)
        self._damaged: list[Path] = []
        self._program: tuple[tuple, Program] | None = None

        loose = set(self.wanted)
        for chunk in self.manifest.chunks:
            if loose.isdisjoint(chunk.runs):
                continue
            loose.difference_update(chunk.runs)
            if (step := self._step_reached(chunk)) is not None:
                job = self._job(chunk.runs[0][0], chunk.static)
                job.recorded.append(chunk)
                job.steps_done += step * len(chunk.runs)
        jobs = {
            point: self._job(point, request.static_for(self.manifest.settings[point]))
            for point in sorted({point for point, _ in loose})
        }
        for run in sorted(loose):
            jobs[run[0]].loose.append(run)
        self.jobs = list(self._jobs.values())

    def _job(self, index: int, static: list[str]) -> Job:
        point, request = self.manifest.settings[index], self.request
        key = family_key(point, static, self._ignored)
        if key not in self._jobs:
            family = Family(request.build, point, static, request.data, request.precision)
            runs_that_fit(family)
            self._jobs[key] = Job(family)
        return self._jobs[key]

    def _step_reached(self, chunk: Chunk) -> int | None:
        """None if the chunk is finished."""
        path = chunk.path(self.folder)
        if not path.exists():
            return 0
        try:
            saved = load_rows(path)
        except DamagedFile:
            warn(f"{path} is damaged. Its {len(chunk.runs)} runs will be redone.")
            self._damaged.append(path)
            return 0
        return None if is_finished(saved) else int(saved["step"][0])

    def program(self, family: Family, chunk: Chunk) -> Program:
        """Only the latest is kept, so that memory does not grow with the number of programs."""
        key = (family, chunk.height, chunk.width, chunk.varying)
        if self._program is None or self._program[0] != key:
            self._program = key, Program(family, chunk, deterministic=self.request.deterministic)
        return self._program[1]

    def cut(self, family: Family, runs: list[tuple[int, int]]) -> list[Chunk]:
        if not runs:
            return []
        points, most = self.manifest.settings, self.request.max_parallel
        return plan_chunks(family, runs, points, most, lambda chunk: self.program(family, chunk))

    def carry_out(
        self, callback: Callback | None = None, progress: Callable[[float], None] = lambda _: None
    ) -> Results:
        """Trains what is missing. `progress` gets each piece of the jobs' `cost` as it is done."""
        self._record_request()
        try:
            for job in self.jobs:
                self._finish(job, callback, progress)
        except BaseException:
            with contextlib.suppress(OSError):  # A full disk must not hide its first error.
                self._write_table()
            raise
        return self._write_table()

    def _record_request(self) -> None:
        self.manifest.save(self.folder)
        (self.folder / "chunks").mkdir(exist_ok=True)
        fitted = self.request.data.preprocessing
        arrays = {"offset": np.asarray(fitted.offset), "divisor": np.asarray(fitted.divisor)}
        save_rows(self.folder / PREPROCESSING, {k: v[None] for k, v in arrays.items()})
        if self.manifest.commands:
            write_flags(self.folder, self.manifest.commands[-1])
        for path in self._damaged:
            path.unlink()

    def _write_table(self) -> Results:
        results = Results(self.folder, {self.folder.resolve(): self.manifest})
        table.write_csv(self.folder / RESULTS, results.points, results.runs)
        return results

    def _finish(self, job: Job, callback: Callback | None, progress: Callable) -> None:
        chunks = [piece for chunk in job.recorded for piece in self._narrowed(job.family, chunk)]
        fresh = self.cut(job.family, job.loose)
        self.manifest.chunks += fresh
        self.manifest.save(self.folder)
        engine = Engine(
            eval_every=self.request.eval_every,
            save_weights=self.request.save_weights,
            callback=callback,
            progress=progress,
        )
        mesh, data = None, job.family.data
        for chunk in chunks + fresh:
            with _memory_explained(chunk):
                program = self.program(job.family, chunk)
                if program.mesh != mesh:
                    mesh, data = program.mesh, program.place(job.family.data, EVERYWHERE)
                path = chunk.path(self.folder)
                engine.finish(Cohort(program, chunk, self.manifest.settings, data, path))

    def _narrowed(self, family: Family, chunk: Chunk) -> list[Chunk]:
        """Splits a recorded chunk that is above `max_parallel`, checkpoint and all."""
        if chunk.height * chunk.width <= (self.request.max_parallel or np.inf):
            return [chunk]
        pieces, path = self.cut(family, chunk.runs), chunk.path(self.folder)
        if path.exists():
            saved, row = load_rows(path), {run: i for i, run in enumerate(chunk.runs)}
            for piece in pieces:
                rows = [row[run] for run in piece.runs]
                save_rows(piece.path(self.folder), {k: v[rows] for k, v in saved.items()})
        self.manifest.chunks = [c for c in self.manifest.chunks if c is not chunk] + pieces
        self.manifest.save(self.folder)
        path.unlink(missing_ok=True)
        return pieces


@contextlib.contextmanager
def planned(request: Request, folder: Path) -> Iterator[Plan]:
    """A plan for a folder that stays locked meanwhile. A refused request leaves no new folder."""
    early = None if folder.exists() else Plan(request, folder)
    with locked(folder):
        yield early if early and not (folder / "chunks").exists() else Plan(request, folder)


@contextlib.contextmanager
def _memory_explained(chunk: Chunk) -> Iterator[None]:
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        said = str(error).lower()
        if not (isinstance(error, MemoryError) or "exhausted" in said or "out of memory" in said):
            raise
        runs = chunk.height * chunk.width
        remedy = f"Run again with --max_parallel={runs // 2}" if runs > 1 else "Use a smaller model"
        raise InputError(
            f"A chunk of {runs} runs ran out of memory. {remedy}; finished runs and checkpoints "
            "are kept."
        ) from error
