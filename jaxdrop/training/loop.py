"""Steps into epochs, and epochs into a run."""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp

from jaxdrop.core.model import Batch, Metrics, Tree
from jaxdrop.core.tasks import default_loss
from jaxdrop.data.dataset import SPLITS, Dataset
from jaxdrop.errors import warn
from jaxdrop.training.draws import Draws, drawer_for, with_stored_draws
from jaxdrop.training.evaluation import evaluate_splits
from jaxdrop.training.fast_paths import ignores_filler, next_weights
from jaxdrop.training.fit import check_forward, trace_forward, with_task
from jaxdrop.training.probes import TAKEN_NAMES, is_column, probed
from jaxdrop.training.step import (
    Recipe,
    TrainState,
    dense_step,
    prepared_step,
    train_step,
    transformed,
)

STEP_METRICS = ("loss", "frozen_fraction")
_BLOCK_SIZES = range(16, 33)
_FEW_EXAMPLES = 16  # With fewer, a batch's statistics spoil its step and the running ones.

Index = int | jax.Array


def train(
    state: TrainState, recipe: Recipe, data: Dataset, *, epochs: int
) -> tuple[TrainState, Metrics]:
    """Trains for `epochs` more epochs, evaluating after each. Apply `jit` and `vmap` yourself.

    The history holds `[epochs]` arrays: each metric on each split that the data has, named like
    `validation_error`; the epoch's mean of `frozen_fraction` and of a step's own metrics; and the
    recipe's probes.
    """
    recipe = with_task(recipe, data)
    if recipe.model.loss is default_loss:  # A loss of one's own may take any outputs.
        check_forward(recipe, trace_forward(recipe.model, state, data), data)
    steps = steps_per_epoch(len(data.train.x), recipe.batch_size)
    zeros = zero_sums(state, recipe, data.train)
    drawer = drawer_for(state, recipe, len(data.train.x))

    def epoch(state: TrainState, _: None) -> tuple[TrainState, Metrics]:
        numbers = state.step + jnp.arange(steps, dtype=jnp.int32)
        draws = drawer(state.key, numbers, len(data.train.x), skipped=state.step % steps)
        state, sums = take_steps(state, zeros, recipe, data.train, draws, 0, steps)
        means = {name: total / steps for name, total in sums.items() if name != "loss"}
        return state, evaluate_splits(state, recipe, data).metrics | means | probed(
            state, recipe, data
        )

    return jax.lax.scan(epoch, state, length=epochs)


def steps_per_epoch(examples: int, batch_size: int | Literal["full"]) -> int:
    return 1 if batch_size == "full" else -(-examples // batch_size)


def take_steps(
    state: TrainState,
    sums: Metrics,
    recipe: Recipe,
    split: Batch,
    draws: Draws,
    start: Index,
    stop: Index,
    offset: Index = 0,
) -> tuple[TrainState, Metrics]:
    """Takes steps `start` to `stop` of the current epoch, and adds their metrics to `sums`.

    Step `i` has row `offset + i` of the `draws`. The bounds may be traced, so that a sweep can
    pause anywhere in one compiled program.
    """
    x, targets = map(jnp.asarray, split)
    transform = with_stored_draws(lambda key, batch: transformed(key, recipe, batch))

    def drawn(i: Index) -> Draws:
        return jax.tree.map(
            lambda rows: jax.lax.dynamic_index_in_dim(rows, offset + i, keepdims=False), draws
        )

    def step(i: Index, carry: Tree, batch: Batch, counted: jax.Array | None = None) -> Tree:
        (state, sums, weights), (_, bits, key) = carry, drawn(i)
        if recipe.step is dense_step:
            batch = batch if key is None else transform(key, batch)
            state, metrics = prepared_step(state, recipe, batch, bits, weights, counted)
        else:
            state, metrics = train_step(state, recipe, batch)
        sums = {name: total + jnp.float32(metrics.get(name, 0)) for name, total in sums.items()}
        return state, sums, next_weights(state, recipe)

    carry = state, sums, next_weights(state, recipe)
    if draws.rows is None:
        return step(0, carry, (x, targets))[:2]

    size = int(recipe.batch_size)
    whole_batches, left = divmod(len(x), size)
    if filled := left and ignores_filler(state, recipe, (x, targets)):
        whole_batches, left = whole_batches + 1, 0

    def examples(rows: Tree) -> Batch:
        return x.at[rows].get(mode="clip"), targets.at[rows].get(mode="clip")

    def whole_step(i: Index, carry: Tree) -> Tree:
        counted = i * size + jnp.arange(size) < len(x) if filled else None
        return step(i, carry, examples(drawn(i).rows), counted)

    def last_step(i: Index, carry: Tree) -> Tree:
        rows: Tree = drawn(i).rows
        if jax.tree.leaves(state.buffers) and left < min(_FEW_EXAMPLES, size / 2):
            # BatchNorm's statistics need more rows, so here the filler counts.
            return step(i, carry, examples(jnp.roll(rows, -left)))
        return step(i, carry, examples(rows[:left]))

    if isinstance(start, int) and isinstance(stop, int):
        carry = jax.lax.fori_loop(start, min(stop, whole_batches), whole_step, carry)
    else:
        last = jnp.minimum(stop, whole_batches)
        carry = _traced_loop(start, last, whole_step, carry, _block_size(whole_batches))
    if left:  # A loop of at most one turn, which, unlike a conditional, updates the state in place.
        carry = jax.lax.fori_loop(whole_batches, stop, last_step, carry)
    return carry[:2]


def _block_size(steps: int) -> int:
    """The one that makes the fewest blocks and steps left over."""
    if steps <= max(_BLOCK_SIZES):
        return steps
    return min(_BLOCK_SIZES, key=lambda size: steps // size + steps % size)


def _traced_loop(start: Index, stop: Index, body: Callable, carry: Tree, block: int) -> Tree:
    """`fori_loop` with traced bounds.

    A GPU waits for the host at each turn of a loop whose length the compiler does not know. So
    there, all but the last few turns are taken in blocks of a known length.
    """
    body = jax.jit(body)  # Traced once for its three uses.

    def in_turns(carry: Tree, start: Index = start) -> Tree:
        return jax.lax.fori_loop(start, stop, body, carry)

    def one_block(number: Index, carry: Tree) -> Tree:
        first = start + number * block
        return jax.lax.fori_loop(0, block, lambda i, carry: body(first + i, carry), carry)

    def in_blocks(carry: Tree) -> Tree:
        blocks = (stop - start) // block
        return in_turns(jax.lax.fori_loop(0, blocks, one_block, carry), start + blocks * block)

    return jax.lax.platform_dependent(carry, cpu=in_turns, default=in_blocks)


def zero_sums(state: TrainState, recipe: Recipe, split: Batch) -> Metrics:
    """A zero for each of the step's metrics that an epoch averages."""
    names = list(STEP_METRICS)
    if recipe.step is not dense_step:
        size = None if recipe.batch_size == "full" else recipe.batch_size
        _, metrics = jax.eval_shape(train_step, state, recipe, (split[0][:size], split[1][:size]))
        names += [k for k, value in metrics.items() if k not in names and _is_recordable(k, value)]
    return dict.fromkeys(names, jnp.zeros((), jnp.float32))


def _is_recordable(name: str, value: Tree) -> bool:
    if is_column(name, value):
        return True
    warn(
        f"The step's metric {name!r} is not recorded. Make it one number, and name it "
        f"unlike {', '.join(TAKEN_NAMES + SPLITS)}."
    )
    return False
