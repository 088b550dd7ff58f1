"""Which trials keep their weights: each seed's best so far. No other can still be chosen."""

from collections.abc import Sequence
from pathlib import Path

from jaxdrop.store.chunk import SavedRun
from jaxdrop.store.history import History, trial_rank
from jaxdrop.store.points import identity
from jaxdrop.store.results import Results
from jaxdrop.sweeps.plan import Job, Plan


class Winners:
    """The best trial of each search and seed in a folder."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._searches = [identity(point | {"trial": None}) for point in plan.manifest.settings]
        self._best: dict[tuple[str, int], tuple[tuple, SavedRun | None]] = {}
        self.beaten: list[SavedRun] = []

    def among(self, job: Job, histories: Sequence[History], path: Path) -> list[int]:
        """Enters a finished chunk's runs. Returns the rows that are their seed's best."""
        for row, (point, seed) in enumerate(job.chunk.runs):
            self.enter(point, seed, histories[row], SavedRun(path, row))
        leaders = (self._best.get((self._searches[point], seed)) for point, seed in job.chunk.runs)
        return sorted(
            {saved.row for _, saved in filter(None, leaders) if saved and saved.path == path}
        )

    def delete_beaten(self) -> None:
        """Once the trials that beat them are saved."""
        while self.beaten:
            self.beaten.pop().own_file.unlink(missing_ok=True)

    def enter(self, point: int, seed: int, history: History, saved: SavedRun | None) -> None:
        spec, manifest = self._plan.spec, self._plan.manifest
        higher_is_better = manifest.metrics[spec.metric]["higher_is_better"]
        rank = trial_rank(
            history, manifest.settings[point], spec.metric, higher_is_better, bool(spec.best_by)
        )
        search = self._searches[point], seed
        leading, leader = self._best.get(search, (None, None))
        if not rank[0] and (leading is None or rank <= leading or leader == saved):
            self._best[search] = rank, saved
            self.beaten += [leader] if leader and leader != saved else []


def winners_of(plan: Plan) -> Winners:
    winners = Winners(plan)
    if plan.manifest.chunks:
        for run in Results(plan.folder, {plan.folder: plan.manifest}).runs:
            winners.enter(run.point, run.seed, run.history, run.saved)
    winners.beaten.clear()  # They may have won under another metric, and nothing replaces them.
    return winners
