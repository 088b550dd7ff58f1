"""What a model is asked to predict. Each kind of target is one `Task`."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdrop.errors import InputError

Loss = Callable[[jax.Array, jax.Array], jax.Array]  # (outputs, targets) -> one value an example


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task:
    """All that training, evaluation and the report need to know about a kind of target.

    Attributes:
        loss: What is minimised and reported, unless the model has its own.
        error: Likewise, the share of wrong answers. Numbers have none, and get the RMSE.
        answers: `outputs ->` probabilities, or values.
        log_probabilities: `outputs -> [..., classes]`, if the targets are classes.
        average: `[passes, ...] ->` the outputs whose answers are the mean of the passes'.
        metric: What a study is judged by, unless it says otherwise.
        guess: `(training targets, test targets) ->` that metric for a model that ignores inputs.
        guessed: What such a model answers, for people.
        standardised: Whether targets are trained on with zero mean and unit variance.
        stratified: Whether every split keeps the proportions of the targets' values.
    """

    loss: Loss
    error: Loss | None
    answers: Callable[[jax.Array], jax.Array]
    log_probabilities: Callable[[jax.Array], jax.Array] | None
    average: Callable[[jax.Array], jax.Array]
    metric: str
    guess: Callable[[np.ndarray, np.ndarray], float]
    guessed: str
    standardised: bool = False
    stratified: bool = False


def _log_mean(logs: jax.Array) -> jax.Array:
    return jax.nn.logsumexp(logs, axis=0) - math.log(len(logs))


def _mean_log_odds(logits: jax.Array) -> jax.Array:
    return _log_mean(jax.nn.log_sigmoid(logits)) - _log_mean(jax.nn.log_sigmoid(-logits))


CLASSES = Task(
    loss=optax.softmax_cross_entropy_with_integer_labels,
    error=lambda logits, labels: jnp.argmax(logits, axis=-1) != labels,
    answers=jax.nn.softmax,
    log_probabilities=jax.nn.log_softmax,
    average=lambda logits: _log_mean(jax.nn.log_softmax(logits)),
    metric="error",
    guess=lambda seen, tested: np.mean(tested != np.bincount(seen).argmax()),
    guessed="majority class",
    stratified=True,
)

# One class against the rest, with logits `[batch]`. The model's own loss says which class.
ONE_LOGIT = dataclasses.replace(
    CLASSES,
    error=lambda logits, labels: (logits > 0) != labels,
    answers=jax.nn.sigmoid,
    log_probabilities=lambda logits: jax.nn.log_sigmoid(jnp.stack([-logits, logits], axis=-1)),
    average=_mean_log_odds,
)

NUMBERS = Task(
    loss=lambda outputs, targets: optax.l2_loss(outputs[:, 0], targets),
    error=None,
    answers=lambda outputs: outputs[:, 0],
    log_probabilities=None,
    average=lambda outputs: outputs.mean(axis=0),
    metric="rmse",
    guess=lambda seen, tested: np.sqrt(np.mean((tested - seen.mean()) ** 2)),
    guessed="mean",
    standardised=True,
)

TASKS = {"classification": CLASSES, "regression": NUMBERS}


def task_of(outputs: jax.Array, name: str | None = None) -> Task:
    """The task of this name. For classes, or without a name, the outputs' shape decides."""
    if name is not None and TASKS[name] is not CLASSES:
        return TASKS[name]
    if outputs.ndim == 1:
        return ONE_LOGIT
    return NUMBERS if outputs.shape[1:] == (1,) else CLASSES


def default_loss(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    """The cross-entropy of whole-number labels, or `(y - t)**2 / 2` for real targets."""
    task = task_of(outputs)
    if task.standardised != jnp.issubdtype(targets.dtype, jnp.floating):
        raise InputError(
            f"The model returns {outputs.shape} for targets of type {targets.dtype}. Return "
            "logits [batch, classes] for classes, and [batch, 1] for regression."
        )
    return task.loss(outputs, targets)


def default_error(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """True where the likeliest class is not the label."""
    return (task_of(logits).error or CLASSES.error)(logits, labels)  # type: ignore[misc]


def log_probabilities(outputs: jax.Array, task: str | None, purpose: str) -> jax.Array:
    if (function := task_of(outputs, task).log_probabilities) is None:
        raise InputError(f"{purpose} needs classes, and this is regression. Leave it out.")
    return function(outputs)
