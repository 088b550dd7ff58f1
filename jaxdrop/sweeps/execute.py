"""Carrying a plan out, job by job, into its folder."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np

from jaxdrop.core.masked import freezes
from jaxdrop.errors import InputError, warn
from jaxdrop.store import chunk as chunk_file
from jaxdrop.store import fitted, sources
from jaxdrop.store.folder import write_flags
from jaxdrop.store.points import Row
from jaxdrop.store.results import Results
from jaxdrop.sweeps import capacity, devices, trainer
from jaxdrop.sweeps.plan import Job, Plan, recut
from jaxdrop.sweeps.program import Program
from jaxdrop.sweeps.progress import Progress
from jaxdrop.sweeps.signals import signals_deferred
from jaxdrop.sweeps.spec import Spec
from jaxdrop.sweeps.winners import Winners, winners_of

Callback = Callable[[list[Row]], None]
SLICE_SECONDS = 1.5  # The host regains control about this often, also within a long epoch.
CHECKPOINT_SECONDS = 6.0  # Leaves room for one more slice and an evaluation within 10 s.
CHECKPOINT_SHARE = 0.02  # Of the time; slower checkpoints are spaced further apart.
FIRST_SLICE = 4
_NOTHING_FROZEN = 1e-3
_AHEAD = 4  # Programs that compile while an earlier one trains, with that one.


def execute(plan: Plan, callback: Callback | None, *, plain_progress: bool) -> Results:
    """Trains what is left. Whatever ends that, the table is brought up to date."""
    _begin(plan)
    keeps_winners = plan.spec.trials and plan.spec.save_weights and plan.jobs
    winners = winners_of(plan) if keeps_winners else None
    by_family = list(plan.jobs.values())
    work = sum(_cost(job) * (job.family.steps - job.step) for jobs in by_family for job in jobs)
    progress = Progress(work, len(by_family), lines=plain_progress)
    try:
        for number, jobs in enumerate(by_family):
            progress.compiling()
            for soon in by_family[number : number + _AHEAD]:
                program_for(plan.spec, soon[0]).compile_meanwhile()
            jobs = within_memory(plan.spec, jobs)
            _record(plan, jobs)
            _train(plan, jobs, winners, callback, progress)
    except BaseException:
        progress.close(finished=False)
        with contextlib.suppress(OSError, InputError):  # They must not hide the first error.
            _write_table(plan)
        raise
    progress.close(finished=True)
    return _write_table(plan)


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
    progress: Progress,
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
            callback(rows)

    data: list[jax.Array] = []
    mesh, pace = None, FIRST_SLICE
    for job in jobs:
        capacity.check_host_memory(spec, job.family, job.chunk)
        with _memory_explained(job.chunk.slots):
            program = program_for(spec, job)
            program.wait_until_compiled()
            if spec.splits.by_seed or program.mesh != mesh:
                data.clear()
                data, mesh = _placed_data(program), program.mesh
            running = trainer.start(job, program, data)
            if job is jobs[0]:
                progress.compiled()
            on_steps = functools.partial(progress.trained, _cost(job))
            save = functools.partial(running.save, job.chunk.path(plan.folder), winners)
            pace = _train_to_the_end(running, save, pace, on_rows, on_steps)
            progress.skipped((job.family.steps - running.step) * _cost(job))  # If all diverged.
            del running, save  # Or the next chunk would start beside it.


def _train_to_the_end(
    running: trainer.Trainer,
    save: Callable[[], None],
    steps_a_slice: int,
    on_rows: Callable[[list[Row]], None],
    on_steps: Callable[[int], None],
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
                on_steps(count)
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


def _cost(job: Job) -> float:
    """The work of a step, roughly and in no unit: it weights the progress bar."""
    return len(job.settings) * (job.family.batch_size + 30) * (job.family.bytes.weights + 40_000)


def _begin(plan: Plan) -> None:
    splits, folder, manifest = plan.spec.splits, plan.folder, plan.manifest
    manifest.save(folder)  # First, since other files without it make no run folder.
    if plan.jobs:
        commit = sources.current_commit(plan.spec.files.values())
        manifest.git += [commit] if commit and commit not in manifest.git else []
        sources.keep(folder, manifest, plan.spec.files, plan.spec.flags)
        manifest.save(folder)
    (folder / "chunks").mkdir(exist_ok=True)
    for seed in plan.spec.seeds if splits.by_seed else [1]:
        path = fitted.path_for(folder, manifest.data, seed)
        if not (splits.by_seed and fitted.is_verified(path, manifest)):
            fitted.save(path, splits.for_seed(seed))
    if manifest.commands:
        write_flags(folder, manifest.commands)


def _record(plan: Plan, jobs: list[Job]) -> None:
    """Enters new chunks in the manifest. The pieces of a wider one get its checkpoint first."""
    new = [job for job in jobs if job.chunk is not job.recorded]
    wider = {job.recorded.path(plan.folder): job.recorded for job in new if job.recorded}
    for job in new:
        if job.saved and job.saved[0].path in wider:
            path = job.chunk.path(plan.folder)
            chunk_file.copy_rows(job.saved[0].path, [run.row for run in job.saved], path)
            job.saved[:] = [chunk_file.SavedRun(path, row) for row in range(len(job.saved))]
    kept = [chunk for chunk in plan.manifest.chunks if chunk not in wider.values()]
    plan.manifest.chunks = kept + [job.chunk for job in new]
    plan.manifest.save(plan.folder)
    for path in wider:
        path.unlink(missing_ok=True)


def _write_table(plan: Plan) -> Results:
    results = Results(plan.folder, {plan.folder.resolve(): plan.manifest})
    results.write_table()
    plan.manifest.finished_rows = results.finished_rows
    plan.manifest.save(plan.folder)
    return results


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
