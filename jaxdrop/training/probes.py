"""Numbers that show why a trick works: `probe(state, recipe, batch)`, for `Recipe.probes`.

They look at the weights that are scored, without noise. `L` is the batch's mean loss.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from jaxdrop.core import trees
from jaxdrop.core.model import Batch, Metrics, Params
from jaxdrop.core.tasks import named
from jaxdrop.data.dataset import SPLITS, Dataset
from jaxdrop.errors import InputError
from jaxdrop.training import masking
from jaxdrop.training.step import Recipe, TrainState, checked_loss, scored

TAKEN_NAMES = ("arm", "seed", "epoch", "status", "diverged")
_ROWS = 256
_ITERATIONS = 100


def is_column(name: str, value: object) -> bool:
    """Whether a value can be recorded under this name, beside the metrics of each split."""
    taken = name in TAKEN_NAMES or name.startswith(tuple(f"{split}_" for split in SPLITS))
    return getattr(value, "shape", None) == () and not taken


def probed(state: TrainState, recipe: Recipe, data: Dataset) -> Metrics:
    """The recipe's probes, on up to 256 training rows that are spread evenly over the split."""
    stride = -(-len(data.train.x) // _ROWS)
    batch, found = tuple(jnp.asarray(part)[::stride] for part in data.train), {}
    for name, probe in recipe.probes.items():
        with jax.default_matmul_precision("float32"):
            found[name] = value = jnp.asarray(probe(state, recipe, batch), jnp.float32)
        if not is_column(name, value) or name in ("loss", "frozen_fraction"):
            raise InputError(
                f"The probe {name!r} gives shape {value.shape}. Return one number, under a name "
                "that no other column of the results has."
            )
    return found


def weight_norm(state: TrainState, recipe: Recipe, batch: Batch) -> jax.Array:
    """`|w|`, over all weights and biases."""
    return optax.tree.norm(scored(state, recipe)[0])


def grad_norm(state: TrainState, recipe: Recipe, batch: Batch) -> jax.Array:
    """`|dL/dw|`."""
    return optax.tree.norm(jax.grad(_loss(state, recipe, batch))(scored(state, recipe)[0]))


def dead_units(state: TrainState, recipe: Recipe, batch: Batch) -> jax.Array:
    """The share of hidden units that pass nothing on for any example, as a ReLU that never fires.

    No output then depends on their incoming weights. It is NaN for a model without hidden units.
    """
    params = scored(state, recipe)[0]
    outputs, pull_back = jax.vjp(_outputs(state, recipe, batch[0]), params)
    slopes = trees.flatten(pull_back(jax.random.normal(jax.random.key(0), outputs.shape))[0])
    axes = trees.incoming_axes(params)
    layers = [
        site.name for site in masking.kernel_sites(params) if "embed" not in site.name.lower()
    ]
    width = outputs.shape[-1] if outputs.ndim > 1 else 1
    ends = [name for name in layers if slopes[name].shape[-1] == width]  # The last is the output.
    dead = [(slopes[name] == 0).all(axes[name]).ravel() for name in layers if name not in ends[-1:]]
    return jnp.concatenate(dead).mean() if dead else jnp.float32(jnp.nan)


def sharpness(state: TrainState, recipe: Recipe, batch: Batch) -> jax.Array:
    """The largest eigenvalue of the Hessian of `L`, by 100 steps of power iteration."""
    params, gradient = scored(state, recipe)[0], jax.grad(_loss(state, recipe, batch))
    start = optax.tree.random_like(jax.random.key(0), params)

    def dominant(shift: jax.Array, steps: int | jax.Array) -> jax.Array:
        """The eigenvalue that is furthest from `shift`."""

        def step(_: int, carry: tuple[Params, jax.Array]) -> tuple[Params, jax.Array]:
            v = optax.tree.scale(1 / jnp.maximum(optax.tree.norm(carry[0]), 1e-30), carry[0])
            product = jax.jvp(gradient, (params,), (v,))[1]
            return optax.tree.add_scale(product, -shift, v), optax.tree.vdot(v, product)

        return jax.lax.fori_loop(0, steps, step, (start, shift))[1]

    # If the one of the largest size is negative, the largest is the one that is furthest from it.
    first = dominant(jnp.float32(0), _ITERATIONS)
    return dominant(first, jnp.where(first < 0, _ITERATIONS, 0))


PROBES = {probe.__name__: probe for probe in (grad_norm, weight_norm, dead_units, sharpness)}


def _outputs(state: TrainState, recipe: Recipe, x: jax.Array) -> Callable[[Params], jax.Array]:
    model, noise = recipe.model, recipe.noise_at(jnp.maximum(state.step - 1, 0))
    _, buffers = scored(state, recipe)

    def outputs(params: Params) -> jax.Array:
        mean, key = masking.mean(model, noise, params), jax.random.key(0)
        weights, masks = masking.apply_to_weights(model, noise, params, mean)
        return model.forward(weights, buffers, x, masks=masks, key=key, train=False)[0]

    return outputs


def _loss(state: TrainState, recipe: Recipe, batch: Batch) -> Callable[[Params], jax.Array]:
    (x, targets), task, loss = batch, named(recipe.task), checked_loss(recipe)
    return lambda w: task.weighted(loss(_outputs(state, recipe, x)(w), targets), targets).mean()
