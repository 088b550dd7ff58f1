"""The plain training step, which every fast path is held equal to."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import optax

from jaxdrop import draws
from jaxdrop.models.model import Masks, Params
from jaxdrop.noise import checked
from jaxdrop.training.state import Batch, Metrics, TrainState
from jaxdrop.updates import freezes

if TYPE_CHECKING:
    from jaxdrop.training.recipe import Recipe


def dense_step(state: TrainState, recipe: Recipe, batch: Batch) -> tuple[TrainState, Metrics]:
    """Draws masks, back-propagates through the whole model, and updates.

    This is the default `Recipe.step`. A step of your own can call it; `train_step` would recurse.
    """
    masks = draw_masks(state, recipe, len(batch[0]))
    loss, grads = jax.value_and_grad(batch_loss)(state.params, recipe, batch, masks)
    return descend(state, recipe, grads, masks, loss)


def draw_masks(state: TrainState, recipe: Recipe, batch_size: int) -> Masks | None:
    noise = recipe.noise_at(state.step)
    if noise is None:
        return None
    key = draws.stream(state.key, draws.MASKS, state.step)
    return checked(
        noise.sample(key, recipe.model.sites, batch_size), recipe.model.sites, batch_size
    )


def batch_loss(params: Params, recipe: Recipe, batch: Batch, masks: Masks | None) -> jax.Array:
    x, labels = batch
    if recipe.precision == "bfloat16":
        params, x = optax.tree.cast((params, x), jnp.bfloat16)
    with jax.default_matmul_precision(recipe.precision):
        logits = recipe.model.apply(params, x, masks)
    logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
    return jnp.mean(recipe.model.loss(logits, labels))


def descend(
    state: TrainState, recipe: Recipe, grads: Params, masks: Masks | None, loss: jax.Array
) -> tuple[TrainState, Metrics]:
    """Applies the update rule. If it ignores `active`, the compiler drops that work."""
    if masks is None:
        active = jax.tree.map(lambda _: jnp.array(True), grads)
    else:
        active = recipe.model.active and recipe.model.active(state.params, masks)
    rule = optax.with_extra_args_support(recipe.optimizer)
    updates, opt_state = rule.update(grads, state.opt_state, state.params, active=active)
    params = optax.apply_updates(state.params, updates)
    frozen = _idle_share(active, params) if freezes(opt_state) else jnp.float32(0)
    metrics = {"loss": loss, "frozen_fraction": frozen}
    return state.replace(params=params, opt_state=opt_state, step=state.step + 1), metrics


def _idle_share(active: Params, params: Params) -> jax.Array:
    def idle(on: jax.Array, w: jax.Array) -> jax.Array:
        return jnp.sum(jnp.logical_not(on), dtype=jnp.float32) * (w.size / jnp.size(on))

    counts = jax.tree.map(idle, jax.tree.broadcast(active, params), params)
    return optax.tree.sum(counts) / float(optax.tree.size(params))
