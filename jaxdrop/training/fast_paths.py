"""Faster ways to take the plain step, and the choice among them. Tests hold them equal to it."""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from jaxdrop.core import streams
from jaxdrop.core.masked import freezes
from jaxdrop.core.mlp import is_plain_stack
from jaxdrop.core.model import Batch, Metrics, Params
from jaxdrop.core.noise import FromBits
from jaxdrop.core.objectives import mean_loss
from jaxdrop.core.tasks import default_loss
from jaxdrop.errors import InputError
from jaxdrop.training import masking
from jaxdrop.training.step import (
    Recipe,
    TrainState,
    batch_loss,
    dense_step,
    descend,
    init_state,
    rounded,
    train_step,
    transformed,
)


@dataclasses.dataclass(frozen=True)
class Stepper:
    """How a loop takes a recipe's steps. This one just calls `train_step`.

    Attributes:
        ignores_filler: Whether a last batch may be filled up with examples that do not count,
            which spares compiling a second step.
    """

    recipe: Recipe
    ignores_filler: bool = False

    def bits_for(self, state: TrainState, steps: int) -> jax.Array | None:
        """Random bits for each of the next steps."""
        return None

    def cache_for(self, state: TrainState) -> Params:
        """What one step can work out for the next."""
        return None

    def step(
        self,
        state: TrainState,
        batch: Batch,
        bits: jax.Array | None,
        cache: Params,
        counted: jax.Array | None,
    ) -> tuple[TrainState, Metrics]:
        if self.recipe.step is not dense_step:
            return train_step(state, self.recipe, batch)
        batch = transformed(state, self.recipe, batch)
        # Its keywords are older, public names for these three.
        return dense_step(state, self.recipe, batch, words=bits, weights=cache, real=counted)


class _DenseStepper(Stepper):
    """Works ahead, which only `dense_step` allows: any other step might alter the state."""

    def bits_for(self, state: TrainState, steps: int) -> jax.Array | None:
        noise = self.recipe.noise_at(state.step)
        if noise is None or not isinstance(noise.sample, FromBits):
            return None
        sites = len(masking.sites_of(self.recipe.model, noise, state.params))

        def at(step: jax.Array) -> jax.Array:
            return streams.site_bits(streams.stream(state.key, streams.MASKS, step), sites)

        return jax.vmap(at)(state.step + jnp.arange(steps, dtype=jnp.int32))

    def cache_for(self, state: TrainState) -> Params:
        """The kernel that updates a weight can round it too, which spares reading it again."""
        return rounded(state.params, self.recipe) if self.recipe.precision == "bfloat16" else None


def stepper_for(recipe: Recipe, state: TrainState) -> Stepper:
    if recipe.step is not dense_step:
        return Stepper(recipe)
    # With filler, nothing may pass between a batch's examples, or depend on their number.
    model, noise = recipe.model, recipe.noise_at(state.step)
    ignores_filler = (
        (recipe.transform, recipe.objective, model.loss) == (None, mean_loss, default_loss)
        and is_plain_stack(model)
        and (noise is None or (isinstance(noise.sample, FromBits) and not noise.over_weights))
    )
    return _DenseStepper(recipe, ignores_filler)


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
    return fixed_count and is_plain_stack(recipe.model) and recipe.objective is mean_loss


def submatrix_step(state: TrainState, recipe: Recipe, batch: Batch) -> tuple[TrainState, Metrics]:
    """`dense_step` for a built-in model with per-batch `fixed_count` noise, at less cost.

    It gathers the thinned network, back-propagates through that with the model's own `apply`,
    and spreads the gradient back out for the recipe's own update rule. With the masked update
    nothing else moves; any other rule sees the zeros that the dense step would have computed.
    """
    if not _fits_submatrix(recipe, state.step):
        raise InputError(
            "submatrix_step needs a built-in model with its own apply and no BatchNorm, the "
            'default objective, and fixed_count(keep, per="batch") noise. Leave Recipe.step at '
            "its default for anything else."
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
