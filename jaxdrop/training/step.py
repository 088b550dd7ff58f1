"""A run's state, its recipe, and the plain training step. Every fast path is held equal to this."""

import contextlib
import dataclasses
import functools
import inspect
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import serialization, struct

from jaxdrop.choices import PRECISIONS, TASKS
from jaxdrop.core import streams
from jaxdrop.core.broadcasting import refuse_crossed_examples
from jaxdrop.core.masked import freezes
from jaxdrop.core.metrics import Metric, as_metrics
from jaxdrop.core.model import Batch, Buffers, Masks, Metrics, Model, Params, Tree
from jaxdrop.core.noise import Noise
from jaxdrop.core.objectives import (
    Forward,
    Mixed,
    Objective,
    WhichMasks,
    mean_loss,
    with_mixed_targets,
)
from jaxdrop.core.task_interface import Loss
from jaxdrop.core.tasks import default_loss, named
from jaxdrop.errors import InputError, check_choice
from jaxdrop.training import masking, optimizer


class TrainState(struct.PyTreeNode, kw_only=True):
    """All that changes in training, as plain arrays that `flax.serialization` can save.

    Attributes:
        params: The model's weights.
        opt_state: The update rule's state, such as velocities.
        step: The number of steps taken.
        key: The raw bits from which every random stream of the run is derived.
        buffers: The model's state that is not trained, such as BatchNorm's statistics.
        scored_buffers: The same for the weights that are scored, if those are not `params`.
    """

    params: Params
    opt_state: optax.OptState
    step: jax.Array
    key: jax.Array
    buffers: Buffers = dataclasses.field(default_factory=dict)
    scored_buffers: Buffers = dataclasses.field(default_factory=dict)


class Aux(NamedTuple):
    """What a step keeps of its objective: the `aux` of `Recipe.gradient`."""

    loss: jax.Array
    buffers: Buffers
    masks: list[Masks | None]  # Of each noisy pass.


Gradient = Callable[[Params], tuple[Params, Aux]]


def plain_gradient(grad: Gradient, params: Params) -> tuple[Params, Aux]:
    return grad(params)


def train_step(state: TrainState, recipe: "Recipe", batch: Batch) -> tuple[TrainState, Metrics]:
    """One update on `batch = (x, targets)`: the recipe's `transform`, then its `step`.

    The metrics are `loss`, the objective's value under noise, and `frozen_fraction`.
    """
    targets = batch[1]
    if recipe.transform:
        key = streams.user_key(state.key, streams.TRANSFORM, state.step)
        batch = _transformed(key, recipe, batch)
    with jax.default_matmul_precision(recipe.precision), _explaining_new_targets(targets, batch[1]):
        state, metrics = recipe.step(state, recipe, batch)
    return _with_scored_buffers(state, recipe, batch), metrics


def dense_step(state: TrainState, recipe: "Recipe", batch: Batch) -> tuple[TrainState, Metrics]:
    """Draws masks, back-propagates through the whole model, and updates.

    This is the default `Recipe.step`. A step of your own can call it; `train_step` would recurse.
    """
    model, noise = recipe.model, recipe.noise_at(state.step)
    key = streams.stream(state.key, streams.MASKS, state.step)
    masks = masking.draw(key, model, noise, state.params, len(batch[0]))

    def grad(params: Params) -> tuple[Params, Aux]:
        weights = rounded(params, recipe)
        grads, aux = jax.grad(batch_loss, has_aux=True)(weights, state, recipe, batch, masks)
        return optax.tree.cast_like(grads, state.params), aux

    with jax.default_matmul_precision(recipe.precision):
        result = recipe.gradient(grad, state.params)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Aux)):
        raise InputError("The recipe's gradient must return (grads, aux), with the aux of grad.")
    grads, (loss, buffers, passes) = result
    active = masking.active_in_any(model, noise, state.params, passes)
    return descend(state.replace(buffers=buffers), recipe, grads, active, loss)


def batch_loss(
    weights: Params, state: TrainState, recipe: "Recipe", batch: Batch, masks: Masks | None = None
) -> tuple[jax.Array, Aux]:
    """The objective at `weights`. `masks` are those of its first noisy pass, if they are drawn."""
    model, noise = recipe.model, recipe.noise_at(state.step)
    noisy_passes: list[tuple[WhichMasks, int]] = []  # Each with its number of examples.

    def randomness(which: WhichMasks, examples: int) -> tuple[Masks | None, jax.Array]:
        """A pass's masks, and the key of the model's own draws."""
        if which is None:
            return masking.mean(model, noise, weights), _keys_of_a_pass(state, 0)[1]
        of_masks, of_model = _keys_of_a_pass(state, which)
        if _is_first(which) and masks is not None and examples == len(batch[0]):
            return masks, of_model
        return masking.draw(of_masks, model, noise, state.params, examples), of_model

    def run(x: jax.Array, which: WhichMasks) -> tuple[jax.Array, Buffers]:
        all_masks, key = randomness(which, len(x))
        # A key may belong to a transformation inside the objective, so it is kept only if needed.
        if isinstance(which, int) or (which is not None and freezes(state.opt_state)):
            noisy_passes.append((which, len(x)))
        params, unit_masks = masking.apply_to_weights(model, noise, weights, all_masks)
        x = x if model.integer_inputs or named(recipe.task).takes_ids else rounded(x, recipe)
        outputs, buffers = model.forward(
            params, state.buffers, x, masks=unit_masks, key=key, train=which is not None
        )
        outputs = outputs.astype(jnp.promote_types(outputs.dtype, jnp.float32))
        return outputs, optax.tree.cast_like(buffers, state.buffers)

    def loss(outputs: jax.Array, targets: jax.Array) -> jax.Array:
        return named(recipe.task).weighted(checked_loss(recipe)(outputs, targets), targets)

    def objective(*batch: Tree) -> Tree:
        key = functools.partial(streams.user_key, state.key, streams.OBJECTIVE, state.step)
        noisy_passes.clear()
        with jax.default_matmul_precision(recipe.precision):
            return recipe.objective(Forward(run, key, recipe.task), with_mixed_targets(loss), batch)

    if isinstance(batch[1], Mixed):
        named(recipe.task).refuse("mixup")
    if recipe.objective is not mean_loss and getattr(batch[1], "dtype", None) == jnp.float32:
        refuse_crossed_examples(objective, *batch, "The objective")
    result = objective(*batch)
    if not (isinstance(result, tuple) and len(result) == 2 and jnp.ndim(result[0]) == 0):
        raise InputError(
            f"The objective returned shapes {jax.tree.map(jnp.shape, result)}. Return (one number, "
            "buffers), with the buffers that forward gave."
        )
    # Drawn again out here, since a pass may have run inside a transformation of the objective's.
    of_passes = [randomness(which, examples)[0] for which, examples in noisy_passes]
    return result[0], Aux(*result, of_passes or [masks])


def _is_first(which: WhichMasks) -> bool:
    return isinstance(which, int) and which == 0


def _keys_of_a_pass(state: TrainState, which: int | jax.Array) -> Sequence[jax.Array]:
    """For its masks, and for the model's own draws."""
    if _is_first(which):
        return [streams.stream(state.key, of, state.step) for of in (streams.MASKS, streams.MODEL)]
    if isinstance(which, int):
        which = jax.random.fold_in(streams.stream(state.key, streams.PASSES, state.step), which)
    return list(jax.random.split(which))


def scored(state: TrainState, recipe: "Recipe") -> tuple[Params, Buffers]:
    """What is evaluated and kept: the trained weights, unless the recipe or its rule has others."""
    buffers = state.scored_buffers if jax.tree.leaves(state.scored_buffers) else state.buffers
    if recipe.scored_params:
        return recipe.scored_params(state), buffers
    return optimizer.scored_params(state.params, state.opt_state), buffers


def _with_scored_buffers(state: TrainState, recipe: "Recipe", batch: Batch) -> TrainState:
    """Averaged weights need BatchNorm statistics of their own, so they make a pass too."""
    if not jax.tree.leaves(state.scored_buffers):
        return state
    params, buffers = scored(state, recipe)
    one_pass = dataclasses.replace(recipe, objective=mean_loss)
    _, aux = batch_loss(rounded(params, recipe), state.replace(buffers=buffers), one_pass, batch)
    return state.replace(scored_buffers=aux.buffers)


@contextlib.contextmanager
def _explaining_new_targets(before: Tree, after: Tree) -> Iterator[None]:
    """Code that expects the data's own targets fails obscurely on a transform's."""
    try:
        yield
    except (TypeError, IndexError, AttributeError) as error:
        if isinstance(after, Mixed):
            now = "a Mixed(first, second, share), as mixup does"
        elif jax.tree.map(jax.typeof, after) != jax.tree.map(jax.typeof, before):
            now = f"{jax.tree.map(jax.typeof, after)}"
        else:
            raise
        if isinstance(error, jax.errors.JAXTypeError):  # That is about a traced value.
            raise
        raise InputError(
            f"The transform turns the targets into {now}, and the step then fails with "
            f"{type(error).__name__}: {error}. Pass targets only to the loss that the objective "
            "is given, and put any weights of classes in Model.loss."
        ) from error


def checked_loss(recipe: "Recipe") -> Loss:
    def loss(outputs: jax.Array, targets: jax.Array) -> jax.Array:
        if recipe.model.loss is default_loss:
            return default_loss(outputs, targets, recipe.task)
        refuse_crossed_examples(recipe.model.loss, outputs, targets, "The model's loss")
        return recipe.model.loss(outputs, targets)

    return loss


def descend(
    state: TrainState, recipe: "Recipe", grads: Params, active: Params, loss: jax.Array
) -> tuple[TrainState, Metrics]:
    """Applies the update rule. If it ignores `active`, the compiler drops that work."""
    grads = optax.tree.cast_like(grads, state.params)
    with jax.default_matmul_precision("float32"):
        updates, opt_state = optimizer.update(
            recipe.optimizer, grads, state.opt_state, state.params, active=active, value=loss
        )
    params = optax.apply_updates(state.params, updates)
    state = state.replace(params=params, opt_state=opt_state, step=state.step + 1)
    frozen = optimizer.frozen_fraction(opt_state, active, params)
    return state, {"loss": loss, "frozen_fraction": frozen}


def _transformed(key: jax.Array, recipe: "Recipe", batch: Batch) -> Batch:
    assert recipe.transform
    with jax.default_matmul_precision(recipe.precision):
        changed = recipe.transform(key, batch)
    if not (isinstance(changed, tuple | list) and len(changed) == 2):
        raise InputError("The transform did not return a batch. Return (x, targets).")
    return changed


def rounded(tree: Tree, recipe: "Recipe") -> Tree:
    """The tree's floats at the precision of the products."""
    if recipe.precision != "bfloat16":
        return tree
    if tree is recipe._rounded[0]:
        return recipe._rounded[1]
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
        gradient: `(grad, params) -> (grads, aux)`; by default `grad(params)`. `grad` differentiates
            this step's objective, on this step's batch and masks, at the weights that it is given.
        probes: `{name: fn(state, recipe, batch)}`: numbers to record at each evaluation, on a
            fixed batch of training rows. They never change a run.
        metrics: `{name: fn}` or `{name: Metric}`, with `fn(outputs, targets)` over a split.
        scored_params: `state -> params`, if other weights than the trained ones are to be
            evaluated and kept, such as an average in the optimiser's state.
        task: As in `Dataset.from_arrays`. `sweep` and `train` take it from their data. Elsewhere,
            None means one class or one number an example, as the outputs' shape shows.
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
    scored_params: Callable[[TrainState], Params] | None = None
    task: str | None = None
    gradient: Callable[[Gradient, Params], tuple[Params, Aux]] = plain_gradient
    probes: Mapping[str, Callable] = dataclasses.field(default_factory=dict, hash=False)
    # The current weights, and the same in bfloat16, if the loop has rounded them in advance.
    _rounded: tuple = dataclasses.field(default=(None, None), repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.task is not None:
            check_choice("task", self.task, TASKS)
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


def _takes_a_step(function: object) -> bool:
    """A function whose first argument is `keep` is a kind of noise that was not called."""
    return callable(function) and list(inspect.signature(function).parameters)[:1] != ["keep"]


def init_state(key: jax.Array, recipe: Recipe) -> TrainState:
    """Starts a run. `jax.random.key(seed)` gives the run that a sweep makes of that seed."""
    return state_from_root(streams.root(key), recipe)


def state_from_root(root: jax.Array, recipe: Recipe) -> TrainState:
    key = streams.stream(root, streams.WEIGHTS)
    params = recipe.model.init(key)
    state = TrainState(
        params=params,
        buffers=recipe.model.init_buffers(key),
        opt_state=optimizer.start(recipe.optimizer, params),
        step=jnp.zeros((), jnp.int32),
        key=root,
    )
    scores_other_weights = recipe.scored_params or scored(state, recipe)[0] is not params
    if jax.tree.leaves(state.buffers) and scores_other_weights:
        return state.replace(scored_buffers=state.buffers)
    return state


def _restore(like: TrainState, saved: dict[str, Tree]) -> TrainState:
    """A state that an earlier version saved may lack the buffers, or have a field that is gone."""
    saved = {"buffers": {}} | {name: saved[name] for name in saved if name in vars(like)}
    saved.setdefault("scored_buffers", saved["buffers"] if like.scored_buffers else {})
    return like.replace(**serialization.from_state_dict(vars(like), saved))


serialization.register_serialization_state(
    TrainState, lambda state: serialization.to_state_dict(vars(state)), _restore, override=True
)
