"""A chunk while it trains: stepping its runs, scoring them, and saving and restoring them."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdrop.core import trees
from jaxdrop.data.dataset import Dataset
from jaxdrop.store import chunk as chunk_file
from jaxdrop.store.chunk import Chunk, Place
from jaxdrop.store.files import Arrays
from jaxdrop.store.points import Point
from jaxdrop.sweeps import devices
from jaxdrop.sweeps.program import ROWS, Program
from jaxdrop.sweeps.request import raw_examples

DIVERGED_RATIO = 1000


class LiveChunk:
    """Host arrays here have one row a run; the padding exists only on the devices."""

    def __init__(
        self,
        program: Program,
        chunk: Chunk,
        points: list[Point],
        folder: Path,
        data: Dataset | None = None,
        shorter: Sequence[Place] = (),
    ) -> None:
        """Starts from its own checkpoint, else from the `shorter` runs, else from its seeds.

        `data` is the family's, if it is on the devices already.
        """
        self._program, self._path = program, chunk.path(folder)
        self.family, self._request = program.family, program.family.request
        self.runs = [(points[point], seed) for point, seed in chunk.runs]

        # Which run each slot of the rectangle computes. Padding repeats a neighbour.
        lengths = np.array([len(row) for _, row in chunk.rows])
        source = np.minimum(np.arange(chunk.height), len(lengths) - 1)
        column = np.minimum(np.arange(chunk.width)[None], lengths[source, None] - 1)
        self._slots = slots = (np.cumsum(lengths) - lengths)[source, None] + column
        self._real = np.unravel_index(np.unique(slots, return_index=True)[1], slots.shape)

        seeds = np.array([seed for _, seed in self.runs], np.uint32)[slots[:, 0]]
        own = [{name: point[name] for name in self.family.traced} for point, _ in self.runs]
        values = jax.tree.map(lambda *column: np.array(column, np.float32)[slots], *own)
        if self.family.data.folds:
            folds = {
                seed: self._request.data_for(self.family.point, seed) for seed in seeds.tolist()
            }
            data = jax.tree.map(lambda *own: np.stack(own), *map(folds.get, seeds.tolist()))
        self.data = program.place(data or self.family.data, program.data_spec)
        self._inputs = (*program.place((seeds, values), ROWS), self.data)

        self._history: Arrays = {"epoch": np.empty((len(self.runs), 0), np.int32)}
        self._history["diverged"] = self._history["epoch"] > 0
        self._outcome: dict[str, Any] = {}  # Of the latest evaluation, on the devices.
        self._best: Arrays = {}
        self._drawn = None  # The current epoch's order and random words.
        if self._path.exists():
            self._restore([Place(self._path, row) for row in range(len(self.runs))])
        elif shorter:
            self._restore(shorter, chunk.after * self.family.steps_per_epoch)
            self._history["epoch"] *= (
                self._is_due(self._history["epoch"]) | self._history["diverged"]
            )
        else:
            self._carry = jax.tree.unflatten(
                jax.tree.structure(program.carry), self._call("start", None)
            )
            self.step, self._initial_loss = 0, self.evaluate()["train_loss"]
        absent = np.full(self._history["epoch"].shape, np.nan, np.float32)
        self._history = dict.fromkeys(self.family.columns, absent) | self._history

    @property
    def alive(self) -> np.ndarray:
        return np.logical_not(self._history["diverged"].any(axis=1))

    @property
    def finished(self) -> bool:
        return self.step == self.family.steps or not self.alive.any()

    def train(self, most: int) -> int:
        """Takes up to `most` steps, but not past the end of the epoch. Returns how many."""
        count = min(most, self.family.steps_per_epoch - self.step % self.family.steps_per_epoch)
        self._outcome, span = {}, (np.int32(self.step), np.int32(count))
        if self._drawn is None:
            self._drawn = self._call("draw", self._carry, span=span)
        self._carry = jax.block_until_ready(self._call("train", self._carry, self._drawn, span))
        self.step += count
        if self.step % self.family.steps_per_epoch == 0:
            self._drawn = None
        return count

    def evaluate(self) -> Arrays:
        metrics, self._outcome = self._call("evaluate", self._carry)
        return jax.tree.map(self._small, metrics)

    def end_epoch(self) -> list[dict[str, Any]]:
        """Evaluates if that is due or a run seems to have diverged. Returns the new rows."""
        epoch, initial = self.step // self.family.steps_per_epoch, self._initial_loss
        means = {k: self._small(v) / self.family.steps_per_epoch for k, v in self._carry[1].items()}
        due, finite = self._is_due(epoch), self._has_finite_weights()
        ceiling = DIVERGED_RATIO * np.where(initial > 0, initial, 1 - initial)
        # Each run is checked on its own suspicion, so its rows never depend on its neighbours.
        checked = self.alive & (due | ~finite | ~(means["loss"] <= ceiling))
        if not checked.any():
            return []
        scores = self.evaluate()
        losses = [scores[f"{split}_loss"] for split in self.family.data.splits]
        healthy = finite & np.isfinite(losses).all(axis=0) & (losses[0] <= ceiling)
        diverged = checked & ~healthy
        recorded = checked & (due | diverged)
        if self._request.best_by:
            self._keep_if_best(scores, recorded & healthy)
        new = {**means, **scores, "epoch": recorded * epoch, "diverged": diverged}
        for name, past in self._history.items():
            column = new.get(name, np.full(len(self.runs), np.nan))
            self._history[name] = np.column_stack([past, column.astype(past.dtype)])
        return [
            self.runs[i][0]
            | {"seed": self.runs[i][1], "epoch": epoch}
            | {"status": "diverged" if diverged[i] else "ok"}
            | {name: float(self._history[name][i, -1]) for name in self.family.columns}
            for i in np.flatnonzero(recorded)
        ]

    def save(self) -> None:
        state, last = trees.flatten(_by_name(self._carry)), {}
        if self.finished:
            state = state if self._request.save_weights else {}
            last = self._rows(trees.flatten(self._outcome)) | self._examples()
        rows, best = self._rows(state), dict(self._best)
        if self.finished:
            # A diverged run went on with its neighbours, so where it ended means nothing.
            rows, last, best = map(self._blanked, (rows, last, best))
            rows["step"] = self._history["epoch"].max(axis=1) * self.family.steps_per_epoch
        chunk_file.save(
            self._path,
            finished=self.finished,
            history=self._history,  # type: ignore[arg-type]
            initial_loss=self._initial_loss,
            state=rows,
            last=last,
            best=best,  # type: ignore[arg-type]
        )

    def _call(self, name: str, carry: Any, drawn: Any = None, span: Any = None) -> Any:
        return self._program.compiled(name)(carry, *self._inputs, drawn, span)

    def _has_finite_weights(self) -> np.ndarray:
        """A CPU's arrays are the host's too, so there nothing needs compiling for this."""
        weights = jax.tree.leaves(self._carry[0].params)
        if not devices.on_cpu():
            return self._small(jax.jit(_all_finite)(weights))
        shards = zip(*(_shards(w) for w in weights), strict=True)
        return np.concatenate([_all_finite(own, np) for own in shards])[self._real]

    def _is_due(self, epoch: Any) -> Any:
        usual = 1 if self._request.best_by else math.ceil(self.family.epochs / 10)
        return (epoch % (self._request.eval_every or usual) == 0) | (epoch == self.family.epochs)

    def _restore(self, places: Sequence[Place], step: int | None = None) -> None:
        like, leaves = trees.flatten(_by_name(self._program.carry)), {}
        for group, name, array in chunk_file.checkpoint(places):
            if group == "initial_loss":
                self._initial_loss = array
            elif group != "state":
                (self._history if group == "history" else self._best)[name] = array
            elif name in like:
                if name == "step":
                    self.step = step or int(array[0])
                    array = np.full(len(array), self.step, np.int32)
                leaves[name] = self._on_devices(array, like[name])
        for name in like.keys() - leaves.keys():
            if not name.startswith("sums/"):
                raise self.family.changed("optimiser state")
            leaves[name] = self._on_devices(np.full(len(self.runs), np.nan, np.float32), like[name])
        tree = trees.unflatten(_by_name(self._program.carry), leaves)
        sums = tree.pop("sums")
        self._carry = self.family.state.replace(**tree), sums

    def _on_devices(self, rows: np.ndarray, like: Any) -> jax.Array:
        padded = len(rows) < self._slots.size
        array: Any = (
            rows[self._slots] if padded else rows.reshape(*self._slots.shape, *rows.shape[1:])
        )
        if _is_key(like):
            array = jax.random.wrap_key_data(array, dtype=like.dtype)
        if (array.shape, array.dtype) != (like.shape, like.dtype):
            raise self.family.changed("model or optimiser state")
        return jax.block_until_ready(self._program.place(array, ROWS))

    def _keep_if_best(self, scores: Arrays, candidates: np.ndarray) -> None:
        """The first of equal epochs stays, and one whose metric is NaN is the worst."""
        column = f"validation_{self._request.best_by}"
        sign = -1 if self.family.metrics[self._request.metric]["higher_is_better"] else 1
        past = np.fmin.reduce(sign * self._history[column], axis=1, initial=np.inf)
        better = candidates & (sign * scores[column] < past)
        if not (first := not self._best) and not better.any():
            return
        state, now = self._carry[0], self._outcome | {"step": self._carry[0].step}
        if self._request.save_weights:
            now = {"params": state.params, "buffers": state.buffers} | now
        arrays = self._rows(trees.flatten(now))
        # If a resumed sweep saves less than before, what it no longer updates must go.
        self._best = {name: array for name, array in self._best.items() if name in arrays}
        for name, rows in arrays.items():
            if first:
                self._best[name] = np.array(rows)
            for run in np.flatnonzero(better) if name in self._best else ():
                self._best[name][run] = rows[run]

    def _examples(self) -> dict[str, Any]:
        """Which row and group each test example is, where intervals need to know. -1 is padding."""
        data, test = self._request.data, self.family.data.test
        if not data.folds:
            groups = data.test_groups
            return {} if groups is None else {"examples/group": [groups] * len(self.runs)}
        examples, found = raw_examples(data), {}
        tested = {
            seed: examples.rows(data.folds, seed)["test"] for seed in {s for _, s in self.runs}
        }
        for name, ids in {
            "row": np.arange(len(examples.targets)),
            "group": examples.groups,
        }.items():
            if ids is not None and test:
                found[f"examples/{name}"] = [
                    np.append(ids[tested[seed]], [-1] * len(test.x))[: len(test.x)].astype(np.int32)
                    for _, seed in self.runs
                ]
        return found

    def _blanked(self, arrays: dict[str, Any]) -> dict[str, Any]:
        def blank(rows: Any) -> Any:
            if self.alive.all() or rows[0].dtype.kind in "biu":
                return rows
            nothing = np.full_like(rows[0], np.nan)
            return [row if alive else nothing for row, alive in zip(rows, self.alive, strict=True)]

        return {name: blank(rows) for name, rows in arrays.items()}

    def _rows(self, arrays: dict[str, jax.Array]) -> dict[str, Any]:
        """Each run's part of each array, as a view of the one copy that the host gets."""
        found = {}
        for name, array in arrays.items():
            shards = _shards(jax.random.key_data(array) if _is_key(array) else array)
            lines = [line for shard in shards for line in shard]
            found[name] = [lines[i][j] for i, j in zip(*self._real, strict=True)]
        return found

    def _small(self, array: jax.Array) -> np.ndarray:
        return np.asarray(array)[self._real]


def _shards(array: jax.Array) -> list[np.ndarray]:
    ordered = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start or 0)
    return [np.asarray(shard.data) for shard in ordered]


def _all_finite(weights: Sequence[Any], xp: Any = jnp) -> Any:
    """For each slot of the rectangle."""
    each = [xp.isfinite(w).all(axis=tuple(range(2, w.ndim))) for w in weights]
    return xp.stack(each).all(axis=0)


def _by_name(carry: Any) -> dict[str, Any]:
    return {**vars(carry[0]), "sums": carry[1]}


def _is_key(array: Any) -> bool:
    """Some update rules, such as `optax.add_noise`, keep a key in their state."""
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
