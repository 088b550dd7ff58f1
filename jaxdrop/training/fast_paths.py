"""The fast path for one mask a batch: multiply only the weights between kept units."""

import jax
import jax.numpy as jnp
import optax

from jaxdrop.core.masked import freezes
from jaxdrop.core.mlp import is_plain_stack
from jaxdrop.core.objectives import mean_loss
from jaxdrop.errors import InputError
from jaxdrop.training import masks as masking
from jaxdrop.training import optimizer as rules
from jaxdrop.training.state import Batch, Metrics, TrainState
from jaxdrop.training.step import Recipe, batch_loss, rounded


def fits_submatrix(recipe: Recipe, step: jax.Array | int = 0) -> bool:
    """Whether `submatrix_step` equals `dense_step` for this recipe."""
    noise = recipe.noise_at(jnp.asarray(step))
    counted = noise is not None and noise.kept is not None and not noise.over_weights
    return counted and is_plain_stack(recipe.model) and recipe.objective is mean_loss


def submatrix_step(state: TrainState, recipe: Recipe, batch: Batch) -> tuple[TrainState, Metrics]:
    """`dense_step` for a built-in model with per-batch `fixed_count` noise, at less cost.

    It gathers the thinned network, back-propagates through that with the model's own `apply`,
    and spreads the gradient back out for the recipe's own update rule. With the masked update
    nothing else moves; any other rule sees the zeros that the dense step would have computed.
    """
    if not fits_submatrix(recipe, state.step):
        raise InputError(
            "submatrix_step needs a built-in model with its own apply and no BatchNorm, the "
            'default objective, and fixed_count(keep, per="batch") noise. Leave Recipe.step at '
            "its default for anything else."
        )
    (x, labels), noise = batch, recipe.noise_at(state.step)
    masks = masking.draw(state, recipe.model, noise, len(x))
    assert masks and noise and noise.kept
    names = [f"layer_{i}" for i in range(len(masks))]
    classes = len(state.params[names[-1]]["bias"])

    # For the units of each layer, logits included: which are on, and a list of those.
    on = [*(mask[0] != 0 for mask in masks), jnp.ones(classes, bool)]
    counts = [*noise.kept(recipe.model.sites), classes]
    kept = [jnp.flatnonzero(units, size=n) for units, n in zip(on, counts, strict=True)]
    place = [jnp.maximum(jnp.cumsum(units) - 1, 0) for units in on]
    kept, place, on = jax.lax.optimization_barrier((kept, place, on))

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
        rows = jnp.where(on[i + 1][None], _take(thin_grads[name]["kernel"], place[i + 1], 1), 0)
        grads[name] = {
            "kernel": jnp.where(on[i][:, None], _take(rows, place[i], 0), 0),
            "bias": jnp.where(on[i + 1], _take(thin_grads[name]["bias"], place[i + 1], 0), 0),
        }
    active = masking.active(recipe.model, noise, state.params, masks)
    state, metrics = rules.descend(state, recipe.optimizer, grads, active, loss)
    if freezes(state.opt_state):  # Known from the shapes, so the count over all weights is dropped.
        share = optax.tree.size(thinned) / optax.tree.size(state.params)
        metrics["frozen_fraction"] = jnp.float32(1 - share)
    return state, metrics


def _take(array: jax.Array, indices: jax.Array, axis: int) -> jax.Array:
    if len(indices) == array.shape[axis]:  # Everything is kept.
        return array
    return jnp.take(array, indices, axis=axis, mode="clip")
