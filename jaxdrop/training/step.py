"""A recipe, and the plain training step that follows it. Every fast path is held equal to this."""

import dataclasses
import functools
import inspect
import numbers
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax

from jaxdrop.choices import PRECISIONS
from jaxdrop.core import streams
from jaxdrop.core.metrics import Metric, as_metrics
from jaxdrop.core.model import Buffers, Masks, Model, Params
from jaxdrop.core.noise import Noise
from jaxdrop.core.objectives import Forward, Objective, mean_loss, per_example
from jaxdrop.errors import InputError, check_choice
from jaxdrop.training import masks as masking
from jaxdrop.training import optimizer as rules
from jaxdrop.training.state import Batch, Metrics, TrainState


def train_step(state: TrainState, recipe: "Recipe", batch: Batch) -> tuple[TrainState, Metrics]:
    """One update on `batch = (x, targets)`: the recipe's `transform`, then its `step`.

    The metrics are `loss`, the objective's value under noise, and `frozen_fraction`.
    """
    state, metrics = recipe.step(state, recipe, transformed(state, recipe, batch))
    return rules.with_lead(state), metrics


def dense_step(
    state: TrainState,
    recipe: "Recipe",
    batch: Batch,
    *,
    words: jax.Array | None = None,
    weights: Params = None,
    real: jax.Array | None = None,
) -> tuple[TrainState, Metrics]:
    """Draws masks, back-propagates through the whole model, and updates.

    This is the default `Recipe.step`. A step of your own can call it; `train_step` would recurse.
    The options are for `train`'s loop, which has this step's random words and its rounded weights
    at hand, and may have filled the batch up with examples that are not `real`.
    """
    model, noise = recipe.model, recipe.noise_at(state.step)
    masks = masking.draw(state, model, noise, len(batch[0]), words)
    weights = rounded(state.params, recipe) if weights is None else weights
    if real is not None:
        recipe = dataclasses.replace(recipe, objective=functools.partial(mean_loss, where=real))
    (loss, buffers), grads = jax.value_and_grad(batch_loss, has_aux=True)(
        weights, state, recipe, batch, masks
    )
    if real is not None and masks:
        masks = tuple(mask * real[:, None] if len(mask) > 1 else mask for mask in masks)
    active = masking.active(model, noise, state.params, masks)
    return rules.descend(state.replace(buffers=buffers), recipe.optimizer, grads, active, loss)


def batch_loss(
    weights: Params, state: TrainState, recipe: "Recipe", batch: Batch, masks: Masks | None
) -> tuple[jax.Array, Buffers]:
    """The objective at `weights`, and the buffers after the batch."""
    model, noise = recipe.model, recipe.noise_at(state.step)
    key = streams.stream(state.key, streams.MODEL, state.step)

    def run(x: jax.Array, noisy: bool) -> tuple[jax.Array, Buffers]:
        used = masks if noisy else masking.mean(model, noise, weights)
        params, used = masking.apply_to_weights(model, noise, weights, used)
        x = x if model.integer_inputs else rounded(x, recipe)
        with jax.default_matmul_precision(recipe.precision):
            outputs, buffers = model.forward(
                params, state.buffers, x, masks=used, key=key, train=noisy
            )
        outputs = outputs.astype(jnp.promote_types(outputs.dtype, jnp.float32))
        return outputs, optax.tree.cast_like(buffers, state.buffers)

    forward = Forward(run, lambda: streams.stream(state.key, streams.OBJECTIVE, state.step))
    return recipe.objective(forward, per_example(model.loss), batch)


def transformed(state: TrainState, recipe: "Recipe", batch: Batch) -> Batch:
    if recipe.transform is None:
        return batch
    return recipe.transform(streams.stream(state.key, streams.TRANSFORM, state.step), batch)


def rounded(tree: Any, recipe: "Recipe") -> Any:
    """The tree's floats at the precision of the products."""
    if recipe.precision != "bfloat16":
        return tree
    return jax.tree.map(
        lambda x: jnp.asarray(x, jnp.bfloat16) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree
    )


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to train. It passes through `jit` as a constant; to trace a rate, build it inside.

    Attributes:
        model: What to train.
        optimizer: Any optax transformation. It is offered `active=` and the loss as `value=`.
        noise: None, a `Noise`, or a function from the step count to one.
        batch_size: Examples a step, or "full". An epoch's last batch may be smaller.
        step: `(state, recipe, batch) -> (state, metrics)`: `dense_step`, or a fast path.
        precision: Of the products in training: "float32", "tensorfloat32" or "bfloat16".
            Weights, velocities and evaluation are always float32.
        transform: `(key, batch) -> batch`, in training only.
        objective: `(forward, loss, batch) -> (value, buffers)`: what is minimised. Reported
            losses never depend on it.
        metrics: `{name: fn}` or `{name: Metric}`, with `fn(outputs, targets)` over a split.
    """

    model: Model
    optimizer: optax.GradientTransformation
    noise: Noise | Callable[[jax.Array], Noise] | None = None
    batch_size: int | Literal["full"] = 100
    step: Callable[[TrainState, "Recipe", Batch], tuple[TrainState, Metrics]] = dense_step
    precision: str = "float32"
    transform: Callable[[jax.Array, Batch], Batch] | None = None
    objective: Objective = mean_loss
    metrics: Mapping[str, Callable | Metric] = dataclasses.field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        check_choice("precision", self.precision, PRECISIONS)
        as_metrics(self.metrics)
        if not hasattr(self.optimizer, "update"):
            raise InputError("optimizer is not an optax rule. Call it, as in momentum(0.1).")
        if not (isinstance(self.noise, Noise | None) or _takes_a_step(self.noise)):
            raise InputError(f"noise is {self.noise!r}. Give a Noise, such as bernoulli(0.5).")
        size = self.batch_size
        if not (size > 0 if isinstance(size, numbers.Integral) else size == "full"):
            raise InputError(f'batch_size is {size!r}. Give a positive whole number or "full".')

    def noise_at(self, step: jax.Array) -> Noise | None:
        return self.noise(step) if callable(self.noise) else self.noise


def _takes_a_step(function: Any) -> bool:
    """A function whose first argument is `keep` is a kind of noise that was not called."""
    return callable(function) and list(inspect.signature(function).parameters)[:1] != ["keep"]


def init_state(key: jax.Array, recipe: Recipe) -> TrainState:
    """Starts a run. `jax.random.key(seed)` gives the run that a sweep makes of that seed."""
    state = state_from_root(streams.root(key), recipe)
    return state.replace(lead=jnp.float32(0)) if rules.is_schedule_free(state.opt_state) else state


def state_from_root(root: jax.Array, recipe: Recipe) -> TrainState:
    key = streams.stream(root, streams.WEIGHTS)
    params = recipe.model.init(key)
    return TrainState(
        params=params,
        buffers=recipe.model.init_buffers(key),
        opt_state=rules.start(recipe.optimizer, params),
        step=jnp.zeros((), jnp.int32),
        key=root,
    )
