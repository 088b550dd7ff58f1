"""A chunk while it trains: stepping its runs, scoring them, and saving and restoring them."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from jaxdrop.core import streams, trees
from jaxdrop.core.model import Tree
from jaxdrop.store import chunk as chunk_file
from jaxdrop.store.chunk import RunArrays
from jaxdrop.store.files import Arrays
from jaxdrop.store.points import Row
from jaxdrop.store.run import best_position
from jaxdrop.sweeps.jobs import Job
from jaxdrop.sweeps.joining import changed_build
from jaxdrop.sweeps.one_run import Carry, Given, Reached, Span
from jaxdrop.sweeps.program import Per, Program
from jaxdrop.sweeps.slots import Slots, is_key, slots_of

DIVERGED_RATIO = 1000


@dataclasses.dataclass(kw_only=True)
class Trainer:
    """`start` makes one.

    Attributes:
        history: `[runs, evaluations]` arrays. Epoch 0 marks an evaluation that a run lacks.
        best: With `select="best"`, what each run saves of its best epoch so far.
        outcome: What the runs would save of the latest evaluation, on the devices.
        reached: What the latest call of `train` found.
    """

    job: Job
    program: Program
    slots: Slots
    given: Given
    carry: Carry
    history: Arrays
    initial_loss: np.ndarray
    step: int = 0
    best: Arrays = dataclasses.field(default_factory=dict)
    outcome: Tree = None
    reached: Reached | None = None

    @property
    def alive(self) -> np.ndarray:
        return np.logical_not(self.history["diverged"].any(axis=1))

    @property
    def finished(self) -> bool:
        return self.step == self.job.family.steps or not self.alive.any()

    @property
    def between_epochs(self) -> bool:
        return self.step % self.job.family.steps_per_epoch == 0

    def train(self, most: int) -> int:
        """Takes up to `most` steps, and returns how many.

        It stops where an evaluation is due, and after an epoch in which a run may have diverged.
        """
        family, program = self.job.family, self.program
        # Several devices could stop at different epochs, so with those a call ends at each.
        epochs = program.spec.epochs_between_evaluations(family.epochs)
        pause = family.steps_per_epoch * (epochs if program.mesh.size == 1 else 1)
        stop = min(self.step + most, (self.step // pause + 1) * pause, family.steps)
        ceiling = np.where(self.alive, _ceiling_for(self.initial_loss), np.inf)
        span = Span(
            step=np.int32(self.step),
            key=np.asarray(self.carry.state.key)[:, 0].copy(),
            stop=np.int32(stop),
            ceiling=self.slots.spread(ceiling),
        )
        self.outcome, before = None, self.step
        self.carry, reached = program.compiled("advance")(self.carry, self.given, span)
        self.reached = Reached(*map(self.slots.gather, reached))
        self.step = int(self.reached.step[0])
        return self.step - before

    def evaluate(self) -> Arrays:
        metrics, self.outcome = self.program.compiled("score")(self.carry, self.given)
        return jax.tree.map(self.slots.gather, metrics)

    def end_epoch(self) -> list[Row]:
        """Evaluates if that is due or a run seems to have diverged. Returns the new rows."""
        assert self.reached
        family, (_, finite, suspect) = self.job.family, self.reached
        epoch = self.step // family.steps_per_epoch
        due = _is_due(self.program, np.asarray(epoch))
        # Each run is checked on its own suspicion, so its rows never depend on its neighbours.
        checked = self.alive & (due | suspect)
        if not checked.any():
            return []
        means = {
            k: self.slots.gather(v) / family.steps_per_epoch for k, v in self.carry.sums.items()
        }
        ceiling = _ceiling_for(self.initial_loss)
        scores = self.evaluate()
        losses = [scores[f"{split}_loss"] for split in self.program.spec.splits.info.sizes]
        healthy = finite & np.isfinite(losses).all(axis=0) & (scores["train_loss"] <= ceiling)
        diverged = checked & ~healthy
        recorded = checked & (due | diverged)
        new = means | scores | {"epoch": np.where(recorded, epoch, 0), "diverged": diverged}
        for name, past in self.history.items():
            column = new.get(name, np.full(len(past), np.nan))
            self.history[name] = np.column_stack([past, column.astype(past.dtype)])
        if metric := self.program.spec.best_by:
            self._keep_if_best(metric, recorded & healthy)
        return [
            self.job.settings[run]
            | {"seed": seed, "epoch": epoch, "status": "diverged" if diverged[run] else "ok"}
            | {name: float(self.history[name][run, -1]) for name in family.columns}
            for run, seed in enumerate(self.job.chunk.seeds)
            if recorded[run]
        ]

    def save(self, path: Path, with_weights: Sequence[int] | None) -> None:
        """`with_weights` are the runs that keep their weights, if not all do."""
        spec, finished = self.program.spec, self.finished
        state = self._rows(_by_name(self.carry)) if spec.save_weights or not finished else {}
        last: RunArrays = {}
        best: RunArrays = dict(self.best)
        if finished:
            ids = {seed: spec.splits.test_ids(seed) for seed, _ in self.job.chunk.rows}
            last = self._rows(self.outcome)
            for name in next(iter(ids.values())):
                last[f"examples/{name}"] = [ids[seed][name] for seed in self.job.chunk.seeds]
            state, last, best = map(self._without_diverged, (state, last, best))
            state["step"] = self.history["epoch"].max(axis=1) * self.job.family.steps_per_epoch
        chunk_file.save(
            path,
            finished=finished,
            history=self.history,
            initial_loss=self.initial_loss,
            state=state,
            last=last,
            best=best,
            with_weights=with_weights,
        )

    def _keep_if_best(self, metric: str, candidates: np.ndarray) -> None:
        values = self.history[f"validation_{metric}"]
        position = best_position(values, self.job.family.metrics[metric]["higher_is_better"])
        improved = np.flatnonzero(candidates & (position == values.shape[1] - 1))
        if self.best and not len(improved):
            return
        state = self.carry.state
        weights = {"params": state.params, "buffers": state.buffers}
        saved = weights if self.program.spec.save_weights else {}
        now = self._rows(saved | self.outcome | {"step": state.step})
        self.best = self.best or {name: np.array(rows) for name, rows in now.items()}
        # If a resumed sweep saves less than before, what it no longer updates must go.
        self.best = {name: array for name, array in self.best.items() if name in now}
        for name, array in self.best.items():
            for run in improved:
                array[run] = now[name][run]

    def _without_diverged(self, arrays: RunArrays) -> RunArrays:
        """A diverged run went on with its neighbours, so where it ended means nothing."""

        def blanked(rows: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
            if self.alive.all() or rows[0].dtype.kind in "biu":
                return rows
            nothing = np.full_like(rows[0], np.nan)
            return [row if alive else nothing for row, alive in zip(rows, self.alive, strict=True)]

        return {name: blanked(rows) for name, rows in arrays.items()}

    def _rows(self, tree: Tree) -> RunArrays:
        return {name: self.slots.views(array) for name, array in trees.flatten(tree).items()}


def shared_data(program: Program) -> Tree:
    """On the devices, for all chunks. None if each seed has data of its own."""
    splits, train_size = program.spec.splits, program.family.point.get("train_size")
    return None if splits.by_seed else program.place(splits.for_training(1, train_size), Per.CHUNK)


def _data_of_seeds(program: Program, seeds: Sequence[int]) -> Tree:
    """On the devices. `seeds` are those of a chunk's rows."""
    splits, train_size = program.spec.splits, program.family.point.get("train_size")
    shapes, structure = jax.tree.flatten(program.family.given.data)
    height = program.chunk.height
    stacks = [np.empty((height, *leaf.shape), leaf.dtype) for leaf in shapes]
    of_rows = np.pad(seeds, (0, height - len(seeds)), mode="edge")
    for seed in set(seeds):
        leaves = jax.tree.leaves(splits.for_training(seed, train_size))
        for stack, leaf in zip(stacks, leaves, strict=True):
            stack[of_rows == seed] = leaf
    return program.place(jax.tree.unflatten(structure, stacks), Per.SEED)


def start_or_resume(job: Job, program: Program, data: Tree) -> Trainer:
    """From the job's saved runs, or else from its seeds. `data` is that of `shared_data`."""
    slots, runs = slots_of(job.chunk), len(job.settings)
    if data is None:
        data = _data_of_seeds(program, [seed for seed, _ in job.chunk.rows])

    def placed(per: Per, of_runs: np.ndarray) -> jax.Array:
        of_slots = slots.spread(of_runs)
        return program.place(of_slots if per is Per.RUN else of_slots[:, 0], per)

    columns = jax.tree.map(lambda *column: np.array(column, np.float32), *job.values)
    values = {
        name: jax.tree.map(functools.partial(placed, per), columns[name])
        for name, per in program.given_per.values.items()
    }
    roots = np.stack([_root_of(seed) for seed in job.chunk.seeds])
    given = Given(placed(Per.SEED, roots), values, data)
    if job.saved:
        trainer = _restored(job, program, slots, given)
    else:
        carry, initial_loss = program.compiled("start")(given)
        trainer = Trainer(
            job=job,
            program=program,
            slots=slots,
            given=given,
            carry=carry,
            history={"epoch": np.empty((runs, 0), np.int32), "diverged": np.empty((runs, 0), bool)},
            initial_loss=slots.gather(initial_loss),
        )
    absent = np.full(trainer.history["epoch"].shape, np.nan, np.float32)
    trainer.history = dict.fromkeys(job.family.columns, absent) | trainer.history
    return trainer


@functools.lru_cache(maxsize=1024)
def _root_of(seed: int) -> np.ndarray:
    return np.asarray(jax.jit(streams.seed_root)(np.uint32(seed)))


def _restored(job: Job, program: Program, slots: Slots, given: Given) -> Trainer:
    family, runs = job.family, len(job.settings)
    like = trees.flatten(_by_name(family.carry))

    def on_devices(name: str, rows: np.ndarray) -> jax.Array:
        array: Tree = slots.spread(rows)
        if is_key(like[name]):
            array = jax.random.wrap_key_data(array, dtype=like[name].dtype)
        if (array.shape[2:], array.dtype) != (like[name].shape, like[name].dtype):
            raise changed_build(program.spec, family.point["arm"], "model or optimiser state")
        return jax.block_until_ready(program.place(array, Per.RUN))

    saved: dict[str, Tree] = {"state": {}, "history": {}, "best": {}, "initial_loss": {}}
    for group, name, rows in chunk_file.checkpoint(job.saved):
        saved[group][name] = on_devices(name, rows) if group == "state" and name in like else rows
    # A shorter run that diverged stopped at another step.
    state = saved["state"] | {"step": on_devices("step", np.full(runs, job.step, np.int32))}
    if like.keys() - state.keys():
        raise changed_build(program.spec, family.point["arm"], "optimiser state")
    fields = trees.unflatten(_by_name(family.carry), state)
    sums = fields.pop("sums")
    return Trainer(
        job=job,
        program=program,
        slots=slots,
        given=given,
        carry=Carry(family.carry.state.replace(**fields), sums),
        history=_without_extra_evaluations(saved["history"], program, job),
        initial_loss=saved["initial_loss"]["initial_loss"],
        step=job.step,
        best=saved["best"],
    )


def _without_extra_evaluations(history: Arrays, program: Program, job: Job) -> Arrays:
    """Forgets those of a shorter run that the longer one would not have made."""
    if not job.lengthens:
        return history
    kept = _is_due(program, history["epoch"]) | history["diverged"]
    return history | {"epoch": np.where(kept, history["epoch"], 0)}


def _ceiling_for(initial_loss: np.ndarray) -> np.ndarray:
    """The finite loss above which a run has diverged. A user's loss may start at or below zero."""
    with np.errstate(over="ignore"):
        ceiling = DIVERGED_RATIO * np.where(initial_loss > 0, initial_loss, 1 - initial_loss)
    return np.nan_to_num(ceiling.astype(np.float32), nan=-np.inf)


def _is_due(program: Program, epoch: np.ndarray) -> np.ndarray:
    last = program.family.epochs
    return (epoch % program.spec.epochs_between_evaluations(last) == 0) | (epoch == last)


def _by_name(carry: Carry) -> dict[str, Tree]:
    """As a chunk's file names it."""
    return {**vars(carry.state), "sums": carry.sums}
