"""Predictions and their scores, by the mean mask or by Monte-Carlo averaging."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdrop.core import streams
from jaxdrop.core.metrics import RMSE, Linearised, as_metrics
from jaxdrop.core.model import is_regression, misclassified
from jaxdrop.core.noise import own_dropout
from jaxdrop.data.dataset import Dataset
from jaxdrop.errors import InputError, warn
from jaxdrop.training import masks as masking
from jaxdrop.training.optimizer import scored_params
from jaxdrop.training.state import Batch, Metrics, TrainState
from jaxdrop.training.step import Recipe

BLOCK = 1000  # Examples at a time, which bounds the memory that evaluation needs.
_BLOCK_OUTPUTS = 250_000  # Likewise, where there are many classes.


class Evaluation(NamedTuple):
    """`metrics` are named like `test_error`. The rest is for the test examples."""

    metrics: Metrics
    predictions: jax.Array | None
    scores: Metrics


def evaluate(
    state: TrainState,
    recipe: Recipe,
    batch: Batch,
    *,
    key: jax.Array | None = None,
    samples: int = 1,
) -> Metrics:
    """The `loss` (in nats), `error` and `Recipe.metrics` of what `predict` gives, on any batch.

    In regression there is `rmse` in place of `error`, in the units of the batch's targets.
    """
    return _score(recipe, _outputs(state, recipe, key, samples, len(batch[0])), batch)[0]


def predict(
    state: TrainState,
    recipe: Recipe,
    x: jax.typing.ArrayLike,
    *,
    key: jax.Array | None = None,
    samples: int = 1,
) -> jax.Array:
    """Probabilities `[batch, classes]`; `[batch]` for logistic regression; values in regression.

    Without a key each mask is replaced by its mean. With one, the answers of `samples` noisy
    passes are averaged, and every example draws its own masks.
    """
    x = jnp.asarray(x)
    outputs = _outputs(state, recipe, key, samples, len(x))
    return _in_blocks(lambda rows, x: _answers(outputs(rows, x)), (x,), BLOCK)


def evaluate_splits(state: TrainState, recipe: Recipe, data: Dataset) -> Evaluation:
    """Scores every split. A regression's loss and predictions are standardised, its metrics not."""
    found = Evaluation({}, None, {})
    outputs = _outputs(state, recipe, None, 1, 0)
    for split, batch in data.splits.items():
        metrics, scores, answers = _score(recipe, outputs, batch, data, split)
        found.metrics.update({f"{split}_{name}": value for name, value in metrics.items()})
        if split == "test":
            found = found._replace(predictions=answers, scores=scores)
    return found


def _score(
    recipe: Recipe, outputs: Callable, batch: Batch, data: Dataset | None = None, split: str = ""
) -> tuple[Metrics, Metrics, jax.Array]:
    """Each metric, the examples' scores that it is the mean of, and the predictions."""
    model, (x, targets) = recipe.model, map(jnp.asarray, batch)
    own_units = data.preprocessing.own_units if data else lambda y: y
    scale = data.preprocessing.target_divisor if data else None
    metrics = as_metrics(recipe.metrics)

    def block(rows: jax.Array, x: jax.Array, targets: jax.Array) -> Any:
        y = outputs(rows, x)
        scores = {"loss": model.loss(y, targets)}
        if not is_regression(y) or model.error is not misclassified:
            scores["error"] = model.error(y, targets)
        # A loss may give one number for a batch, which then stands for each of its examples.
        scores = {k: _one_a_row(v, len(x)) for k, v in scores.items()}
        return scores, _answers(y), y if metrics or "error" not in scores else None

    classes = data.num_classes if data else 1
    size = min(BLOCK, max(_BLOCK_OUTPUTS // classes, 1))
    scores, answers, whole = _in_blocks(block, (x, targets), size)
    padding = data.padding(split) if data else None
    real = jnp.arange(len(x)) < len(x) - (0 if padding is None else padding.rows)
    values: Metrics = {}
    biases: Metrics = {}
    most = None if padding is None else padding.most
    for name, metric in (({} if "error" in scores else {"rmse": RMSE}) | metrics).items():
        # RMSE does without the target's offset, beside which float32 could lose the errors.
        units = own_units if metric is not RMSE else lambda y: y * (1 if scale is None else scale)
        found = metric.over(units(whole), units(targets), real, most)
        (scores if found.ndim else values)[name] = found
        if isinstance(metric, Linearised) and metric.bias:
            biases[f"{name}/bias"] = metric.bias(whole, targets, real)
    where = None if padding is None else real
    values |= {name: jnp.mean(v, dtype=jnp.float32, where=where) for name, v in scores.items()}
    return values, scores | biases, answers


def _one_a_row(scores: jax.Array, rows: int) -> jax.Array:
    if scores.ndim > 1:
        return scores.reshape(rows, -1).mean(axis=1)
    return jnp.broadcast_to(scores, (rows,))


def _answers(outputs: jax.Array) -> jax.Array:
    if is_regression(outputs):
        return outputs[:, 0]
    return jax.nn.sigmoid(outputs) if outputs.ndim == 1 else jax.nn.softmax(outputs)


def _outputs(
    state: TrainState, recipe: Recipe, key: jax.Array | None, samples: int, examples: int
) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """`(row numbers, x) -> outputs`. Each example is passed alone, so none affects another."""
    if samples < 1 or (samples > 1 and key is None):
        raise InputError(f"samples is {samples}. Give 1, or more together with a key.")
    model, params = recipe.model, scored_params(state)
    noise = recipe.noise_at(jnp.maximum(state.step - 1, 0))  # The one that it last trained with.
    if key is not None and noise is None:
        noise = own_dropout(model.sites)

    def one(example: jax.Array, masks: Any, key: jax.Array) -> jax.Array:
        weights, masks = masking.apply_to_weights(model, noise, params, masks)
        with jax.default_matmul_precision("float32"):
            return model.forward(
                weights, state.buffers, example[None], masks=masks, key=key, train=False
            )[0][0]

    if key is None or noise is None:
        mean = masking.mean(model, noise, params)
        own = streams.stream(state.key, streams.MODEL, state.step)
        return jax.vmap(lambda row, example: one(example, mean, jax.random.fold_in(own, row)))

    sites, keys = masking.sites_of(model, noise, params), jax.random.split(key, examples)
    if skipped := [site.name for site in sites if site.training_only]:
        warn(
            f"The module calls {', '.join(skipped)} only in training, so samples leave that noise "
            "out and their spread is too small. Call it always, with deterministic=not train."
        )

    def averaged(keyed: tuple[jax.Array, jax.Array]) -> jax.Array:
        key, example = keyed
        y = jax.lax.map(
            lambda key: one(example, tuple(noise.sample(key, sites, 1)), key),
            jax.random.split(key, samples),
        )
        if is_regression(y):
            return y.mean(axis=0)
        if y.ndim == 1:
            return _log_mean(jax.nn.log_sigmoid(y)) - _log_mean(jax.nn.log_sigmoid(-y))
        return _log_mean(jax.nn.log_softmax(y))

    # An example with masks over weights needs a copy of the weights, so those go a few at a time.
    together = 8 if any(site.weight for site in sites) else BLOCK
    return lambda rows, x: jax.lax.map(averaged, (keys[rows], x), batch_size=together)


def _log_mean(logs: jax.Array) -> jax.Array:
    return jax.nn.logsumexp(logs, axis=0) - math.log(len(logs))


def _in_blocks(function: Callable, arrays: tuple, most: int) -> Any:
    """`function(row numbers, *arrays)`, on equal blocks of rows, of which the last may overlap.

    Unlike `lax.map`, this compiles the function once and writes its results in place.
    """
    total = len(arrays[0])
    if total <= most:
        return function(jnp.arange(total), *arrays)
    count = math.ceil(total / most)
    size = math.ceil(total / count)

    @jax.jit
    def block(start: jax.Array) -> Any:
        parts = (jax.lax.dynamic_slice_in_dim(array, start, size) for array in arrays)
        return function(start + jnp.arange(size), *parts)

    def fill(number: jax.Array, results: Any) -> Any:
        start = jnp.minimum(number * size, total - size).astype(jnp.int32)
        return jax.tree.map(
            lambda whole, part: jax.lax.dynamic_update_slice_in_dim(whole, part, start, 0),
            results,
            block(start),
        )

    like = jax.eval_shape(block, jnp.int32(0))
    empty = jax.tree.map(lambda part: jnp.zeros((total, *part.shape[1:]), part.dtype), like)
    return jax.lax.fori_loop(0, count, fill, empty)
