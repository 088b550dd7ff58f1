"""Tricks whose true effect is known. They test the verdict itself."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

import jaxdrop as jd
from jaxdrop.settings.crossing import DEFAULT_RANGES


def nothing(recipe: jd.Recipe) -> jd.Recipe:
    return recipe


def twin(
    recipe: jd.Recipe,
    *,
    data: jd.Dataset,
    rate_at: Callable,
    learning_rate: float,
    weight_decay: float,
    luck: float = 1.0,
) -> jd.Recipe:
    """The plain net, with other initial weights and other trials from the same ranges."""
    number = jnp.uint32(luck)
    for_numbers = " for numbers" if data.task == "regression" else ""
    rate = _turned(learning_rate, f"learning_rate of momentum{for_numbers}", 0.618034 * luck)
    decay = _turned(weight_decay, "weight_decay of momentum", 0.414214 * luck)

    def init(key: jax.Array) -> dict:
        return recipe.model.init(jax.random.fold_in(key, number))

    return dataclasses.replace(
        recipe,
        model=dataclasses.replace(recipe.model, init=init),
        optimizer=jd.momentum(
            lambda step: rate_at(step) * rate / learning_rate, weight_decay=decay
        ),
    )


def _turned(value: float, name: str, turn: float) -> jax.Array:
    """Moved along its logarithmic range, and round from the top to the bottom."""
    low, high = DEFAULT_RANGES[name]["between"]
    share = jnp.log(value / low) / jnp.log(high / low)
    return low * (high / low) ** ((share + turn) % 1)


def fewer_rows(recipe: jd.Recipe, *, hidden_share: float = 0.25) -> jd.Recipe:
    """A planted loss: some training rows are never seen. Another row of the batch stands in."""

    def transform(key: jax.Array, batch: tuple) -> tuple:
        x, targets = batch
        bits = jax.lax.bitcast_convert_type(x, jnp.uint32).sum(axis=1, dtype=jnp.uint32)
        hashed = ((bits ^ (bits >> 15)) * jnp.uint32(2654435761)) >> 16
        seen = hashed >= hidden_share * 2**16
        latest = jax.lax.cummax(jnp.where(seen, jnp.arange(len(x)), seen.argmax()))
        return x[latest], targets[latest]

    return dataclasses.replace(recipe, transform=transform)


def wrong_targets(recipe: jd.Recipe) -> jd.Recipe:
    """A planted loss: the first quarter of each batch gets the targets of the last."""

    def transform(key: jax.Array, batch: tuple) -> tuple:
        x, targets = batch
        quarter = len(x) // 4
        return x, jnp.concatenate([targets[len(x) - quarter :], targets[quarter:]])

    return dataclasses.replace(recipe, transform=transform)
