"""Carrying plans out, job by job, into their folders."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future

import jax
import numpy as np
from tqdm import tqdm

from jaxdrop.core.masked import freezes
from jaxdrop.errors import InputError, warn
from jaxdrop.store import chunk as chunk_file
from jaxdrop.store import fitted, sources
from jaxdrop.store.files import each_array, save_rows
from jaxdrop.store.folder import write_flags
from jaxdrop.store.manifest import save_manifest
from jaxdrop.store.points import Row
from jaxdrop.store.stored import StoredRuns
from jaxdrop.sweeps import capacity, devices, trainer
from jaxdrop.sweeps.lanes import Lanes, lanes
from jaxdrop.sweeps.plan import Job, Plan, recut
from jaxdrop.sweeps.program import Program
from jaxdrop.sweeps.progress import progress_bar
from jaxdrop.sweeps.spec import Spec
from jaxdrop.sweeps.trace import Family
from jaxdrop.sweeps.winners import Winners

Callback = Callable[[list[Row]], None]
SLICE_SECONDS = 1.5  # The host regains control about this often, also within a long epoch.
CHECKPOINT_SECONDS = 6.0  # Leaves room for one more slice and an evaluation within 10 s.
CHECKPOINT_SHARE = 0.02  # Of the time; slower checkpoints are spaced further apart.
FIRST_SLICE = 4
_NOTHING_FROZEN = 1e-3
AHEAD = 4  # Programs that compile while an earlier one trains, with that one.


def execute(plans: Sequence[Plan], callback: Callback | None) -> dict[str, InputError]:
    """Trains what is left. Returns why each data set failed, if any did and the others went on.

    Whatever ends a data set's training, its table is brought up to date.
    """
    for plan in plans:
        _begin(plan)
    queue = [(plan, jobs) for plan in plans for jobs in plan.jobs.values()]
    work = sum(_cost(job) * (job.family.steps - job.step) for _, jobs in queue for job in jobs)
    begun: list[_Training] = []
    try:
        with progress_bar(work, lines=bool(plans[0].spec.flags)) as bar, lanes() as running:
            for plan in plans:
                begun.append(training := _Training(plan, running, callback, bar))
                for jobs in plan.jobs.values():
                    if devices.host_cores() == 1:  # On one core, compiling meanwhile gains nothing.
                        running.wait_for_fewer_than(1)
                    compile_ahead(queue)
                    del queue[0]
                    training.start(jobs)
                training.count_down()
            running.wait_for_fewer_than(1)
    finally:
        for training in (training for training in begun if training.left):
            with contextlib.suppress(OSError, InputError):  # They must not hide the first error.
                _write_table(training.plan)
    return {training.plan.name: training.failure for training in begun if training.failure}


class _Training:
    """One data set's jobs. `_train` runs in a job's own thread, and all else in the main one.

    Attributes:
        left: The jobs that are running, and one more until the last has started.
        failure: Why no further job of this data set starts.
    """

    def __init__(self, plan: Plan, running: Lanes, callback: Callback | None, bar: tqdm) -> None:
        self.plan, self.left, spec = plan, 1, plan.spec
        self.failure: InputError | None = None
        self._lanes, self._callback, self._bar = running, callback, bar
        keeps_winners = spec.trials and spec.save_weights and plan.jobs
        self._winners = Winners(spec, plan.folder, plan.manifest) if keeps_winners else None
        self._warned: set[str] = set()
        self._pace: dict[Family, int] = {}  # The steps that fill a slice.

    def start(self, jobs: list[Job]) -> None:
        """A family's jobs, each as soon as a core is free for it."""
        if not self.failure:
            with self._failure_noted():
                self._start_each(self._fitting(jobs))

    def _fitting(self, jobs: list[Job]) -> list[Job]:
        """Compiled, cut to the free memory, and entered in the manifest."""
        spec, running, family = self.plan.spec, self._lanes, jobs[0].family
        for compiling in program_for(spec, jobs[0]).compile_meanwhile():
            running.wait_for(compiling)
        if capacity.at_once(spec, family, family.bytes.state) == 1:
            running.wait_for_fewer_than(1)  # So that all memory is free.
        _record(self.plan, jobs := within_memory(spec, jobs))
        return jobs

    def _start_each(self, jobs: list[Job]) -> None:
        spec, running = self.plan.spec, self._lanes
        data, mesh = list[jax.Array](), None
        for job in jobs:
            with _memory_explained(job.chunk.slots):
                program = program_for(spec, job)
                most = capacity.at_once(spec, job.family, program.memory(), job.chunk.slots)
                running.wait_for_fewer_than(most)
                if self.failure:
                    return
                capacity.check_host_memory(spec, job.family, job.chunk)
                if spec.splits.by_seed or program.mesh != mesh:
                    data = []  # Freed first.
                    data, mesh = _placed_data(program), program.mesh
            self.left += 1
            running.start(functools.partial(self._train, job, program, data), self._ended)

    def count_down(self) -> None:
        self.left -= 1
        if not self.left:
            _write_table(self.plan)

    def _ended(self, outcome: Future) -> None:
        with self._failure_noted():
            outcome.result()
        self.count_down()

    @contextlib.contextmanager
    def _failure_noted(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.failure = self.failure or error

    def _train(self, job: Job, program: Program, data: list[jax.Array]) -> None:
        on_main, steps = self._lanes.on_main, self._pace.get(job.family, FIRST_SLICE)
        with _memory_explained(job.chunk.slots):
            running = trainer.start(job, program, data)
            save = functools.partial(running.save, job.chunk.path(self.plan.folder), self._winners)
            next_checkpoint, ends = time.monotonic() + CHECKPOINT_SECONDS, False
            while not ends:
                if not running.finished:
                    began = time.perf_counter()
                    count = running.train(steps)
                    took = time.perf_counter() - began
                    if count == steps or took > SLICE_SECONDS:
                        self._pace[job.family] = steps = max(int(count * SLICE_SECONDS / took), 1)
                    if running.between_epochs and (rows := running.end_epoch()):
                        self._show(job, rows)
                    self._bar.update(count * _cost(job))
                ends = running.finished or self._lanes.stopping
                if ends or time.monotonic() >= next_checkpoint:
                    began = time.monotonic()
                    took = on_main(lambda: _seconds(save))
                    next_checkpoint = began + max(CHECKPOINT_SECONDS, took / CHECKPOINT_SHARE)
        if running.finished:  # If all its runs diverged, that is early.
            self._bar.update((job.family.steps - running.step) * _cost(job))

    def _show(self, job: Job, rows: list[Row]) -> None:
        if freezes(job.family.carry.state.opt_state):
            # Some of a search's trials are meant to drop next to nothing.
            freezing = {row["arm"] for row in rows if not row["frozen_fraction"] < _NOTHING_FROZEN}
            idle = {row["arm"] for row in rows} - freezing
            for arm in sorted(idle - self._warned):
                self._lanes.on_main(functools.partial(self._warn_of_idle_masks, arm))
        if self._callback:
            named = {"dataset": self.plan.name} if self.plan.name else {}
            self._lanes.on_main(functools.partial(self._callback, [row | named for row in rows]))

    def _warn_of_idle_masks(self, arm: str) -> None:
        if arm not in self._warned:
            self._warned.add(arm)
            warn(
                f"The masked update of arm {arm!r} freezes practically nothing, so it equals the "
                "standard one. It needs units that a whole batch drops: use --mask_per=batch "
                '(per="batch"), a keep below 1, and non-Gaussian noise.'
            )


def _seconds(action: Callable[[], None]) -> float:
    began = time.monotonic()
    action()
    return time.monotonic() - began


def compile_ahead(queue: Sequence[tuple[Plan, list[Job]]], programs: int = AHEAD) -> None:
    """`queue` has the jobs of each program that is still to train."""
    for plan, jobs in queue[: programs if devices.host_cores() > 1 else 1]:
        program_for(plan.spec, jobs[0]).compile_meanwhile()


def program_for(spec: Spec, job: Job) -> Program:
    return Program(job.family, job.chunk, spec, devices.mesh_for(job.chunk.height))


def within_memory(spec: Spec, jobs: list[Job]) -> list[Job]:
    """A family's jobs, with the new ones cut smaller until the compiler finds that they fit."""
    fitting = [job for job in jobs if job.recorded]
    for _, group in itertools.groupby(jobs[len(fitting) :], key=lambda job: job.step):
        alike, free = list(group), devices.free_memory()
        while not spec.max_parallel:
            try:
                needed = program_for(spec, alike[0]).memory()
            except Exception as error:
                if not devices.may_be_out_of_memory(error):
                    raise
                if alike[0].chunk.slots == devices.mesh_for(alike[0].chunk.height).size:
                    raise InputError(
                        f"Even one run fails to compile, perhaps for lack of memory: {error}"
                    ) from error
                needed = None
            if needed is not None and needed <= capacity.SAFE_SHARE * free:
                break
            alike = recut(
                alike, capacity.smaller(spec, alike[0].family, alike[0].chunk, needed, free)
            )
        fitting += alike
    return fitting


def _placed_data(program: Program) -> list[jax.Array]:
    splits, chunk = program.spec.splits, program.chunk
    train_size = program.family.point.get("train_size")
    if not splits.by_seed:
        return program.place(jax.tree.leaves(splits.for_training(1, train_size)), program.data_spec)
    seeds = np.array([chunk.rows[min(i, len(chunk.rows) - 1)][0] for i in range(chunk.height)])
    shapes = jax.tree.leaves(splits.shapes(train_size))
    stacked = [np.empty((chunk.height, *leaf.shape), leaf.dtype) for leaf in shapes]
    for seed in np.unique(seeds).tolist():
        leaves = jax.tree.leaves(splits.for_training(seed, train_size))
        for stack, leaf in zip(stacked, leaves, strict=True):
            stack[seeds == seed] = leaf
    return program.place(stacked, program.data_spec)


def _cost(job: Job) -> int:
    """The work of a step, roughly and in no unit: it weights the progress bar."""
    return len(job.settings) * (job.family.batch_size + 30) * (job.family.bytes.weights + 40_000)


def _begin(plan: Plan) -> None:
    splits, folder, manifest = plan.spec.splits, plan.folder, plan.manifest
    if plan.jobs and (commit := sources.current_commit(tuple(plan.spec.sources))):
        manifest.git += [commit] if commit not in manifest.git else []
    save_manifest(folder, manifest)  # First, since other files without it make no run folder.
    if not plan.name:  # A suite's data sets share its copies.
        sources.keep(folder, plan.spec.sources)
    (folder / "chunks").mkdir(exist_ok=True)
    for seed in plan.spec.seeds if splits.by_seed else [1]:
        fitted.save(fitted.path_for(folder, manifest.data, seed), splits.for_seed(seed))
    write_flags(folder, manifest.commands)


def _record(plan: Plan, jobs: list[Job]) -> None:
    """Enters new chunks in the manifest. The pieces of a wider one get its checkpoint first."""
    new = [job for job in jobs if job.chunk is not job.recorded]
    wider = {job.recorded.path(plan.folder): job.recorded for job in new if job.recorded}
    for job in new:
        if job.saved and job.saved[0].path in wider:
            path = job.chunk.path(plan.folder)
            save_rows(path, dict(each_array(job.saved[0].path, rows=[r.row for r in job.saved])))
            job.saved[:] = [chunk_file.SavedRun(path, row) for row in range(len(job.saved))]
    kept = [chunk for chunk in plan.manifest.chunks if chunk not in wider.values()]
    plan.manifest.chunks = kept + [job.chunk for job in new]
    save_manifest(plan.folder, plan.manifest)
    for path in wider:
        path.unlink(missing_ok=True)


def _write_table(plan: Plan) -> None:
    stored = StoredRuns(plan.folder, {plan.folder: plan.manifest})
    stored.write_table()
    plan.manifest.finished_rows = stored.finished_rows
    save_manifest(plan.folder, plan.manifest)


@contextlib.contextmanager
def _memory_explained(runs: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not devices.is_out_of_memory(error):
            raise
        remedy = f"Run again with --max_parallel={runs // 2}" if runs > 1 else "Use a smaller model"
        raise InputError(
            f"A chunk of {runs} runs ran out of memory. {remedy}; finished runs and checkpoints "
            f"are kept. The error was: {error}"
        ) from error
