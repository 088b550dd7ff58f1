"""Carrying a plan out: from each family's runs to chunks, and from each chunk to its rows."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxdrop.core.masked import freezes
from jaxdrop.data.dataset import Dataset
from jaxdrop.errors import InputError, warn
from jaxdrop.store import chunk as chunk_file
from jaxdrop.store import fitted
from jaxdrop.store.chunk import Chunk, RunId
from jaxdrop.store.folder import locked, write_flags
from jaxdrop.store.results import Results
from jaxdrop.sweeps import devices, layout, pacing
from jaxdrop.sweeps.family import Family
from jaxdrop.sweeps.live import LiveChunk
from jaxdrop.sweeps.plan import Plan
from jaxdrop.sweeps.program import Program
from jaxdrop.sweeps.progress import Progress
from jaxdrop.sweeps.request import Request, raw_examples

_NOTHING_FROZEN = 1e-3
_AHEAD = 4  # Programs that compile while an earlier one trains, with that one.


@contextlib.contextmanager
def planned(request: Request, folder: Path) -> Iterator[Plan]:
    """A plan for a folder that stays locked meanwhile. A refused request leaves no new folder."""

    def checked() -> Plan:
        (plan := Plan(request, folder)).check_disk()
        return plan

    early = None if folder.exists() else checked()
    with locked(folder):
        yield early if early and not (folder / "chunks").exists() else checked()


class Runner:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.manifest, self.folder = plan, plan.manifest, plan.folder
        self._programs: dict[tuple, Program] = {}
        self._warned: set[str] = set()

    def run(self, callback: pacing.Callback | None = None, *, lines: bool = False) -> Results:
        """Trains what is left. Whatever ends that, the table is brought up to date."""
        families, left = self.plan.families, self.plan.steps_left
        work = sum(family.step_cost * sum(left[family].values()) for family in families)
        self._record_request()
        progress = Progress(work, len(families), lines=lines)
        try:
            for number, family in enumerate(families):
                progress.compiling()
                for soon in families[number : number + _AHEAD]:
                    self.program(soon, self._first_guess(soon)).compile_meanwhile()
                self._train(family, callback, progress)
        except BaseException:
            progress.close(finished=False)
            with contextlib.suppress(OSError, InputError):  # They must not hide the first error.
                self._write_table()
            raise
        progress.close(finished=True)
        return self._write_table()

    def program(self, family: Family, chunk: Chunk) -> Program:
        """Only the latest few are kept, so that memory does not grow with their number."""
        key = (family, chunk.height, chunk.width, *chunk.varying)
        program = self._programs.pop(key, None) or Program(family, chunk)
        self._programs = dict([*self._programs.items()][-_AHEAD:]) | {key: program}
        return program

    def new_chunks(self, family: Family) -> list[Chunk]:
        """For the runs that are in none: as large as the compiler finds to fit, or as asked."""
        capacity = self.plan.request.max_parallel or layout.first_capacity(family)
        free = devices.free_memory()
        while chunks := self._cut(family, capacity):
            largest = max(chunks, key=lambda chunk: chunk.slots)
            if self.plan.request.max_parallel:
                break
            try:
                needed = self.program(family, largest).memory()
            except Exception as error:
                if not devices.is_out_of_memory(error):
                    raise
                needed = None
            if needed is not None and needed <= layout.SAFE_SHARE * free:
                break
            capacity = layout.smaller_capacity(family, largest, needed, free)
        return chunks

    def _cut(self, family: Family, capacity: int) -> list[Chunk]:
        by_start: dict[int, list[RunId]] = {}
        for run in self.plan.missing.get(family, ()):
            by_start.setdefault(self.plan.shorter.get(run, (0,))[0], []).append(run)
        return [
            chunk
            for after, runs in by_start.items()
            for chunk in layout.cut(family, runs, self.manifest.settings, capacity, after)
        ]

    def _first_guess(self, family: Family) -> Chunk:
        capacity = self.plan.request.max_parallel or layout.first_capacity(family)
        return (self.plan.unfinished.get(family) or self._cut(family, capacity))[0]

    def _train(self, family: Family, callback: pacing.Callback | None, progress: Progress) -> None:
        chunks = [
            p for c in self.plan.unfinished.get(family, ()) for p in self._narrowed(family, c)
        ]
        self.manifest.chunks += (new := self.new_chunks(family))
        self.manifest.save(self.folder)

        def on_rows(rows: list[dict[str, Any]]) -> None:
            self._warn_if_nothing_froze(family, rows)
            if callback:
                callback(rows)

        data: Dataset | None = None
        mesh, pace = None, pacing.FIRST_SLICE
        for number, chunk in enumerate(chunks + new):
            layout.check_host_memory(family, chunk)
            shorter = [self.plan.shorter[run][1] for run in chunk.runs if run in self.plan.shorter]
            if len(shorter) < len(chunk.runs):  # A chunk's runs all start at one step.
                shorter = []
            with _memory_explained(chunk):
                (program := self.program(family, chunk)).memory()  # Waits until it is compiled.
                placed = data if program.mesh == mesh else None
                live = LiveChunk(
                    program, chunk, self.manifest.settings, self.folder, placed, shorter
                )
                data, mesh, cost = live.data, program.mesh, len(chunk.runs) * family.step_cost
                if not number:
                    progress.compiled()
                on_steps = functools.partial(progress.trained, cost)
                pace = pacing.train_to_the_end(live, pace, on_rows, on_steps)
                progress.skipped((family.steps - live.step) * cost)  # If every run diverged.
                del live  # Or the next chunk would start beside it.

    def _narrowed(self, family: Family, chunk: Chunk) -> list[Chunk]:
        """Splits a recorded chunk that is above `max_parallel`, checkpoint and all."""
        most = self.plan.request.max_parallel
        if not most or chunk.slots <= most:
            return [chunk]
        pieces = layout.cut(family, chunk.runs, self.manifest.settings, most, chunk.after)
        pieces = [dataclasses.replace(p, static=chunk.static, added=chunk.added) for p in pieces]
        if (path := chunk.path(self.folder)).exists():
            row = {run: i for i, run in enumerate(chunk.runs)}
            for piece in pieces:
                chunk_file.copy_rows(
                    path, [row[run] for run in piece.runs], piece.path(self.folder)
                )
        self.manifest.chunks = [c for c in self.manifest.chunks if c is not chunk] + pieces
        self.manifest.save(self.folder)
        path.unlink(missing_ok=True)
        return pieces

    def _record_request(self) -> None:
        request, data = self.plan.request, self.plan.request.data
        self.manifest.save(self.folder)
        (self.folder / "chunks").mkdir(exist_ok=True)
        if not data.folds:
            fitted.save(fitted.path_for(self.folder, None), data)
        for seed in request.own_seeds if data.folds else ():
            if not (path := fitted.path_for(self.folder, seed)).exists():
                fitted.save(path, raw_examples(data).fold(data.folds or 0, seed))
        if self.manifest.commands:
            write_flags(self.folder, self.manifest.commands[-1])
        for path in self.plan.damaged:
            path.unlink()

    def _write_table(self) -> Results:
        results = Results(self.folder, {self.folder.resolve(): self.manifest})
        results.write_table()
        self.manifest.finished_rows = results.finished_rows
        self.manifest.save(self.folder)
        return results

    def _warn_if_nothing_froze(self, family: Family, rows: list[dict[str, Any]]) -> None:
        if freezes(family.state.opt_state):
            idle = {row["arm"] for row in rows if row["frozen_fraction"] < _NOTHING_FROZEN}
            for arm in sorted(idle - self._warned):
                warn(
                    f"The masked update of arm {arm!r} freezes practically nothing, so it equals "
                    "the standard one. It needs units that a whole batch drops: use "
                    '--mask_per=batch (per="batch"), a keep below 1, and non-Gaussian noise.'
                )
            self._warned |= idle


@contextlib.contextmanager
def _memory_explained(chunk: Chunk) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not devices.is_out_of_memory(error):
            raise
        runs = chunk.slots
        remedy = f"Run again with --max_parallel={runs // 2}" if runs > 1 else "Use a smaller model"
        raise InputError(
            f"A chunk of {runs} runs ran out of memory. {remedy}; finished runs and checkpoints "
            "are kept."
        ) from error
