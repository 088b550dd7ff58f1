"""Steps into epochs, and epochs into a run."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from jaxdrop.core import streams
from jaxdrop.core.model import Batch, Metrics, Tree
from jaxdrop.core.tasks import default_loss
from jaxdrop.data.dataset import SPLITS, Dataset
from jaxdrop.errors import warn
from jaxdrop.training.evaluation import evaluate_splits
from jaxdrop.training.fast_paths import ignores_filler, mask_bits, next_weights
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


class EpochDraws(NamedTuple):
    """An epoch's order of examples, and what its steps can draw in advance. Either may be None."""

    order: jax.Array | None
    bits: jax.Array | None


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

    def epoch(state: TrainState, _: None) -> tuple[TrainState, Metrics]:
        draws = epoch_draws(state, recipe, len(data.train.x))
        state, sums = take_steps(state, zeros, recipe, data.train, draws, 0, steps)
        means = {name: total / steps for name, total in sums.items() if name != "loss"}
        return state, evaluate_splits(state, recipe, data).metrics | means | probed(
            state, recipe, data
        )

    return jax.lax.scan(epoch, state, length=epochs)


def steps_per_epoch(examples: int, batch_size: int | Literal["full"]) -> int:
    return 1 if batch_size == "full" else -(-examples // batch_size)


def epoch_draws(state: TrainState, recipe: Recipe, examples: int) -> EpochDraws:
    """For the epoch that starts at the state's step. Philox compiles slowly, so it runs once."""
    steps, order = steps_per_epoch(examples, recipe.batch_size), None
    if steps > 1:
        key = streams.stream(state.key, streams.ORDER, state.step // steps)
        order = streams.permutations(key, 1, examples)[0]
    return EpochDraws(order, mask_bits(state, recipe, steps))


def take_steps(
    state: TrainState,
    sums: Metrics,
    recipe: Recipe,
    split: Batch,
    draws: EpochDraws,
    start: Index,
    stop: Index,
) -> tuple[TrainState, Metrics]:
    """Takes steps `start` to `stop` of the current epoch, and adds their metrics to `sums`.

    The bounds may be traced, so that a sweep can pause anywhere in one compiled program.
    """
    x, targets = map(jnp.asarray, split)

    def step(i: Index, carry: Tree, batch: Batch, counted: jax.Array | None = None) -> Tree:
        state, sums, weights = carry
        if recipe.step is dense_step:
            bits = None if draws.bits is None else draws.bits[i]
            batch = transformed(state, recipe, batch)
            state, metrics = prepared_step(state, recipe, batch, bits, weights, counted)
        else:
            state, metrics = train_step(state, recipe, batch)
        sums = {name: total + jnp.float32(metrics.get(name, 0)) for name, total in sums.items()}
        return state, sums, next_weights(state, recipe)

    carry = state, sums, next_weights(state, recipe)
    if draws.order is None:
        return step(0, carry, (x, targets))[:2]

    size = int(recipe.batch_size)
    filler = -len(x) % size if ignores_filler(state, recipe) else 0
    order = jnp.pad(draws.order, (0, filler)) if filler else draws.order
    whole_batches = len(order) // size

    def examples(rows: jax.Array) -> Batch:
        return x.at[rows].get(mode="clip"), targets.at[rows].get(mode="clip")

    def whole_step(i: Index, carry: Tree) -> Tree:
        counted = i * size + jnp.arange(size) < len(x) if filler else None
        rows = jax.lax.dynamic_slice_in_dim(order, i * size, size)
        return step(i, carry, examples(rows), counted)

    if isinstance(start, int) and isinstance(stop, int):
        carry = jax.lax.fori_loop(start, min(stop, whole_batches), whole_step, carry)
    else:
        last = jnp.minimum(stop, whole_batches)
        carry = _traced_loop(start, last, whole_step, carry, _block_size(whole_batches))
    if whole_batches * size < len(x):
        # The examples left over make one smaller batch: a loop of at most one turn, which,
        # unlike a conditional, updates the state in place.
        left = len(x) - whole_batches * size
        if jax.tree.leaves(state.buffers) and left < min(_FEW_EXAMPLES, size / 2):
            left = size  # Under BatchNorm, a few are filled up from the batch before them.
        rest = examples(order[-left:])
        carry = jax.lax.fori_loop(whole_batches, stop, lambda i, carry: step(i, carry, rest), carry)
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
