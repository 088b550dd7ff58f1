"""Predictions and their scores, by the mean mask or by Monte-Carlo averaging."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxdrop import limits
from jaxdrop.core import streams
from jaxdrop.core.broadcasting import refuse_crossed_examples
from jaxdrop.core.metrics import (
    RMSE,
    Linearised,
    Metric,
    as_metrics,
    perplexity_scores,
    weighted_scores,
)
from jaxdrop.core.model import Batch, Masks, Metrics, Model, Tree
from jaxdrop.core.noise import own_dropout
from jaxdrop.core.tasks import default_error, default_loss, named, task_of
from jaxdrop.data.dataset import Dataset, reported_targets
from jaxdrop.errors import InputError
from jaxdrop.training import masking
from jaxdrop.training.step import Recipe, TrainState, checked_loss, scored

BLOCK = 1000  # Examples at a time, which bounds the memory that evaluation needs.
# Likewise, where there are many classes or positions. With five times as many, a search of small
# transformers took 1.8 times as long to score, and left 2 GB of freed memory in the allocator.
_BLOCK_OUTPUTS = 50_000

Outputs = Callable[[jax.Array, jax.Array], jax.Array]  # (row numbers, x) -> outputs


class Evaluation(NamedTuple):
    """Each metric, the examples' scores that it is the mean of, and the predictions."""

    metrics: Metrics
    scores: Metrics
    predictions: jax.Array | None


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
    Tokens add `perplexity`.
    """
    return _score(recipe, _outputs(state, recipe, key, samples, len(batch[0])), batch).metrics


def predict(
    state: TrainState,
    recipe: Recipe,
    x: jax.typing.ArrayLike,
    *,
    key: jax.Array | None = None,
    samples: int = 1,
) -> jax.Array:
    """Probabilities `[batch, classes]`; `[batch]` for logistic regression; values in regression.

    Several labels or numbers give `[batch, targets]`, and tokens the likeliest id at each position.

    Without a key each mask is replaced by its mean. With one, the answers of `samples` noisy
    passes are averaged, and every example draws its own masks.
    """
    return answers(state, recipe, jnp.asarray(x), key, samples, in_full=False)


def answers(
    state: TrainState,
    recipe: Recipe,
    x: jax.Array,
    key: jax.Array | None,
    samples: int = 1,
    *,
    in_full: bool = True,
) -> jax.Array:
    """`predict`, but in full where that gives only the likeliest, so that it can be averaged."""
    outputs = _outputs(state, recipe, key, samples, len(x))

    def block(rows: jax.Array, x: jax.Array) -> jax.Array:
        y = outputs(rows, x)
        task = task_of(y, recipe.task)
        return task.answers(y) if in_full else task.predictions(y)

    return _in_blocks(block, (x,), _block_for(recipe, outputs, x, 1))


def block_size(outputs: int) -> int:
    """The examples that are evaluated at a time, if each has so many outputs."""
    return min(BLOCK, max(_BLOCK_OUTPUTS // outputs, 1))


def _block_for(recipe: Recipe, outputs: Outputs, x: jax.Array, classes: int) -> int:
    if named(recipe.task).large_outputs:
        return block_size(jax.eval_shape(outputs, jnp.arange(1), x[:1]).size)
    return block_size(classes)


def evaluate_splits(state: TrainState, recipe: Recipe, data: Dataset) -> Evaluation:
    """Every split's metrics, named like `test_error`, with the test set's scores and predictions.

    A regression's loss and predictions are standardised, and its other metrics are not.
    """
    outputs = _outputs(state, recipe, None, 1, 0)
    metrics: Metrics = {}
    of_test = Evaluation({}, {}, None)
    for split, batch in data.splits.items():
        padding = data.paddings[split] if data.paddings else None
        mask = jnp.arange(len(batch.x)) < len(batch.x) - padding.rows if padding else None
        evaluation = _score(recipe, outputs, batch, data, mask, padding.most if padding else 0)
        metrics |= {f"{split}_{name}": value for name, value in evaluation.metrics.items()}
        of_test = evaluation if split == "test" else of_test
    return of_test._replace(metrics=metrics)


@jax.default_matmul_precision("float32")
def _score(
    recipe: Recipe,
    outputs: Outputs,
    batch: Batch,
    data: Dataset | None = None,
    mask: jax.Array | None = None,
    most_padding: int = 0,
) -> Evaluation:
    """Over the rows in the `mask`, or all. Up to `most_padding` last rows may be outside it."""
    model, (x, targets) = recipe.model, map(jnp.asarray, batch)
    kind, metrics = named(recipe.task), as_metrics(recipe.metrics)
    by_block, metrics = (metrics, {}) if kind.large_outputs else ({}, metrics)
    names = reported_targets(data) if data else {}

    def block(rows: jax.Array, x: jax.Array, targets: jax.Array) -> Tree:
        y = outputs(rows, x)
        task, scores = task_of(y, recipe.task), _block_scores(recipe, by_block, y, targets)
        if names and jnp.shape(scores.get("error", 0)) == targets.shape:
            scores |= {name: scores["error"][:, i] for name, i in names.items()}
        if task.counted:
            scores = {name: task.sums(values, targets) for name, values in scores.items()}
        else:
            scores = {name: _one_a_row(values, len(x)) for name, values in scores.items()}
        return scores, task.predictions(y), y if metrics or not task.error else None

    size = _block_for(recipe, outputs, x, data.num_classes if data else 1)
    scores, predictions, y = _in_blocks(block, (x, targets), size)
    counted = jnp.ones(len(x), bool) if mask is None else mask
    values: Metrics = {}
    extras: Metrics = {}
    if y is not None and not task_of(y, recipe.task).error:
        metrics = {"rmse": RMSE} | metrics
        for name, i in names.items():
            unit = data.preprocessing.target_divisor[i]  # type: ignore[union-attr]
            scores[name] = unit * RMSE.over(y[:, i], targets[:, i], counted, 0)
    if kind.counted:
        counts = kind.counted(targets).sum(axis=1, dtype=jnp.float32)
        extras = {"loss/sum": scores["loss"], "loss/count": counts}
        scores = {name: weighted_scores(sums, counts, counted) for name, sums in scores.items()}
    if kind.perplexity and model.loss is default_loss:
        scores.setdefault("perplexity", perplexity_scores(scores["loss"], counted))
    for name, metric in metrics.items():
        pair = metric_arguments(metric, model, y, targets, data)
        result = metric.over(*pair, counted, most_padding)
        if result.ndim:
            scores[name] = result.mean(axis=1) if result.ndim > 1 else result
        else:
            values[name] = result
        if isinstance(metric, Linearised) and metric.bias:
            extras[f"{name}/bias"] = metric.bias(*pair, counted)
    values |= {name: jnp.mean(v, dtype=jnp.float32, where=mask) for name, v in scores.items()}
    return Evaluation(values, scores | extras, predictions)


def _block_scores(
    recipe: Recipe, metrics: dict[str, Metric], y: jax.Array, targets: jax.Array
) -> Metrics:
    model, scores = recipe.model, {"loss": checked_loss(recipe)(y, targets)}
    if model.error is not default_error:
        refuse_crossed_examples(model.error, y, targets, "The model's error")
        scores["error"] = model.error(y, targets)
    elif task_of(y, recipe.task).error:
        scores["error"] = default_error(y, targets, recipe.task)
    for name, metric in metrics.items():
        scores[name] = metric.over(y, targets, jnp.ones(len(y), bool), 0)
        if not scores[name].ndim:
            raise InputError(
                f"The metric {name} gives one number, which needs a whole split's logits, and "
                "those are too many to hold. Return one value an example, or one a token."
            )
    return scores


def metric_arguments(
    metric: Metric, model: Model, outputs: jax.Array, targets: jax.Array, data: Dataset | None
) -> Batch:
    """Numbers in their own units. With one logit, built-in metrics get 1 for the positive class."""
    if outputs.ndim == 1 and isinstance(metric, Linearised) and metric is not RMSE:
        return outputs, model.is_positive(targets).astype(jnp.int32)
    if data is None or (fitted := data.preprocessing).target_divisor is None:
        return outputs, targets
    if metric is not RMSE:
        return fitted.own_units(outputs), fitted.own_units(targets)
    if targets.ndim > 1:  # Several numbers share no unit but their standard deviations.
        return outputs, targets
    # Without the offset, beside which float32 could lose the errors.
    return outputs * fitted.target_divisor, targets * fitted.target_divisor


def _one_a_row(scores: jax.Array, rows: int) -> jax.Array:
    """A loss may give one number for a batch, which then stands for each of its examples."""
    if scores.ndim > 1:
        return scores.reshape(rows, -1).mean(axis=1)
    return jnp.broadcast_to(scores, (rows,))


def _outputs(
    state: TrainState, recipe: Recipe, key: jax.Array | None, samples: int, examples: int
) -> Outputs:
    """Each example is passed alone, so none affects another."""
    if samples < 1 or (samples > 1 and key is None):
        raise InputError(f"samples is {samples}. Give 1, or more together with a key.")
    limits.check(samples, limits.SAMPLES, "samples", "Use fewer.")
    model, (params, buffers) = recipe.model, scored(state, recipe)
    noise = recipe.noise_at(jnp.maximum(state.step - 1, 0))  # The one that it last trained with.
    if key is not None and noise is None:
        noise = own_dropout(model.sites)

    def one(example: jax.Array, masks: Masks | None, key: jax.Array) -> jax.Array:
        weights, masks = masking.apply_to_weights(model, noise, params, masks)
        with jax.default_matmul_precision("float32"):
            return model.forward(
                weights, buffers, example[None], masks=masks, key=key, train=False
            )[0][0]

    if key is None or noise is None:
        mean = masking.mean(model, noise, params)
        model_key = streams.stream(state.key, streams.MODEL, state.step)
        return jax.vmap(lambda row, example: one(example, mean, jax.random.fold_in(model_key, row)))

    sites, keys = masking.sites_of(model, noise, params), jax.random.split(key, examples)
    if skipped := [site.name for site in sites if site.training_only]:
        raise InputError(
            f"The module calls {', '.join(skipped)} only in training, so samples would lack that "
            "noise and its spread. Call it always, with deterministic=not train."
        )

    def averaged(keyed: tuple[jax.Array, jax.Array]) -> jax.Array:
        key, example = keyed
        y = jax.lax.map(
            lambda key: one(example, tuple(noise.sample(key, sites, 1)), key),
            jax.random.split(key, samples),
        )
        return task_of(y, recipe.task).average(y)

    # An example with masks over weights needs a copy of the weights, so those go a few at a time.
    together = 8 if any(site.weight for site in sites) else BLOCK
    return lambda rows, x: jax.lax.map(averaged, (keys[rows], x), batch_size=together)


def _in_blocks(function: Callable, arrays: tuple, most: int) -> Tree:
    """`function(row numbers, *arrays)`, on equal blocks of rows, of which the last may overlap.

    Unlike `lax.map`, this compiles the function once and writes its results in place.
    """
    total = len(arrays[0])
    if total <= most:
        return function(jnp.arange(total), *arrays)
    count = math.ceil(total / most)
    size = math.ceil(total / count)

    @jax.jit
    def block(start: jax.Array) -> Tree:
        parts = (jax.lax.dynamic_slice_in_dim(array, start, size) for array in arrays)
        return function(start + jnp.arange(size), *parts)

    def fill(number: jax.Array, results: Tree) -> Tree:
        start = jnp.minimum(number * size, total - size).astype(jnp.int32)
        return jax.tree.map(
            lambda whole, part: jax.lax.dynamic_update_slice_in_dim(whole, part, start, 0),
            results,
            block(start),
        )

    like = jax.eval_shape(block, jnp.int32(0))
    empty = jax.tree.map(lambda part: jnp.zeros((total, *part.shape[1:]), part.dtype), like)
    return jax.lax.fori_loop(0, count, fill, empty)
