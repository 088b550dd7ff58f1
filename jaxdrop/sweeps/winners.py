"""Which trials keep their weights: each seed's best so far. No other can still be chosen."""

from collections.abc import Sequence
from pathlib import Path

from jaxdrop.store.chunk import SavedRun
from jaxdrop.store.history import History, Rank, trial_rank
from jaxdrop.store.points import identity
from jaxdrop.store.results import Results
from jaxdrop.sweeps.plan import Job, Plan


class Winners:
    """The best trial of each search and seed in a folder."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._searches = [identity(point | {"trial": None}) for point in plan.manifest.settings]
        self._best: dict[tuple[str, int], tuple[Rank, SavedRun | None]] = {}
        self._needed = {
            run.path for jobs in plan.jobs.values() for job in jobs for run in job.saved
        }
        self.beaten: list[SavedRun] = []

    def among(self, job: Job, histories: Sequence[History], path: Path) -> list[int]:
        """Enters a finished chunk's runs. Returns the rows that are their seed's best."""
        for row, (point, seed) in enumerate(job.chunk.runs):
            self.enter(point, seed, histories[row], SavedRun(path, row))
        bests = (self._best.get((self._searches[point], seed)) for point, seed in job.chunk.runs)
        return sorted(
            {saved.row for _, saved in filter(None, bests) if saved and saved.path == path}
        )

    def delete_beaten(self) -> None:
        """Once the trials that beat them are saved. One that a longer run goes on from stays."""
        for path in {run.own_file for run in self.beaten} - self._needed:
            path.unlink(missing_ok=True)
        self.beaten.clear()

    def enter(self, point: int, seed: int, history: History, saved: SavedRun | None) -> None:
        spec, manifest = self._plan.spec, self._plan.manifest
        higher_is_better = manifest.metrics[spec.metric]["higher_is_better"]
        rank = trial_rank(
            history, manifest.settings[point], spec.metric, higher_is_better, bool(spec.best_by)
        )
        search = self._searches[point], seed
        best_rank, best_run = self._best.get(search, (None, None))
        if not rank.failed and (best_rank is None or rank <= best_rank or best_run == saved):
            self._best[search] = rank, saved
            self.beaten += [best_run] if best_run and best_run != saved else []


def winners_of(plan: Plan) -> Winners:
    winners = Winners(plan)
    if plan.manifest.chunks:
        for run in Results(plan.folder, {plan.folder: plan.manifest}).runs:
            winners.enter(run.point, run.seed, run.history, run.saved)
    winners.beaten.clear()  # Only what a new trial beats is deleted.
    return winners
