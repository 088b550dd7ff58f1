"""A faster way to take the plain step, where it fits. Tests hold the two equal."""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from jaxdrop.core import streams
from jaxdrop.core.masked import freezes
from jaxdrop.core.mlp import is_plain_stack
from jaxdrop.core.model import Batch, Metrics
from jaxdrop.core.objectives import mean_loss
from jaxdrop.errors import InputError
from jaxdrop.training import masking
from jaxdrop.training.step import (
    Recipe,
    TrainState,
    batch_loss,
    dense_step,
    descend,
    init_state,
    plain_gradient,
    rounded,
)


def with_fastest_step(recipe: Recipe) -> Recipe:
    """`submatrix_step` pays where it fits and the rule has the masked update."""
    if recipe.step is not dense_step or not _fits_submatrix(recipe, jnp.asarray(0)):
        return recipe
    state = jax.eval_shape(lambda: init_state(jax.random.key(0), recipe))
    return dataclasses.replace(recipe, step=submatrix_step) if freezes(state.opt_state) else recipe


def _fits_submatrix(recipe: Recipe, step: jax.Array) -> bool:
    """Whether `submatrix_step` equals `dense_step` for this recipe."""
    noise = recipe.noise_at(step)
    fixed_count = noise is not None and noise.kept is not None and not noise.over_weights
    one_pass = recipe.objective is mean_loss and recipe.gradient is plain_gradient
    return fixed_count and is_plain_stack(recipe.model) and one_pass


def submatrix_step(state: TrainState, recipe: Recipe, batch: Batch) -> tuple[TrainState, Metrics]:
    """`dense_step` for a built-in model with per-batch `fixed_count` noise, at less cost.

    It gathers the thinned network, back-propagates through that with the model's own `apply`,
    and spreads the gradient back out for the recipe's own update rule. With the masked update
    nothing else moves; any other rule sees the zeros that the dense step would have computed.
    """
    if not _fits_submatrix(recipe, state.step):
        raise InputError(
            "submatrix_step needs a built-in model with its own apply and no BatchNorm, the "
            'default objective and gradient, and fixed_count(keep, per="batch") noise. Leave '
            "Recipe.step at its default for anything else."
        )
    (x, labels), noise = batch, recipe.noise_at(state.step)
    key = streams.stream(state.key, streams.MASKS, state.step)
    masks = masking.draw(key, recipe.model, noise, state.params, len(x))
    assert masks and noise and noise.kept
    names = [f"layer_{i}" for i in range(len(masks))]
    classes = len(state.params[names[-1]]["bias"])

    # For the units of each layer, logits included: which are on, a list of those, and each one's
    # rank in that list.
    on = [*(mask[0] != 0 for mask in masks), jnp.ones(classes, bool)]
    counts = [*noise.kept(recipe.model.sites), classes]
    kept = [jnp.flatnonzero(units, size=n) for units, n in zip(on, counts, strict=True)]
    rank = [jnp.maximum(jnp.cumsum(units) - 1, 0) for units in on]
    kept, rank, on = jax.lax.optimization_barrier((kept, rank, on))

    thinned = {
        name: {
            "kernel": _take(_take(state.params[name]["kernel"], kept[i], 0), kept[i + 1], 1),
            "bias": _take(state.params[name]["bias"], kept[i + 1], 0),
        }
        for i, name in enumerate(names)
    }
    scales = tuple(mask.max() for mask in masks)
    (loss, _), thin_grads = jax.value_and_grad(batch_loss, has_aux=True)(
        rounded(thinned, recipe), state, recipe, (_take(x, kept[0], 1), labels), scales
    )

    # Spreading by a gather, columns first, lets the rows' gather fuse into the update. A CPU
    # does that faster than it scatters updated weights and velocities.
    grads = {}
    for i, name in enumerate(names):
        rows = jnp.where(on[i + 1][None], _take(thin_grads[name]["kernel"], rank[i + 1], 1), 0)
        grads[name] = {
            "kernel": jnp.where(on[i][:, None], _take(rows, rank[i], 0), 0),
            "bias": jnp.where(on[i + 1], _take(thin_grads[name]["bias"], rank[i + 1], 0), 0),
        }
    active = masking.active(recipe.model, noise, state.params, masks)
    state, metrics = descend(state, recipe, grads, active, loss)
    if freezes(state.opt_state):  # Known from the shapes, so the count over all weights is dropped.
        share = optax.tree.size(thinned) / optax.tree.size(state.params)
        metrics["frozen_fraction"] = jnp.float32(1 - share)
    return state, metrics


def _take(array: jax.Array, indices: jax.Array, axis: int) -> jax.Array:
    if len(indices) == array.shape[axis]:  # Everything is kept.
        return array
    return jnp.take(array, indices, axis=axis, mode="clip")
