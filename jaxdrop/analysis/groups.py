"""The table's runs in groups that compete fairly: on the same seeds, and with the same budget."""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import pandas as pd

from jaxdrop.analysis.criterion import Criterion
from jaxdrop.analysis.selection import ranks, select, subset_weights
from jaxdrop.analysis.statistics import Estimate, summarize
from jaxdrop.errors import InputError
from jaxdrop.store.points import Point, digest, identity, independent_axes, label_of
from jaxdrop.store.ranges import by_layer, drawn, ranges_in
from jaxdrop.store.run import Run

Key = TypeVar("Key")


class TestScore(NamedTuple):
    """One seed's. Runs without a score, which make up the share `lost` of it, count as `guess`."""

    value: float
    lost: float
    guess: float


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Group:
    """One row of a report: the runs of one cell, of which one is chosen for each seed.

    Attributes:
        table: The rows of the candidates that compete, with all their trials.
        budget: How many of a search's trials each seed chooses from; 0 without a search.
        cell: Its values on the axes of its arm that are not tuned.
        label: Its arm and cell, for people.
        tune: The axes that are chosen on validation data.
        set_aside: The candidates that have too few seeds to compete, and how many they have.
        chosen_only: Whether it is from a record that lacks the trials that were not chosen.
        subset: If not 0, its test scores are the means over all subsets of so many trials.
    """

    table: pd.DataFrame
    criterion: Criterion
    budget: int
    cell: Point
    label: str
    tune: Sequence[str]
    set_aside: Sequence[tuple[Point, int]] = ()
    chosen_only: bool = False
    subset: int = 0

    @functools.cached_property
    def tried(self) -> pd.DataFrame:
        return self.table[self.table["trial"] <= (self.budget or 1)]

    @functools.cached_property
    def chosen(self) -> pd.DataFrame:
        tried = self.tried
        if not (self.budget or self.rivals[1:]):
            return tried
        finished = tried.loc[tried["status"] == "ok", "run"]
        column = f"validation_{self.criterion.metric}"
        if len(finished) and all(math.isnan(self.criterion.value(r, column)) for r in finished):
            raise InputError(
                f"No run of arm {self.arm!r} has a validation {self.criterion.name}, so that "
                "cannot choose among its settings. Use another metric."
            )
        return select(tried)

    @functools.cached_property
    def runs(self) -> list[Run]:
        """The chosen ones, by seed."""
        return self.chosen["run"].tolist()

    @functools.cached_property
    def rivals(self) -> list[Point]:
        """The points that compete. In a search, they have the ranges."""
        return self.table.drop_duplicates("candidate")["point"].tolist()

    @functools.cached_property
    def point(self) -> Point:
        """The rival that most seeds chose."""
        if not self.rivals[1:]:
            return self.rivals[0]
        votes = self.chosen.groupby("candidate", sort=False)["point"].transform("size")
        return self.chosen["point"].iloc[votes.argmax()]

    @property
    def arm(self) -> str:
        return self.rivals[0]["arm"]

    @functools.cached_property
    def source(self) -> str:
        """One of "trained", "recorded" and "reference", even if more seeds have trained."""
        sources = {run.source for run in self.table["run"]} - {"trained"}
        return sources.pop() if sources else "trained"

    @property
    def is_the_users(self) -> bool:
        """Whether it has a trick or a model from a user's file."""
        return any(".py:" in str(self.point.get(name)) for name in ("trick", "model"))

    @functools.cached_property
    def chosen_values(self) -> dict[str, list[float]]:
        """For each searched setting, what each finished seed chose."""
        finished = [run for run in self.runs if run.status == "ok"]
        # A recorded run's settings still have their ranges.
        chosen = [by_layer(drawn(run.settings, run.seed)) for run in finished]
        chosen = [{k: v for k, v in settings.items() if v is not None} for settings in chosen]
        values = {}
        for name, searched in ranges_in(self.point).items():
            low, high = searched["between"]
            # A seed may have chosen a rival that has a value here in place of the range.
            values[name] = [s[name] for s in chosen if low <= s.get(name, math.nan) <= high]
        return values

    @property
    def tuned(self) -> Point:
        return {name: self.point.get(name) for name in self.tune}

    @property
    def flops(self) -> float:
        """The arithmetic of one run, or NaN if its folder does not say."""
        return self.runs[0].manifest.flops.get(digest(self.point), math.nan)

    @property
    def settings_tried(self) -> int:
        """By each seed."""
        return sum(self.budget if ranges_in(point) else 1 for point in self.rivals)

    @property
    def ended_seeds(self) -> set[int]:
        return {run.seed for run in self.runs if run.status != "unfinished"}

    @functools.cached_property
    def lost_seeds(self) -> set[int]:
        """Those whose chosen run diverged, or ended without a finite test score."""
        column = f"test_{self.criterion.metric}"
        tested = (run for run in self.runs if "test" in run.manifest.data.sizes)
        blank = {run.seed for run in tested if not math.isfinite(self.criterion.value(run, column))}
        diverged = {run.seed for run in self.runs if run.status == "diverged"}
        return (blank & self.ended_seeds) | diverged

    @property
    def share_diverged(self) -> float:
        """Of all its trials."""
        return math.nan if self.chosen_only else float((self.tried["status"] == "diverged").mean())

    def after(self, trials: int) -> "Group":
        """What to expect if each seed had had only so many of its trials, drawn at random."""
        if trials >= self.budget:
            return self
        fewer = dataclasses.replace(self, subset=trials)
        for name in ("tried", "chosen", "runs", "rivals", "point", "lost_seeds", "_ranked_scores"):
            vars(fewer)[name] = getattr(self, name)  # They are the same, and slow to work out.
        return fewer

    @functools.cached_property
    def test_scores(self) -> dict[int, TestScore]:
        """For each seed that has ended."""
        column, scores = f"test_{self.criterion.metric}", {}
        for run in (run for run in self.runs if run.status != "unfinished"):
            if self.subset:
                values = self._ranked_scores[run.seed]
                weights = subset_weights(len(values), min(self.subset, len(values)))
            else:
                values, weights = np.array([self.criterion.value(run, column)]), np.ones(1)
            guess, is_lost = self.criterion.guess(run, column), ~np.isfinite(values)
            mean = np.where(is_lost, guess, values)[weights > 0] @ weights[weights > 0]
            if math.isfinite(mean):
                scores[run.seed] = TestScore(float(mean), float(weights[is_lost].sum()), guess)
        return scores

    @functools.cached_property
    def _ranked_scores(self) -> dict[int, np.ndarray]:
        """Each seed's test scores, one for each of its trials, from the best on validation data."""
        column = f"test_{self.criterion.metric}"
        by_seed: dict[int, dict[int, float]] = {}
        for run in self.tried["run"].to_numpy()[np.argsort(ranks(self.tried))]:
            of_seed = by_seed.setdefault(run.seed, {})
            of_seed.setdefault(run.settings["trial"], self.criterion.value(run, column))
        return {seed: np.array([*scores.values()]) for seed, scores in by_seed.items()}

    def at_budget(self, budget: int) -> "Group":
        """Had each seed stopped its search there. Past its budget, only ended trials count."""
        if self.budget in (0, budget):
            return self
        counts = (self.table["trial"] <= self.budget) | (self.table["status"] != "unfinished")
        return dataclasses.replace(self, table=self.table[counts], budget=budget)

    def count(self, status: str) -> int:
        return sum(run.status == status for run in self.runs)

    def final(self, column: str) -> dict[int, float]:
        """Each seed's value at the epoch that counts, where it has one."""
        values = {run.seed: self.criterion.score(run, column) for run in self.runs}
        return {seed: value for seed, value in values.items() if math.isfinite(value)}

    def estimate(self, column: str) -> Estimate | None:
        return summarize(values) if (values := self.final(column)) else None

    def on(self, split: str) -> Estimate | None:
        """The estimate of the study's metric."""
        return self.estimate(f"{split}_{self.criterion.metric}")

    def rank(self, seeds: Collection[int] | None = None) -> tuple[float, float]:
        """Its mean scores on validation data, over these seeds. Less is better."""
        rows = self.chosen[self.chosen["seed"].isin(self.ended_seeds if seeds is None else seeds)]
        cost = rows["cost"].mean()
        return (rows["lost"].mean(), cost) if math.isfinite(cost) else (math.inf, math.inf)


def best_at_each(
    table: pd.DataFrame, names: Sequence[str], criterion: Criterion, tune: Sequence[str] = ()
) -> list[Group]:
    """For one arm's rows, a group at each combination of these settings' values."""
    candidates = table.drop_duplicates("candidate").set_index("candidate")["point"]
    cells = candidates.map(lambda point: identity([point.get(name) for name in names]))
    table = table.assign(cell=table["candidate"].map(cells).factorize()[0])
    by_cell = [rows for _, rows in table.groupby("cell")]
    values = [{name: rows["point"].iloc[0].get(name) for name in names} for rows in by_cell]
    shown, groups = independent_axes(values), []
    for rows, cell in zip(by_cell, values, strict=True):
        competing, set_aside = _fairly(rows)
        groups.append(
            Group(
                table=competing,
                criterion=criterion,
                budget=_budget_reached(competing),
                cell=cell,
                label=label_of(rows["arm"].iloc[0], {name: cell[name] for name in shown}),
                tune=tune,
                set_aside=[(candidates[number], seeds) for number, seeds in set_aside.items()],
            )
        )
    return groups


def comparable(seeds: Mapping[Key, set[int]]) -> tuple[list[Key], set[int]]:
    """Those that share enough seeds to be ranked on them, and those seeds.

    Enough is half of what the fullest has, and two if that has two. One lucky seed must not win.
    """
    fullest_first = sorted(seeds, key=lambda key: -len(seeds[key]))
    shared, kept = seeds[fullest_first[0]], set[Key]()
    enough = max(len(shared) / 2, min(len(shared), 2))
    for key in fullest_first:
        if len(shared & seeds[key]) >= enough:
            shared, kept = shared & seeds[key], kept | {key}
    return [key for key in seeds if key in kept], shared


def _fairly(rows: pd.DataFrame) -> tuple[pd.DataFrame, dict[int, int]]:
    """The rows of the candidates that can be ranked, and how many seeds each other one has."""
    seeds: dict[int, set[int]] = {number: set() for number in rows["candidate"]}
    for number, seed, trial, status in rows[["candidate", "seed", "trial", "status"]].to_numpy():
        if trial == 1 and status != "unfinished":
            seeds[number].add(seed)
    kept, shared = comparable(seeds)
    rows = rows[rows["candidate"].isin(kept)]
    if len(kept) > 1:  # Seeds that choose together count only where every rival has them.
        unshared = ~rows["seed"].isin(shared) & (rows["chooser"] != rows["seed"])
        rows = rows.assign(lost=rows["lost"].mask(unshared), cost=rows["cost"].mask(unshared))
    return rows, {n: len(seeds[n]) for n in seeds.keys() - set(kept) if seeds[n]}


def _budget_reached(rows: pd.DataFrame) -> int:
    """How many trials, from the first, have ended in every search for every seed that has begun."""
    budgets = []
    for _, search in rows.groupby("candidate"):
        if ranges_in(search["point"].iloc[0]):
            ended = search.loc[search["status"] != "unfinished", ["seed", "trial"]].to_numpy()
            begun = ended[ended[:, 1] == 1, 0]
            counts = np.bincount(ended[np.isin(ended[:, 0], begun), 1])
            whole = np.cumprod(counts[1:] == len(begun)).sum()
            budgets.append(int(whole or search["trial"].max()))
    return min(budgets, default=0)
