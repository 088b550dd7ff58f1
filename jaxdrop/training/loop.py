"""Steps into epochs, and epochs into a run."""

import jax
import jax.numpy as jnp

from jaxdrop import draws
from jaxdrop.data.dataset import Dataset
from jaxdrop.training.evaluation import evaluate_splits
from jaxdrop.training.recipe import Recipe, steps_per_epoch
from jaxdrop.training.state import Batch, Metrics, TrainState


def train_step(state: TrainState, recipe: Recipe, batch: Batch) -> tuple[TrainState, Metrics]:
    """One update on `batch = (x, labels)`, with masks drawn from the state's key and step.

    The metrics are `loss`, the batch's mean under noise, and `frozen_fraction`.
    """
    return recipe.step(state, recipe, batch)


def train(
    state: TrainState, recipe: Recipe, data: Dataset, *, epochs: int
) -> tuple[TrainState, Metrics]:
    """Trains for `epochs` more epochs, evaluating after each. Apply `jit` and `vmap` yourself.

    The history holds `[epochs]` arrays: `frozen_fraction`, and a loss and an error for each
    split that the data has, named like `validation_error`.
    """
    steps = steps_per_epoch(len(data.train.x), recipe.batch_size)

    def epoch(state: TrainState, _: None) -> tuple[TrainState, Metrics]:
        state, sums = take_steps(state, no_sums(), recipe, data.train, 0, steps)
        metrics = evaluate_splits(state, recipe, data)[0]
        return state, {**metrics, "frozen_fraction": sums["frozen_fraction"] / steps}

    return jax.lax.scan(epoch, state, length=epochs)


def no_sums() -> Metrics:
    return {"loss": jnp.zeros((), jnp.float32), "frozen_fraction": jnp.zeros((), jnp.float32)}


def take_steps(
    state: TrainState,
    sums: Metrics,
    recipe: Recipe,
    split: Batch,
    start: int | jax.Array,
    stop: int | jax.Array,
) -> tuple[TrainState, Metrics]:
    """Takes steps `start` to `stop` of the current epoch, and adds their metrics to `sums`.

    The bounds may be traced, so that a sweep can pause anywhere in one compiled program.
    """
    x, labels = map(jnp.asarray, split)
    steps = steps_per_epoch(len(x), recipe.batch_size)

    def step(carry: tuple[TrainState, Metrics], batch: Batch) -> tuple[TrainState, Metrics]:
        state, metrics = train_step(carry[0], recipe, batch)
        return state, {k: total + jnp.float32(metrics.get(k, 0)) for k, total in carry[1].items()}

    if steps == 1:
        return step((state, sums), (x, labels))

    size = int(recipe.batch_size)
    whole = len(x) // size
    key = draws.stream(state.key, draws.ORDER, state.step // steps)
    order = draws.permutations(key, 1, len(x))[0]

    def examples(indices: jax.Array) -> Batch:
        return x.at[indices].get(mode="clip"), labels.at[indices].get(mode="clip")

    carry = jax.lax.fori_loop(
        start,
        min(stop, whole) if isinstance(stop, int) else jnp.minimum(stop, whole),
        lambda i, carry: step(carry, examples(jax.lax.dynamic_slice_in_dim(order, i * size, size))),
        (state, sums),
    )
    if whole == steps:
        return carry
    # The examples left over make one smaller batch: a loop of at most one turn, which, unlike
    # a conditional, updates the state in place.
    rest = examples(order[whole * size :])
    return jax.lax.fori_loop(whole, stop, lambda _, carry: step(carry, rest), carry)
