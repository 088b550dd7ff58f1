"""Predictions and their scores, by the mean mask or by Monte-Carlo averaging."""

import math

import jax
import jax.numpy as jnp

from jaxdrop.data.dataset import Dataset
from jaxdrop.errors import InputError
from jaxdrop.training.recipe import Recipe
from jaxdrop.training.state import Batch, Metrics, TrainState

_BATCH = 1000  # Bounds the memory that evaluation needs.


def evaluate(
    state: TrainState,
    recipe: Recipe,
    batch: Batch,
    *,
    key: jax.Array | None = None,
    samples: int = 1,
) -> Metrics:
    """The mean `loss` (in nats) and `error` of what `predict` gives, on a batch of any size."""
    return _score(recipe, _logits(state, recipe, batch[0], key, samples), batch[1])


def predict(
    state: TrainState,
    recipe: Recipe,
    x: jax.typing.ArrayLike,
    *,
    key: jax.Array | None = None,
    samples: int = 1,
) -> jax.Array:
    """Probabilities: `[batch, classes]`, or `[batch]` for logistic regression.

    Without a key each mask is replaced by its mean. With one, the probabilities of `samples`
    noisy passes are averaged, and every example draws its own masks.
    """
    return _probabilities(_logits(state, recipe, x, key, samples))


def evaluate_splits(
    state: TrainState, recipe: Recipe, data: Dataset
) -> tuple[Metrics, jax.Array | None]:
    """Every split's scores, named like `test_error`, and the test set's probabilities."""
    metrics: Metrics = {}
    predictions = None
    for split, (x, labels) in data.splits.items():
        logits = _logits(state, recipe, x, None, 1)
        metrics |= {f"{split}_{k}": v for k, v in _score(recipe, logits, labels).items()}
        if split == "test":
            predictions = _probabilities(logits)
    return metrics, predictions


def _score(recipe: Recipe, logits: jax.Array, labels: jax.Array) -> Metrics:
    return {
        "loss": jnp.mean(recipe.model.loss(logits, labels)),
        "error": jnp.mean(recipe.model.error(logits, labels), dtype=jnp.float32),
    }


def _probabilities(logits: jax.Array) -> jax.Array:
    return jax.nn.sigmoid(logits) if logits.ndim == 1 else jax.nn.softmax(logits)


def _logits(
    state: TrainState, recipe: Recipe, x: jax.typing.ArrayLike, key: jax.Array | None, samples: int
) -> jax.Array:
    if samples < 1 or (samples > 1 and key is None):
        raise InputError(f"samples is {samples}. Give 1, or more together with a key.")
    model, noise, x = recipe.model, recipe.noise_at(state.step), jnp.asarray(x)

    def forward(example: jax.Array, masks: tuple | None) -> jax.Array:
        with jax.default_matmul_precision("float32"):
            return model.apply(state.params, example[None], masks)[0]

    if key is None or noise is None:
        mean = None if noise is None else tuple(noise.mean(model.sites))
        return jax.lax.map(lambda example: forward(example, mean), x, batch_size=_BATCH)

    def averaged(keyed: tuple[jax.Array, jax.Array]) -> jax.Array:
        key, example = keyed
        logits = jax.lax.map(
            lambda key: forward(example, tuple(noise.sample(key, model.sites, 1))),
            jax.random.split(key, samples),
        )
        if logits.ndim == 1:
            return _log_mean(jax.nn.log_sigmoid(logits)) - _log_mean(jax.nn.log_sigmoid(-logits))
        return _log_mean(jax.nn.log_softmax(logits))

    return jax.lax.map(averaged, (jax.random.split(key, len(x)), x), batch_size=_BATCH)


def _log_mean(logs: jax.Array) -> jax.Array:
    return jax.nn.logsumexp(logs, axis=0) - math.log(len(logs))
