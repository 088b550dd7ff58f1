"""All that training writes to one data set's folder."""

import threading
import time

from jaxdrop.core.masked import freezes
from jaxdrop.errors import warn
from jaxdrop.store import chunk as chunk_file
from jaxdrop.store import fitted, sources
from jaxdrop.store.files import each_array, save_rows
from jaxdrop.store.folder import write_flags
from jaxdrop.store.manifest import save_manifest
from jaxdrop.store.points import Row
from jaxdrop.store.stored import StoredRuns
from jaxdrop.sweeps.family import Family
from jaxdrop.sweeps.jobs import Job
from jaxdrop.sweeps.plan import Plan
from jaxdrop.sweeps.trainer import Trainer
from jaxdrop.sweeps.winners import Winners

_NOTHING_FROZEN = 1e-3


class Writer:
    """Several workers may call `save` and `warn_of_idle_masks` at once.

    Attributes:
        failure: Why no further chunk of this data set starts.
        is_behind: Whether chunks may hold rows that `results.csv` lacks.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan, self.is_behind = plan, False
        self.failure: Exception | None = None
        self._lock = threading.Lock()
        self._winners: Winners | None = None
        self._warned: set[str] = set()

    def begin(self) -> None:
        plan = self.plan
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

    def enter(self, jobs: list[Job]) -> None:
        """Enters new chunks in the manifest. The pieces of a wider one get its checkpoint first."""
        spec, folder, manifest = self.plan.spec, self.plan.folder, self.plan.manifest
        if spec.trials and spec.save_weights and not self._winners:
            self._winners = Winners(spec, folder, manifest)
        self.is_behind = True
        new = [job for job in jobs if job.chunk is not job.entered]
        wider = {job.entered.path(folder): job.entered for job in new if job.entered}
        for job in (job for job in new if job.saved and job.saved[0].path in wider):
            path, rows = job.chunk.path(folder), [run.row for run in job.saved]
            save_rows(path, dict(each_array(job.saved[0].path, rows=rows)))
            job.saved[:] = [chunk_file.SavedRun(path, row) for row in range(len(rows))]
        kept = [chunk for chunk in manifest.chunks if chunk not in wider.values()]
        manifest.chunks = kept + [job.chunk for job in new]
        save_manifest(folder, manifest)
        for path in wider:
            path.unlink(missing_ok=True)

    def save(self, trainer: Trainer) -> float:
        """Returns the seconds that it took. In a search, only the best trials keep weights."""
        with self._lock:
            began, chunk = time.monotonic(), trainer.job.chunk
            with_weights = None
            if self._winners and trainer.finished:
                with_weights = self._winners.among(chunk, chunk_file.by_run(trainer.history))
            try:
                trainer.save(chunk.path(self.plan.folder), with_weights)
            except BaseException:
                self._winners = None  # They count runs that are not on disk, so delete nothing.
                raise
            if self._winners:
                self._winners.delete_beaten()
            return time.monotonic() - began

    def write_table(self) -> None:
        folder, manifest = self.plan.folder, self.plan.manifest
        stored = StoredRuns(folder, {folder: manifest})
        stored.write_table()
        manifest.finished_rows = stored.finished_rows
        save_manifest(folder, manifest)
        self.is_behind, self._winners = False, None
        self.plan.spec.splits.forget()

    def warn_of_idle_masks(self, family: Family, rows: list[Row]) -> None:
        if not freezes(family.carry.state.opt_state):
            return
        # Some of a search's trials are meant to drop next to nothing, so one that freezes will do.
        freezing = {row["arm"] for row in rows if not row["frozen_fraction"] < _NOTHING_FROZEN}
        with self._lock:
            for arm in sorted({row["arm"] for row in rows} - freezing - self._warned):
                self._warned.add(arm)
                warn(
                    f"The masked update of arm {arm!r} freezes practically nothing, so it equals "
                    "the standard one. It needs units that a whole batch drops: use "
                    '--mask_per=batch (per="batch"), a keep below 1, and non-Gaussian noise.'
                )
