"""Carrying plans out: some threads compile programs, while others train and save chunks."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from tqdm import tqdm

from jaxdrop.errors import InputError, JaxdropWarning
from jaxdrop.store.points import Row
from jaxdrop.sweeps import capacity, devices, memory
from jaxdrop.sweeps.family import Family
from jaxdrop.sweeps.jobs import Job
from jaxdrop.sweeps.plan import Plan
from jaxdrop.sweeps.program import Program
from jaxdrop.sweeps.progress import progress_bar
from jaxdrop.sweeps.trainer import Trainer, shared_data, start_or_resume
from jaxdrop.sweeps.workers import Workers, unwinding_on_sigterm, workers
from jaxdrop.sweeps.writer import Writer

Callback = Callable[[list[Row]], None]
SLICE_SECONDS = 1.5  # The host regains control about this often, also within a long epoch.
CHECKPOINT_SECONDS = 6.0  # Leaves room for one more slice and an evaluation within 10 s.
CHECKPOINT_SHARE = 0.02  # Of the time; slower checkpoints are spaced further apart.
FIRST_SLICE = 4  # Steps, from whose time the length of the next slice follows.
_MOST_AHEAD = 16  # Families that compile before their turn.


@unwinding_on_sigterm()
def execute(
    plans: Sequence[Plan], callback: Callback | None, on_end: Callable[[Plan], None] | None
) -> dict[str, Exception]:
    """Trains what is left. Returns why each data set failed, if any did and the others went on.

    Whatever ends a data set's training, its table is brought up to date.
    """
    writers = [Writer(plan) for plan in plans]
    for writer in writers:
        writer.begin()
    jobs = [job for plan in plans for of_family in plan.jobs.values() for job in of_family]
    work = sum(_work_of_a_step(job) * (job.family.steps - job.step) for job in jobs)
    try:
        with progress_bar(work, lines=bool(plans[0].spec.flags)) as bar, workers() as pool:
            _Execution(pool, callback, on_end, bar).run(writers)
    finally:
        for writer in (writer for writer in writers if writer.is_behind):
            with contextlib.suppress(OSError, InputError):  # They must not hide the first error.
                writer.write_table()
    return {writer.plan.name: writer.failure for writer in writers if writer.failure}


class _Execution:
    """`_train_chunk`, and what it calls, runs in the workers' threads. All else is the caller's."""

    def __init__(
        self,
        pool: Workers,
        callback: Callback | None,
        on_end: Callable[[Plan], None] | None,
        bar: tqdm,
    ) -> None:
        self._pool, self._callback, self._on_end, self._bar = pool, callback, on_end, bar
        self._in_callback = threading.Lock()
        self._programs: dict[Family, memory.Programs] = {}
        self._slice_steps: dict[Family, int] = {}
        # Each data set's chunks in flight, plus 1 until all have been submitted.
        self._unfinished: dict[Writer, int] = {}

    def run(self, writers: Sequence[Writer]) -> None:
        waiting = [(writer.plan, family) for writer in writers for family in writer.plan.jobs]
        for writer in writers:
            self._unfinished[writer] = 1
            for family in writer.plan.jobs:
                for plan, later in waiting[: min(devices.host_cores(), _MOST_AHEAD)]:
                    self._compile_soon(plan, later)
                del waiting[0]
                if not writer.failure:
                    self._noting_failure(writer, self._submit_chunks, writer, family)
                del self._programs[family]
            self._count_down(writer)
        self._pool.wait_for_fewer_than(1)

    def _compile_soon(self, plan: Plan, family: Family) -> None:
        if family in self._programs:
            return
        programs = self._programs[family] = memory.Programs(family, plan.spec)
        program = programs.of(plan.jobs[family][0].chunk)
        if memory.may_compile_meanwhile(program):
            with contextlib.suppress(Exception):  # It is raised again when the family's turn comes.
                program.compile_in(self._pool.compilers)

    def _submit_chunks(self, writer: Writer, family: Family) -> None:
        spec, programs = writer.plan.spec, self._programs[family]
        is_alone = capacity.at_once(spec, family, family.bytes.state) == 1
        # A chunk that trains alone needs all memory free. Otherwise a few wait, for any free core.
        self._pool.wait_for_fewer_than(1 if is_alone else 2 * devices.cores())
        jobs = memory.cut_to_fit(programs, writer.plan.jobs[family])
        writer.enter(jobs)
        data_for = functools.lru_cache(1)(shared_data)
        for job in jobs:
            with memory.explained(job.chunk.slots):
                program = programs.of(job.chunk)
                most = capacity.at_once(spec, family, program.memory, job.chunk.slots)
                if most < devices.cores() or is_alone:
                    self._pool.wait_for_fewer_than(most)
                if writer.failure:
                    return
                memory.check_host(spec, family, job.chunk)
                data = data_for(program)
            self._unfinished[writer] += 1
            train = functools.partial(self._train_chunk, writer, job, program, data)
            self._pool.submit(train, when_done=functools.partial(self._chunk_ended, writer))

    def _train_chunk(self, writer: Writer, job: Job, program: Program, data: object) -> None:
        """Trains in slices of a second or two, between which it can save itself or stop."""
        if writer.failure or self._pool.stopping.is_set():
            return
        with memory.explained(job.chunk.slots):
            trainer = start_or_resume(job, program, data)
            next_checkpoint = time.monotonic() + CHECKPOINT_SECONDS
            while True:
                if not trainer.finished:
                    self._train_slice(trainer)
                    if trainer.between_epochs and (rows := trainer.end_epoch()):
                        writer.warn_of_idle_masks(job.family, rows)
                        self._call_back(writer, trainer, rows)
                ends = trainer.finished or self._pool.stopping.is_set()
                if ends or time.monotonic() >= next_checkpoint:
                    began = time.monotonic()
                    took = writer.save(trainer)
                    next_checkpoint = began + max(CHECKPOINT_SECONDS, took / CHECKPOINT_SHARE)
                if ends:
                    break
        if trainer.finished:  # If all its runs diverged, that is early.
            self._bar.update((job.family.steps - trainer.step) * _work_of_a_step(job))

    def _train_slice(self, trainer: Trainer) -> None:
        family, began = trainer.job.family, time.perf_counter()
        most = self._slice_steps.get(family, FIRST_SLICE)
        count = trainer.train(most)
        took = time.perf_counter() - began
        if count == most or took > SLICE_SECONDS:
            self._slice_steps[family] = max(int(count * SLICE_SECONDS / took), 1)
        self._bar.update(count * _work_of_a_step(trainer.job))

    def _call_back(self, writer: Writer, trainer: Trainer, rows: list[Row]) -> None:
        """One call at a time. An error in it stops the whole sweep."""
        if not self._callback:
            return
        name = writer.plan.name
        with self._in_callback:
            try:
                self._callback([row | {"dataset": name} if name else row for row in rows])
            except BaseException:
                self._pool.stopping.set()
                writer.save(trainer)
                raise

    def _chunk_ended(self, writer: Writer, outcome: Future) -> None:
        self._noting_failure(writer, outcome.result)
        self._count_down(writer)

    def _count_down(self, writer: Writer) -> None:
        self._unfinished[writer] -= 1
        if not self._unfinished[writer]:
            writer.write_table()
            if self._on_end and not (writer.failure or self._pool.stopping.is_set()):
                self._on_end(writer.plan)

    def _noting_failure(self, writer: Writer, function: Callable, *arguments: object) -> None:
        """An error, as in a user's code, fails only its own data set."""
        try:
            function(*arguments)
        except Exception as error:
            if self._pool.stopping.is_set() or isinstance(error, OSError | JaxdropWarning):
                raise
            writer.failure = writer.failure or error


def _work_of_a_step(job: Job) -> int:
    """Roughly, and in no unit: it weights the progress bar."""
    family = job.family
    return len(job.settings) * (family.facts.batch_size + 30) * (family.bytes.weights + 40_000)
