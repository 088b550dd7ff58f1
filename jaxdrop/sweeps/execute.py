"""Carrying plans out, job by job, into their folders."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence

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
from jaxdrop.sweeps.plan import Job, Plan, recut
from jaxdrop.sweeps.program import Program
from jaxdrop.sweeps.progress import progress_bar
from jaxdrop.sweeps.signals import signals_deferred
from jaxdrop.sweeps.spec import Spec
from jaxdrop.sweeps.winners import Winners

Callback = Callable[[list[Row]], None]
SLICE_SECONDS = 1.5  # The host regains control about this often, also within a long epoch.
CHECKPOINT_SECONDS = 6.0  # Leaves room for one more slice and an evaluation within 10 s.
CHECKPOINT_SHARE = 0.02  # Of the time; slower checkpoints are spaced further apart.
FIRST_SLICE = 4
_NOTHING_FROZEN = 1e-3
_AHEAD = 4  # Programs that compile while an earlier one trains, with that one.


def execute(plans: Sequence[Plan], callback: Callback | None) -> dict[str, InputError]:
    """Trains what is left. Returns why each data set failed, if any did and the others went on.

    Whatever ends a data set's training, its table is brought up to date.
    """
    for plan in plans:
        _begin(plan)
    queue = [(plan, jobs) for plan in plans for jobs in plan.jobs.values()]
    work = sum(_cost(job) * (job.family.steps - job.step) for _, jobs in queue for job in jobs)
    failed = {}
    with progress_bar(work, lines=bool(plans[0].spec.flags)) as progress:
        for plan in plans:
            try:
                with _table_written(plan):
                    _train_all(plan, queue, callback, progress)
            except InputError as error:
                failed[plan.name] = error
            del queue[: len(plan.jobs)]
    return failed


def _train_all(
    plan: Plan, queue: list[tuple[Plan, list[Job]]], callback: Callback | None, progress: tqdm
) -> None:
    """`queue` has the jobs of each program that is still to train, from this plan's first."""
    spec = plan.spec
    keeps_winners = spec.trials and spec.save_weights and plan.jobs
    winners = Winners(spec, plan.folder, plan.manifest) if keeps_winners else None
    for number, jobs in enumerate(plan.jobs.values()):
        for later, soon in queue[number : number + _AHEAD]:
            program_for(later.spec, soon[0]).compile_meanwhile()
        jobs = within_memory(spec, jobs)
        _record(plan, jobs)
        _train(plan, jobs, winners, callback, progress)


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


def _train(
    plan: Plan,
    jobs: list[Job],
    winners: Winners | None,
    callback: Callback | None,
    progress: tqdm,
) -> None:
    spec = plan.spec
    warned: set[str] = set()

    def on_rows(rows: list[Row]) -> None:
        if freezes(jobs[0].family.carry.state.opt_state):
            idle = {row["arm"] for row in rows if row["frozen_fraction"] < _NOTHING_FROZEN}
            for arm in sorted(idle - warned):
                warned.add(arm)
                warn(
                    f"The masked update of arm {arm!r} freezes practically nothing, so it equals "
                    "the standard one. It needs units that a whole batch drops: use "
                    '--mask_per=batch (per="batch"), a keep below 1, and non-Gaussian noise.'
                )
        if callback:
            callback([row | {"dataset": plan.name} for row in rows] if plan.name else rows)

    data: list[jax.Array] = []
    mesh, pace = None, FIRST_SLICE
    for job in jobs:
        capacity.check_host_memory(spec, job.family, job.chunk)
        with _memory_explained(job.chunk.slots):
            program = program_for(spec, job)
            program.memory()  # It waits until all is compiled.
            if spec.splits.by_seed or program.mesh != mesh:
                data.clear()
                data, mesh = _placed_data(program), program.mesh
            running = trainer.start(job, program, data)
            save = functools.partial(running.save, job.chunk.path(plan.folder), winners)
            pace = _train_to_the_end(running, save, pace, on_rows, progress)
            progress.update((job.family.steps - running.step) * _cost(job))  # If all diverged.
            del running, save  # Or the next chunk would start beside it.


def _train_to_the_end(
    running: trainer.Trainer,
    save: Callable[[], None],
    steps_a_slice: int,
    on_rows: Callable[[list[Row]], None],
    progress: tqdm,
) -> int:
    """Returns the steps that fill a slice, for the next chunk of the same program."""
    next_checkpoint = time.monotonic() + CHECKPOINT_SECONDS
    with signals_deferred() as received:
        while True:
            if not running.finished:
                began = time.perf_counter()
                count = running.train(steps_a_slice)
                took = time.perf_counter() - began
                if count == steps_a_slice or took > SLICE_SECONDS:
                    steps_a_slice = max(int(count * SLICE_SECONDS / took), 1)
                if running.between_epochs and (rows := running.end_epoch()):
                    on_rows(rows)
                progress.update(count * _cost(running.job))
            if running.finished or received or time.monotonic() >= next_checkpoint:
                began = time.monotonic()
                save()
                took = time.monotonic() - began
                next_checkpoint = began + max(CHECKPOINT_SECONDS, took / CHECKPOINT_SHARE)
            if running.finished or received:
                return steps_a_slice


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


@contextlib.contextmanager
def _table_written(plan: Plan) -> Iterator[None]:
    def write() -> None:
        stored = StoredRuns(plan.folder, {plan.folder: plan.manifest})
        stored.write_table()
        plan.manifest.finished_rows = stored.finished_rows
        save_manifest(plan.folder, plan.manifest)

    try:
        yield
    except BaseException:
        with contextlib.suppress(OSError, InputError):  # They must not hide the first error.
            write()
        raise
    write()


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
