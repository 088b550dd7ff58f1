"""What a model is asked to predict. Each kind of target is one `Task`."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import special

from jaxdrop.core.task_interface import Decision, Loss, Shape, Task
from jaxdrop.errors import InputError, NoMeaning

PADDING = -1
_NO_TRANSFORMER = {"model=transformer": "it needs --task=tokens"}


def _log_mean(logs: jax.Array) -> jax.Array:
    return jax.nn.logsumexp(logs, axis=0) - math.log(len(logs))


def _mean_log_odds(logits: jax.Array) -> jax.Array:
    return _log_mean(jax.nn.log_sigmoid(logits)) - _log_mean(jax.nn.log_sigmoid(-logits))


def _entropy(probabilities: np.ndarray) -> np.ndarray:
    return special.entr(probabilities).sum(axis=-1)


def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """`-log softmax(logits)[label]`. An index would compile to a gather and a scatter."""
    is_label = jax.nn.one_hot(labels, logits.shape[-1], dtype=bool)
    return jax.nn.logsumexp(logits, axis=-1) - jnp.where(is_label, logits, 0).sum(axis=-1)


def _likeliest_class(mean: np.ndarray, spread: np.ndarray) -> Decision:
    probabilities = mean.astype(np.float32)
    return Decision(mean.argmax(axis=-1), probabilities, spread, _entropy(probabilities))


def _scores_of_frequencies(seen: np.ndarray, tested: np.ndarray) -> dict[str, float]:
    """A class that was never seen counts as seen once, so that its loss is finite."""
    counts = np.bincount(seen, minlength=tested.max() + 1)
    p, error = counts / len(seen), np.mean(tested != counts.argmax())
    loss = -np.log(np.maximum(p, 1 / len(seen)))[tested].mean()
    brier = np.sum(p**2) - 2 * p[tested].mean() + 1
    # Frequencies are perfectly calibrated, which must not reward divergence. A sure guess is not.
    return {"error": error, "loss": loss, "brier": brier, "auc": 0.5, "calibration": error}


def _scores_by_label(seen: np.ndarray, tested: np.ndarray) -> dict[str, float]:
    each = list(map(_scores_of_frequencies, seen.T, tested.T))
    return {name: float(np.mean([scores[name] for scores in each])) for name in each[0]}


CLASSES = Task(
    loss=_cross_entropy,
    error=lambda logits, labels: jnp.argmax(logits, axis=-1) != labels,
    answers=jax.nn.softmax,
    log_probabilities=jax.nn.log_softmax,
    average=lambda logits: _log_mean(jax.nn.log_softmax(logits)),
    decide=_likeliest_class,
    output_shape=lambda _, classes: (classes,),
    metric="error",
    guess=_scores_of_frequencies,
    guessed="majority class",
    about="{} classes".format,
    refuses=_NO_TRANSFORMER,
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


def _squared_loss(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    if targets.ndim == 1:
        return optax.l2_loss(outputs[:, 0], targets)
    return optax.l2_loss(outputs, targets).mean(axis=1)


def _scores_of_the_mean(seen: np.ndarray, tested: np.ndarray) -> dict[str, float]:
    """The loss is standardised. So is the RMSE of several numbers, which share no unit."""
    errors = tested - seen.mean(axis=0)
    standard = errors / np.where(np.ptp(seen, axis=0) > 0, seen.std(axis=0), 1)
    rmse = np.sqrt(np.mean((standard if seen.ndim > 1 else errors) ** 2))
    return {"rmse": rmse, "loss": np.mean(standard**2) / 2}


NUMBERS = Task(
    loss=_squared_loss,
    error=None,
    answers=lambda outputs: outputs[:, 0] if outputs.shape[1:] == (1,) else outputs,
    log_probabilities=None,
    average=lambda outputs: outputs.mean(axis=0),
    decide=lambda mean, spread: Decision(
        mean, np.empty((len(mean), 0)), spread, np.zeros(len(mean))
    ),
    output_shape=lambda targets, _: targets or (1,),
    metric="rmse",
    guess=_scores_of_the_mean,
    guessed="mean",
    about=lambda count: "regression" if count == 1 else f"regression of {count} numbers",
    refuses=_NO_TRANSFORMER
    | dict.fromkeys(("label_smoothing", "virtual_adversarial"), "it needs classes")
    | {"model=logistic": "it needs classes. Use linear"},
    learning_rate=0.01,
    standardised=True,
)


def _likely_labels(mean: np.ndarray, spread: np.ndarray) -> Decision:
    p = mean.astype(np.float32)
    return Decision((mean > 0.5).astype(int), p, spread, _entropy(p) + _entropy(1 - p))


# Each label is a logit of its own.
LABELS = dataclasses.replace(
    ONE_LOGIT,
    loss=optax.sigmoid_binary_cross_entropy,
    counted=lambda labels: jnp.ones(labels.shape, bool),
    decide=_likely_labels,
    output_shape=lambda targets, _: targets,
    guess=_scores_by_label,
    guessed="commoner value of each label",
    about="{} labels".format,
    refuses=_NO_TRANSFORMER | {"model=logistic": "it has one output. Use linear"},
    stratified=False,
)


def _likeliest_ids(mean: np.ndarray, spread: np.ndarray) -> Decision:
    ids = mean.argmax(axis=-1)
    p, its_spread = (np.take_along_axis(a, ids[..., None], -1)[..., 0] for a in (mean, spread))
    return Decision(ids, p.astype(np.float32), its_spread, _entropy(mean).astype(np.float32))


def _scores_of_tokens(seen: np.ndarray, tested: np.ndarray) -> dict[str, float]:
    scores = _scores_of_frequencies(seen[seen != PADDING], tested[tested != PADDING])
    return scores | {"perplexity": np.exp(scores["loss"])}


TOKENS = dataclasses.replace(
    CLASSES,
    loss=lambda logits, ids: CLASSES.loss(logits, jnp.maximum(ids, 0)),
    counted=lambda ids: ids > PADDING,
    decide=_likeliest_ids,
    output_shape=lambda targets, classes: (*targets, classes),
    metric="loss",
    guess=_scores_of_tokens,
    guessed="frequency of each token",
    about="tokens of {:,} classes".format,
    refuses=dict.fromkeys(
        ("mixup", "shift", "adversarial", "virtual_adversarial"),
        "tokens are ids, which cannot be mixed or moved",
    )
    | {
        f"model={name}": "tokens need an answer at each position. Use transformer, or FILE.py:NAME"
        for name in ("mlp", "softmax", "linear", "logistic")
    },
    model="transformer",
    stratified=False,
    takes_ids=True,
    large_outputs=True,
    perplexity=True,
)

TASKS = {"classification": CLASSES, "regression": NUMBERS, "multilabel": LABELS, "tokens": TOKENS}


def named(name: str | None) -> Task:
    """Without a name, examples have one target each and nothing is refused, as with classes."""
    return CLASSES if name is None else TASKS[name]


def task_of(outputs: jax.Array | jax.ShapeDtypeStruct, name: str | None = None) -> Task:
    """The task of this name. For classes, or without a name, the outputs' shape decides."""
    if named(name) is not CLASSES:
        return named(name)
    if outputs.ndim == 1:
        return ONE_LOGIT
    return NUMBERS if outputs.shape[1:] == (1,) else CLASSES


def default_loss(outputs: jax.Array, targets: jax.Array, name: str | None = None) -> jax.Array:
    """The task's. Without one, the cross-entropy of whole numbers, or `(y - t)**2 / 2`."""
    task = task_of(outputs, name)
    is_soft = targets.shape == outputs.shape and jnp.issubdtype(targets.dtype, jnp.floating)
    if name and task is CLASSES and is_soft:  # A transform may give each class a probability.
        return optax.softmax_cross_entropy(outputs, targets)
    if named(name) is not CLASSES:
        check_outputs(task, outputs.shape[1:], targets.shape[1:], outputs.shape[-1])
    elif task.standardised != jnp.issubdtype(targets.dtype, jnp.floating) or (
        targets.ndim == outputs.ndim > 1
    ):
        raise InputError(
            f"The model returns {outputs.shape} for targets of shape {targets.shape} and type "
            f"{targets.dtype}. Return logits [batch, classes] for classes, and [batch, 1] for "
            "regression. For several targets an example, give the Recipe its task."
        )
    return task.loss(outputs, targets)


def default_error(logits: jax.Array, labels: jax.Array, name: str | None = None) -> jax.Array:
    """True where the likeliest class is not the label."""
    error: Loss = task_of(logits, name).error or CLASSES.error  # type: ignore[assignment]
    return error(logits, labels)


def log_probabilities(outputs: jax.Array, task: str | None, purpose: str) -> jax.Array:
    if (function := task_of(outputs, task).log_probabilities) is None:
        raise NoMeaning(f"{purpose} needs classes, and this is regression. Leave it out.")
    return function(outputs)


def check_outputs(task: Task, outputs: Shape, targets: Shape, classes: int) -> None:
    """The shapes are those of one example. Logits for more classes than there are will do."""
    needed = task.output_shape(targets, classes)
    if not outputs or outputs != task.output_shape(targets, max(outputs[-1], classes)):
        raise InputError(
            f"The model has {math.prod(outputs):,} outputs for {task.about(classes)}: it returns "
            f"{batched(outputs)} for targets {batched(targets)}. Size it with data.num_classes, "
            f"and return {batched(needed)}."
        )


def batched(shape: Shape) -> str:
    return f"[{', '.join(['batch', *map(str, shape)])}]"
