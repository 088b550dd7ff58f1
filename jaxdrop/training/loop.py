"""Steps into epochs, and epochs into a run. `train` and a sweep share `train_epoch`."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Literal

import jax
import jax.numpy as jnp

from jaxdrop.core import streams
from jaxdrop.core.model import Batch, Metrics, Tree
from jaxdrop.core.tasks import default_loss
from jaxdrop.data.dataset import SPLITS, Dataset
from jaxdrop.errors import warn
from jaxdrop.training.data_checks import check_forward, trace_forward, with_task
from jaxdrop.training.evaluation import evaluate_splits
from jaxdrop.training.probes import TAKEN_NAMES, is_column, probed
from jaxdrop.training.step import Recipe, TrainState, rounded, train_step

STEP_METRICS = ("loss", "frozen_fraction")
_FEW_EXAMPLES = 16  # With fewer, a batch's statistics spoil its step and the running ones.
_BLOCK_SIZES = range(16, 33)

Index = int | jax.Array


def train(
    state: TrainState, recipe: Recipe, data: Dataset, *, epochs: int
) -> tuple[TrainState, Metrics]:
    """Trains for `epochs` more epochs, evaluating after each. Apply `jit` and `vmap` yourself.

    The history holds `[epochs]` arrays: each metric on each split that the data has, named like
    `validation_error`; the epoch's mean of `frozen_fraction` and of a step's own metrics; and the
    recipe's probes.
    """
    recipe, root = with_task(recipe, data), state.key
    if recipe.model.loss is default_loss:  # A loss of one's own may take any outputs.
        check_forward(recipe, trace_forward(recipe.model, state, data), data)
    steps = steps_per_epoch(len(data.train.x), recipe.batch_size)
    first_step = functools.partial(train_step, state, recipe, first_batch(recipe, data))
    is_debugging = jax.config.values["jax_disable_jit"]  # The recipe may then look at its values.
    _, of_a_step = first_step() if is_debugging else jax.eval_shape(first_step)
    zeros = zero_sums(summed_metrics(of_a_step))

    def epoch(state: TrainState, _: None) -> tuple[TrainState, Metrics]:
        state, sums = train_epoch(state, zeros, recipe, data.train, root, 0, steps)
        means = {name: total / steps for name, total in sums.items() if name != "loss"}
        metrics = evaluate_splits(state, recipe, data).metrics
        return state, metrics | means | probed(state, recipe, data)

    return jax.lax.scan(epoch, state, length=epochs)


def train_epoch(
    state: TrainState,
    sums: Metrics,
    recipe: Recipe,
    split: Batch,
    root: jax.Array,
    start: Index,
    stop: Index,
    *,
    in_blocks: bool = False,
) -> tuple[TrainState, Metrics]:
    """Takes steps `start` to `stop` of the state's epoch, and adds their metrics to `sums`.

    Args:
        root: The run's key, from which each epoch's order of the examples follows.
        start, stop: They may be traced, so that a sweep can pause anywhere in one program.
        in_blocks: Loop in the way that suits a GPU. The result is the same.
    """
    x, targets = map(jnp.asarray, split)
    examples, size = len(x), batch_size_of(recipe, len(x))

    @jax.jit  # `vmap` goes over a loop's body several times, but over a jitted function only once.
    def step(carry: Tree, batch: Batch) -> Tree:
        state, sums, weights = carry
        ready = dataclasses.replace(recipe, _rounded=(state.params, weights))
        state, metrics = train_step(state, ready, batch)
        sums = {name: total + jnp.float32(metrics.get(name, 0)) for name, total in sums.items()}
        return state, sums, _rounded_ahead(state, recipe)

    carry = state, sums, _rounded_ahead(state, recipe)
    if size == examples:
        return step(carry, (x, targets))[:2]

    epoch = state.step // steps_per_epoch(examples, size)
    order = streams.permutations(streams.stream(root, streams.ORDER, epoch), 1, examples)[0]

    def step_on(rows: jax.Array, carry: Tree) -> Tree:
        return step(carry, (x.at[rows].get(mode="clip"), targets.at[rows].get(mode="clip")))

    def whole_step(i: Index, carry: Tree) -> Tree:
        return step_on(jax.lax.dynamic_slice_in_dim(order, i * size, size), carry)

    whole_batches, left_over = divmod(examples, size)
    if jax.tree.leaves(state.buffers) and 0 < left_over < min(_FEW_EXAMPLES, size / 2):
        # BatchNorm needs more rows. `dynamic_slice` clamps, so the last batch overlaps another.
        whole_batches, left_over = whole_batches + 1, 0
    end = min(stop, whole_batches) if isinstance(stop, int) else jnp.minimum(stop, whole_batches)
    if in_blocks:
        carry = _loop_in_blocks(start, end, whole_step, carry, _block_size(whole_batches))
    else:
        carry = jax.lax.fori_loop(start, end, whole_step, carry)
    if left_over:
        # This loop has at most one turn. Unlike a conditional, it updates the state in place.
        last_rows = order[-left_over:]
        carry = jax.lax.fori_loop(whole_batches, stop, lambda _, c: step_on(last_rows, c), carry)
    return carry[:2]


def steps_per_epoch(examples: int, batch_size: int | Literal["full"]) -> int:
    return 1 if batch_size == "full" else -(-examples // batch_size)


def batch_size_of(recipe: Recipe, examples: int) -> int:
    return examples if recipe.batch_size == "full" else min(int(recipe.batch_size), examples)


def first_batch(recipe: Recipe, data: Dataset) -> Batch:
    size = batch_size_of(recipe, len(data.train.x))
    return data.train.x[:size], data.train.labels[:size]


def summed_metrics(of_a_step: Metrics) -> list[str]:
    """The names of those that an epoch averages."""
    names = list(STEP_METRICS)
    for name in (name for name in of_a_step if name not in STEP_METRICS):
        if is_column(name, of_a_step[name]):
            names.append(name)
        else:
            warn(
                f"The step's metric {name!r} is not recorded. Make it one number, and name it "
                f"unlike {', '.join(TAKEN_NAMES + SPLITS)}."
            )
    return names


def zero_sums(names: Iterable[str]) -> Metrics:
    return dict.fromkeys(names, jnp.zeros((), jnp.float32))


def _rounded_ahead(state: TrainState, recipe: Recipe) -> Tree:
    """The next step's weights in bfloat16, which the kernel that updates them can write too."""
    return rounded(state.params, recipe) if recipe.precision == "bfloat16" else None


def _block_size(steps: int) -> int:
    """The one that makes the fewest blocks and steps left over."""
    if steps <= max(_BLOCK_SIZES):
        return steps
    return min(_BLOCK_SIZES, key=lambda size: steps // size + steps % size)


def _loop_in_blocks(start: Index, stop: Index, body: Callable, carry: Tree, block: int) -> Tree:
    """`fori_loop`, with all but the last few turns taken in blocks of a known length.

    A GPU waits for the host at each turn of a loop whose length the compiler does not know. So it
    waits once in 16 to 32 steps, and not at every step.
    """

    def one_block(number: Index, carry: Tree) -> Tree:
        first = start + number * block
        return jax.lax.fori_loop(0, block, lambda i, carry: body(first + i, carry), carry)

    blocks = (stop - start) // block
    carry = jax.lax.fori_loop(0, blocks, one_block, carry)
    return jax.lax.fori_loop(start + blocks * block, stop, body, carry)
