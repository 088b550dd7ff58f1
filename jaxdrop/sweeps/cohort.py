"""One chunk's runs in flight: training them, judging them, and saving and restoring them."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxdrop.data.dataset import Dataset
from jaxdrop.results.files import Arrays, flatten, load_rows, save_rows, unflatten
from jaxdrop.results.manifest import Chunk, Point
from jaxdrop.results.run import HISTORY, METRICS
from jaxdrop.sweeps.program import ROWS, Program

DIVERGED_RATIO = 1000


def is_finished(saved: Arrays) -> bool:
    """A chunk's file is a checkpoint until its runs end, when it sheds what only resuming needs."""
    return "initial_loss" not in saved


class Cohort:
    """Host arrays here have one row a run; the padding exists only on the devices."""

    def __init__(
        self, program: Program, chunk: Chunk, points: list[Point], data: Dataset, path: Path
    ) -> None:
        self._program, self._data, self._path = program, data, path
        self.family = program.family
        self.runs = [(points[point], seed) for point, seed in chunk.runs]

        # Which run each slot of the rectangle computes. Padding repeats a neighbour.
        lengths = np.array([len(row) for _, row in chunk.rows])
        source = np.minimum(np.arange(chunk.height), len(lengths) - 1)
        column = np.minimum(np.arange(chunk.width)[None], lengths[source, None] - 1)
        slots = (np.cumsum(lengths) - lengths)[source, None] + column
        self._real = np.unravel_index(np.unique(slots, return_index=True)[1], slots.shape)

        seeds = np.array([seed for _, seed in self.runs], np.uint32)[slots[:, 0]]
        own = [{name: point[name] for name in self.family.traced} for point, _ in self.runs]
        values = jax.tree.map(lambda *column: np.array(column, np.float32)[slots], *own)
        self._inputs = program.place((seeds, values), ROWS)

        self._predictions: Any = None
        if path.exists():
            saved = load_rows(path)
            padded = {name: array[slots] for name, array in saved.items()}
            like = _by_name(program.functions["train"][1][0])
            tree = jax.tree.map(_from_plain, like, unflatten(like, padded))
            sums = tree.pop("sums")
            self._carry = program.place((self.family.state.replace(**tree), sums), ROWS)
            self.step, self._initial_loss = int(saved["step"][0]), saved["initial_loss"]
            self._history = {name: saved[f"history/{name}"] for name in HISTORY}
        else:
            self._carry = program("start", None, *self._inputs, data)
            self.step, self._initial_loss = 0, self.evaluate()["train_loss"]
            kinds = {"epoch": np.int32, "diverged": np.bool_}
            self._history = {
                name: np.empty((len(self.runs), 0), kinds.get(name, np.float32)) for name in HISTORY
            }

    @property
    def alive(self) -> np.ndarray:
        return np.logical_not(self._history["diverged"].any(axis=1))

    @property
    def finished(self) -> bool:
        return self.step == self.family.steps or not self.alive.any()

    def train(self, most: int) -> int:
        """Takes up to `most` steps, but not past the end of the epoch. Returns how many."""
        count = min(most, self.family.steps_per_epoch - self.step % self.family.steps_per_epoch)
        common = (self._data, np.int32(self.step), np.int32(count))
        self._carry, finite = self._program("train", self._carry, *self._inputs, common)
        self._finite = self._to_host(finite)
        self.step += count
        return count

    def end_epoch(self, eval_every: int) -> list[dict[str, Any]]:
        """Evaluates if that is due or a run seems to have diverged. Returns the new rows."""
        epoch = self.step // self.family.steps_per_epoch
        means = {
            k: self._to_host(v) / self.family.steps_per_epoch for k, v in self._carry[1].items()
        }
        due = epoch % eval_every == 0 or epoch == self.family.epochs
        ceiling = DIVERGED_RATIO * self._initial_loss
        # Each run is judged on its own suspicion, so its rows never depend on its neighbours.
        judged = self.alive & (due | ~self._finite | ~(means["loss"] <= ceiling))
        if not judged.any():
            return []
        scores = self.evaluate()
        sound = np.all([self._finite, *map(np.isfinite, scores.values())], axis=0)
        diverged = judged & ~(sound & (scores["train_loss"] <= ceiling))
        recorded = judged & (due | diverged)
        new = {"epoch": recorded * epoch, "diverged": diverged, **means, **scores}
        for name, past in self._history.items():
            column = new.get(name, np.full(len(self.runs), np.nan))
            self._history[name] = np.column_stack([past, column.astype(past.dtype)])
        return [
            self.runs[i][0]
            | {"seed": self.runs[i][1], "epoch": epoch}
            | {"status": "diverged" if diverged[i] else "ok"}
            | {name: float(self._history[name][i, -1]) for name in METRICS}
            for i in np.flatnonzero(recorded)
        ]

    def save(self, *, weights: bool) -> None:
        arrays = {f"history/{name}": values for name, values in self._history.items()}
        if not self.finished:
            arrays |= flatten(jax.tree.map(self._to_host, _by_name(self._carry)))
            arrays["initial_loss"] = self._initial_loss
        else:
            ends = {
                "predictions": self._predictions,
                "params": self._carry[0].params if weights else None,
            }
            for name, array in flatten(jax.tree.map(self._to_host, ends)).items():
                # A diverged run went on with its neighbours, so where it ended means nothing.
                array[~self.alive] = np.nan
                arrays[name] = array
            arrays["step"] = self._history["epoch"].max(axis=1) * self.family.steps_per_epoch
        save_rows(self._path, arrays)

    def evaluate(self) -> Arrays:
        scores, self._predictions = self._program(
            "evaluate", self._carry, *self._inputs, self._data
        )
        return jax.tree.map(self._to_host, scores)

    def _to_host(self, array: jax.Array) -> np.ndarray:
        return np.asarray(jax.random.key_data(array) if _is_key(array) else array)[self._real]


def _by_name(carry: Any) -> dict[str, Any]:
    return {**vars(carry[0]), "sums": carry[1]}


def _is_key(array: Any) -> bool:
    """Some update rules, such as `optax.add_noise`, keep a key in their state."""
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _from_plain(like: Any, array: Any) -> Any:
    if _is_key(like):
        return jax.random.wrap_key_data(array, dtype=like.dtype)
    return array
