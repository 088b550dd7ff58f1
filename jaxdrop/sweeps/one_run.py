"""One run as three pure functions: `start`, `advance` and `score`. `program.py` vectorises them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxdrop.core.model import Metrics, Tree
from jaxdrop.data.dataset import Dataset
from jaxdrop.store.points import Point
from jaxdrop.training.evaluation import evaluate, evaluate_splits
from jaxdrop.training.loop import steps_per_epoch, train_epoch, zero_sums
from jaxdrop.training.probes import probed
from jaxdrop.training.step import Recipe, TrainState, scored, state_from_root

_INITIAL_ROWS = 1000  # At most, of the training split.


class Given(NamedTuple):
    """What makes a run the one that it is: its seed's key, its float settings and its data."""

    root: Tree
    values: Tree
    data: Tree


class Carry(NamedTuple):
    """What a run hands from one call to the next. `sums` has the current epoch's step metrics."""

    state: Tree
    sums: Tree


class Span(NamedTuple):
    """How far one call of `advance` may go.

    Attributes:
        step, key: The state's own, given again without an axis of points. So `vmap` knows that a
            seed's runs share them, and it gathers their batch and draws their masks only once.
        stop: The step at which to pause.
        ceiling: The mean loss of an epoch above which the run may have diverged. It is infinite
            once the run is marked as diverged, which turns its check off.
    """

    step: Tree
    key: Tree
    stop: Tree
    ceiling: Tree


class Reached(NamedTuple):
    """Where `advance` stopped; whether the weights are finite; and whether to check the run."""

    step: Tree
    finite: Tree
    suspect: Tree


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class OneRun:
    """The three functions, for one kind of recipe.

    Attributes:
        recipe_for: The user's `build`, as a function of the data and the float settings.
        step_metrics: The names of the step's metrics.
        in_blocks: Whether to loop in the way that suits a GPU.
        save_weights, save_predictions: As in `sweep`.
    """

    recipe_for: Callable[[Dataset, Point], Recipe]
    step_metrics: Sequence[str]
    in_blocks: bool
    save_weights: bool
    save_predictions: bool

    def start(self, given: Given) -> tuple[Carry, jax.Array]:
        """The first carry, and the loss from which divergence is measured."""
        recipe = self.recipe_for(given.data, given.values)
        state = state_from_root(given.root, recipe)
        x, targets = given.data.train
        stride = -(-len(x) // _INITIAL_ROWS)
        loss = evaluate(state, recipe, (x[::stride], targets[::stride]))["loss"]
        return Carry(state, zero_sums(self.step_metrics)), loss

    def advance(self, carry: Carry, given: Given, span: Span) -> tuple[Carry, Reached]:
        """Trains until `span.stop`, or until an epoch ends in which some run may have diverged."""
        recipe, split = self.recipe_for(given.data, given.values), given.data.train
        steps, root = steps_per_epoch(len(split.x), recipe.batch_size), given.root

        def goes_on(so_far: tuple[Carry, Reached]) -> jax.Array:
            _, reached = so_far
            return (reached.step < span.stop) & ~in_any_run(reached.suspect)

        def epoch(so_far: tuple[Carry, Reached]) -> tuple[Carry, Reached]:
            """One epoch, or the part of one that lies within the span."""
            (state, sums), (step, _, _) = so_far
            first = step % steps
            count = jnp.minimum(steps - first, span.stop - step)
            sums = jax.tree.map(lambda total: jnp.where(first == 0, 0, total), sums)
            state = state.replace(step=step)
            state, sums = train_epoch(
                state, sums, recipe, split, root, first, first + count, in_blocks=self.in_blocks
            )
            finite = _is_finite(state)
            is_healthy = finite & (sums["loss"] / steps <= span.ceiling)
            suspect = ~is_healthy & (span.ceiling < jnp.inf)
            return Carry(state, sums), Reached(step + count, finite, suspect)

        carry = carry._replace(state=carry.state.replace(step=span.step, key=span.key))
        begun = Reached(span.step, jnp.bool(True), jnp.bool(False))
        return jax.lax.while_loop(goes_on, epoch, (carry, begun))

    def score(self, carry: Carry, given: Given) -> tuple[Metrics, Tree]:
        """The metrics and probes; and what the run saves beside its state, if it ends here."""
        state, recipe = carry.state, self.recipe_for(given.data, given.values)
        metrics, scores, predictions = evaluate_splits(state, recipe, given.data)
        outcome = {"scores": scores, "predictions": predictions if self.save_predictions else None}
        params, buffers = scored(state, recipe)
        if self.save_weights and params is not state.params:
            outcome |= {"params": params, "buffers": buffers}
        return metrics | probed(state, recipe, given.data), outcome


def _is_finite(state: TrainState) -> jax.Array:
    sums = [weights.sum(dtype=jnp.float32) for weights in jax.tree.leaves(state.params)]
    return jnp.isfinite(sum(sums, jnp.float32(0)))


@jax.custom_batching.custom_vmap
def in_any_run(flag: jax.Array) -> jax.Array:
    """For one run, the flag itself. Under `vmap` it is one flag for all, true if any run's is.

    So all the runs leave a loop together, and `vmap` need not keep each one's own count of turns.
    """
    return flag


@in_any_run.def_vmap
def _in_any_of_these_runs(size: int, is_batched: list, flags: jax.Array) -> tuple[jax.Array, bool]:
    return in_any_run(flags.any()), False
