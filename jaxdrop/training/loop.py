"""Steps into epochs, and epochs into a run."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jaxdrop.core import streams
from jaxdrop.core.mlp import is_plain_stack
from jaxdrop.core.model import default_loss
from jaxdrop.core.noise import FromWords
from jaxdrop.core.objectives import mean_loss
from jaxdrop.data.dataset import SPLITS, Dataset
from jaxdrop.errors import warn
from jaxdrop.training import masks as masking
from jaxdrop.training.evaluation import evaluate_splits
from jaxdrop.training.state import Batch, Metrics, TrainState
from jaxdrop.training.step import Recipe, dense_step, rounded, train_step, transformed

_BLOCK_SIZES = range(16, 33)
_TAKEN_NAMES = ("arm", "seed", "epoch", "status", "diverged")


class EpochDraws(NamedTuple):
    """An epoch's order of examples, and each step's random words where the step can take them."""

    order: jax.Array | None
    words: jax.Array | None


def train(
    state: TrainState, recipe: Recipe, data: Dataset, *, epochs: int
) -> tuple[TrainState, Metrics]:
    """Trains for `epochs` more epochs, evaluating after each. Apply `jit` and `vmap` yourself.

    The history holds `[epochs]` arrays: each metric on each split that the data has, named like
    `validation_error`, and the epoch's mean of `frozen_fraction` and of a step's own metrics.
    """
    warn_of_altered_ids(recipe, data)
    steps = steps_per_epoch(len(data.train.x), recipe.batch_size)
    zeros = dict.fromkeys(step_metrics(state, recipe, data.train), jnp.zeros((), jnp.float32))

    def epoch(state: TrainState, _: None) -> tuple[TrainState, Metrics]:
        drawn = epoch_draws(state, recipe, len(data.train.x))
        state, sums = take_steps(state, zeros, recipe, data.train, drawn, 0, steps)
        means = {name: total / steps for name, total in sums.items() if name != "loss"}
        return state, evaluate_splits(state, recipe, data).metrics | means

    return jax.lax.scan(epoch, state, length=epochs)


def steps_per_epoch(examples: int, batch_size: int | Literal["full"]) -> int:
    return 1 if batch_size == "full" else -(-examples // batch_size)


def epoch_draws(state: TrainState, recipe: Recipe, examples: int) -> EpochDraws:
    """For the epoch that starts at the state's step. Philox compiles slowly, so it runs once."""
    steps = steps_per_epoch(examples, recipe.batch_size)
    order = words = None
    if steps > 1:
        key = streams.stream(state.key, streams.ORDER, state.step // steps)
        order = streams.permutations(key, 1, examples)[0]
    if recipe.step is dense_step:
        counts = state.step + jnp.arange(steps, dtype=jnp.int32)
        words = masking.words_at(counts, state, recipe.model, recipe.noise_at(state.step))
    return EpochDraws(order, words)


def take_steps(
    state: TrainState,
    sums: Metrics,
    recipe: Recipe,
    split: Batch,
    drawn: EpochDraws,
    start: int | jax.Array,
    stop: int | jax.Array,
) -> tuple[TrainState, Metrics]:
    """Takes steps `start` to `stop` of the current epoch, and adds their metrics to `sums`.

    The bounds may be traced, so that a sweep can pause anywhere in one compiled program.
    """
    x, targets = map(jnp.asarray, split)
    order, words = drawn

    # The kernel that updates a weight can round it for the next step too, which spares reading it
    # again. A step other than the plain one may alter the state, so it gets nothing in advance.
    plain = recipe.step is dense_step
    weights = rounded(state.params, recipe) if plain and recipe.precision == "bfloat16" else None

    def step(i: Any, carry: tuple, batch: Batch, real: jax.Array | None = None) -> tuple:
        state, sums, weights = carry
        if plain:
            batch, own = transformed(state, recipe, batch), None if words is None else words[i]
            state, metrics = dense_step(state, recipe, batch, words=own, weights=weights, real=real)
        else:
            state, metrics = train_step(state, recipe, batch)
        sums = {name: total + jnp.float32(metrics.get(name, 0)) for name, total in sums.items()}
        return state, sums, None if weights is None else rounded(state.params, recipe)

    carry = state, sums, weights
    if order is None:
        return step(0, carry, (x, targets))[:2]

    size = int(recipe.batch_size)
    spare = -len(x) % size if _can_fill_up(recipe, state) else 0
    order, whole = jnp.pad(order, (0, spare)) if spare else order, (len(x) + spare) // size

    def examples(indices: jax.Array) -> Batch:
        return x.at[indices].get(mode="clip"), targets.at[indices].get(mode="clip")

    def whole_step(i: Any, carry: tuple) -> tuple:
        real = i * size + jnp.arange(size) < len(x) if spare else None
        return step(i, carry, examples(jax.lax.dynamic_slice_in_dim(order, i * size, size)), real)

    if isinstance(start, int) and isinstance(stop, int):
        carry = jax.lax.fori_loop(start, min(stop, whole), whole_step, carry)
    else:
        carry = _loop(start, jnp.minimum(stop, whole), whole_step, carry, block_size(whole))
    if whole * size < len(x):
        # The examples left over make one smaller batch: a loop of at most one turn, which,
        # unlike a conditional, updates the state in place.
        rest = examples(order[whole * size :])
        carry = jax.lax.fori_loop(whole, stop, lambda i, carry: step(i, carry, rest), carry)
    return carry[:2]


def _can_fill_up(recipe: Recipe, state: TrainState) -> bool:
    """Whether examples that count for nothing may fill a last batch, which spares compiling a
    second step. Nothing may then pass between a batch's examples, or depend on their number."""
    model, noise = recipe.model, recipe.noise_at(state.step)
    return (
        (recipe.step, recipe.transform, recipe.objective) == (dense_step, None, mean_loss)
        and is_plain_stack(model)
        and model.loss is default_loss
        and (noise is None or (isinstance(noise.sample, FromWords) and not noise.over_weights))
    )


def block_size(steps: int) -> int:
    """The one that makes the fewest blocks and steps left over."""
    if steps <= max(_BLOCK_SIZES):
        return steps
    return min(_BLOCK_SIZES, key=lambda size: steps // size + steps % size)


def _loop(start: Any, stop: Any, body: Callable, carry: Any, block: int) -> Any:
    """`fori_loop` with traced bounds.

    A GPU waits for the host at each turn of a loop whose length the compiler does not know. So
    there, all but the last few turns are taken in blocks of a known length.
    """
    body = jax.jit(body)  # Traced once for its three uses.

    def in_turns(carry: Any, start: Any = start) -> Any:
        return jax.lax.fori_loop(start, stop, body, carry)

    def one_block(number: Any, carry: Any) -> Any:
        first = start + number * block
        return jax.lax.fori_loop(0, block, lambda i, carry: body(first + i, carry), carry)

    def in_blocks(carry: Any) -> Any:
        blocks = (stop - start) // block
        return in_turns(jax.lax.fori_loop(0, blocks, one_block, carry), start + blocks * block)

    return jax.lax.platform_dependent(carry, cpu=in_turns, default=in_blocks)


def step_metrics(state: TrainState, recipe: Recipe, split: Batch) -> list[str]:
    """The names of the step's metrics that an epoch averages."""
    names = ["loss", "frozen_fraction"]
    if recipe.step is dense_step:
        return names
    size = None if recipe.batch_size == "full" else recipe.batch_size
    batch = split[0][:size], split[1][:size]
    for name, value in jax.eval_shape(train_step, state, recipe, batch)[1].items():
        if name in names:
            continue
        if getattr(value, "shape", None) != () or name in _TAKEN_NAMES or name.startswith(SPLITS):
            warn(
                f"The step's metric {name!r} is not recorded. Make it one number, and name it "
                f"unlike {', '.join(_TAKEN_NAMES + SPLITS)}."
            )
        else:
            names.append(name)
    return names


def warn_of_altered_ids(recipe: Recipe, data: Dataset) -> None:
    fitted = data.preprocessing
    if recipe.model.integer_inputs and (fitted.center or fitted.scale in ("unit", "standard")):
        warn(
            "The model takes integer ids, but the data is centred or scaled, which changes them. "
            'Load it with center=False and scale="none" (--nocenter --scale=none).'
        )
