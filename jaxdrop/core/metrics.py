"""Metrics over a split: the user's own, and the Brier score, RMSE, calibration error and AUC.

The last three are no means over examples. Each is linearised: it gives one score an
example, whose mean is the metric and whose spread is, to first order, the metric's spread over
samples of examples. So an interval can cover the examples, as it does for an error rate.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax.scipy.stats import norm
from numpy.typing import ArrayLike

from jaxdrop.core.broadcasting import refuse_crossed_examples
from jaxdrop.core.tasks import task_of
from jaxdrop.errors import InputError

CALIBRATION_BINS = 15
_RESERVED = ("loss", "error", "rmse", "size")
_MOST_SIZES = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class Metric:
    """A metric for `Recipe.metrics`, where a plain function means that lower is better.

    Attributes:
        function: `(outputs, targets) ->` one value an example or a target, or one number for the
            split. Outputs are logits, or `[examples, targets]` in the targets' own units.
        higher_is_better: For tuning and verdicts.
        unit: For tables and figures. With "%", values are fractions, and margins are points.
    """

    function: Callable[..., jax.Array]
    higher_is_better: bool = False
    unit: str = ""

    def __call__(self, outputs: ArrayLike, targets: ArrayLike) -> jax.Array:
        y, t = jnp.asarray(outputs), jnp.asarray(targets)
        return jnp.mean(self.over(y, t, jnp.ones(len(t), bool), 0))

    def over(
        self, outputs: jax.Array, targets: jax.Array, counted: jax.Array, padding: int
    ) -> jax.Array:
        """The examples' scores, or one number. Up to `padding` last rows may not be `counted`."""
        refuse_crossed_examples(self.function, outputs, targets, "A metric")
        found = jnp.asarray(self.function(outputs, targets), jnp.float32)
        if found.shape not in ((), counted.shape, targets.shape):
            raise InputError(
                f"A metric gives shape {found.shape} for {len(counted)} examples. Return one value "
                "an example, or one number."
            )
        if found.ndim or not padding:
            return found
        if padding >= _MOST_SIZES:
            raise InputError(
                "A metric that is one number cannot be vectorised over folds of very unequal "
                "sizes. Return one value an example, or do without folds."
            )

        def first(rows: int) -> jax.Array:
            return jnp.asarray(self.function(outputs[:rows], targets[:rows]), jnp.float32)

        sizes = [functools.partial(first, len(counted) - extra) for extra in range(padding + 1)]
        return jax.lax.switch(jnp.sum(~counted), sizes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Linearised(Metric):
    """Its functions take `counted` too. `bias` estimates what so few examples add to the metric."""

    bias: Callable[..., jax.Array] | None = None

    def over(
        self, outputs: jax.Array, targets: jax.Array, counted: jax.Array, padding: int
    ) -> jax.Array:
        return self.function(outputs, targets, counted)


def as_metrics(given: Mapping[str, Callable]) -> dict[str, Metric]:
    if not isinstance(given, Mapping):
        raise InputError(f"metrics is {given!r}. Give a dict of functions, by name.")
    for name, metric in given.items():
        if not (callable(metric) and str(name).isidentifier()) or name in _RESERVED:
            raise InputError(
                f"metrics has {name!r}. Give a dict of functions, with names of letters, digits "
                f"and underscores other than {', '.join(_RESERVED)}."
            )
    return {k: v if isinstance(v, Metric) else Metric(function=v) for k, v in given.items()}


def weighted_scores(sums: jax.Array, counts: jax.Array, counted: jax.Array) -> jax.Array:
    """`m = sum(sums) / sum(counts)`; an example scores `m + (sum - count * m) / mean(counts)`."""
    m = jnp.sum(sums, where=counted) / jnp.sum(counts, where=counted)
    return m + (sums - counts * m) / jnp.mean(counts, where=counted)


def perplexity_scores(losses: jax.Array, counted: jax.Array) -> jax.Array:
    """`p = exp(mean(losses))`; an example scores `p * (1 + loss - log(p))`."""
    mean = jnp.mean(losses, where=counted)
    return jnp.exp(mean) * (1 + losses - mean)


def _rmse(outputs: jax.Array, targets: jax.Array, counted: jax.Array) -> jax.Array:
    """`r = sqrt(mean(e**2))`; an example scores `r + (e**2 - r**2) / (2 * r)`."""
    squares = ((outputs[:, 0] if outputs.ndim > targets.ndim else outputs) - targets) ** 2
    squares = squares.mean(axis=1) if squares.ndim > 1 else squares
    r = jnp.sqrt(jnp.mean(squares, where=counted))
    return r / 2 + squares / (2 * jnp.where(r == 0, 1, r))


def _calibration(logits: jax.Array, labels: jax.Array, counted: jax.Array) -> jax.Array:
    """The gap between accuracy and confidence, averaged over 15 equal bins of confidence."""
    gaps, bins = _gaps(logits, labels, counted)
    return gaps * jnp.sign(jax.ops.segment_sum(gaps, bins, CALIBRATION_BINS))[bins]


def _calibration_bias(logits: jax.Array, labels: jax.Array, counted: jax.Array) -> jax.Array:
    """Noise of spread `s` adds `2 * s * (pdf(t) - t * cdf(-t))` to the size of a gap of `t * s`."""
    gaps, bins = _gaps(logits, labels, counted)
    sums, squares = (jax.ops.segment_sum(v, bins, CALIBRATION_BINS) for v in (gaps, gaps**2))
    t = jnp.sqrt(jnp.maximum(sums**2 / jnp.where(squares > 0, squares, 1) - 1, 0))
    return jnp.sum(2 * jnp.sqrt(squares) * (norm.pdf(t) - t * norm.cdf(-t))) / counted.sum()


def _gaps(logits: jax.Array, labels: jax.Array, counted: jax.Array) -> tuple[jax.Array, jax.Array]:
    p = jax.nn.softmax(_by_class(logits, labels, "Calibration"))
    confidence = p.max(axis=1)
    bins = jnp.maximum(jnp.ceil(confidence * CALIBRATION_BINS).astype(jnp.int32) - 1, 0)
    return jnp.where(counted, (p.argmax(axis=1) == labels) - confidence, 0), bins


def _auc(logits: jax.Array, labels: jax.Array, counted: jax.Array) -> jax.Array:
    """The chance that a class's example outranks another's, averaged over the classes present.

    An example scores by its placement: the share of the other side that it is in order with.
    """

    def one_class(log_p: jax.Array, label: jax.Array) -> tuple[jax.Array, jax.Array]:
        inside, outside = counted & (labels == label), counted & (labels != label)

        def share_below(side: jax.Array) -> jax.Array:
            ranked = jnp.sort(jnp.where(side, log_p, jnp.inf))
            below = sum(jnp.searchsorted(ranked, log_p, tie) for tie in ("left", "right"))
            return below / (2 * side.sum())

        placement = jnp.where(inside, share_below(outside), 1 - share_below(inside))
        area = jnp.mean(placement, where=inside)
        weight = counted.sum() / jnp.where(inside, inside.sum(), outside.sum())
        return area + weight * (placement - area), inside.any() & outside.any()

    logits = _by_class(logits, labels, "AUC")
    if logits.shape[1] == 2:  # The log-odds keep apart what probabilities near 1 would tie.
        return one_class(logits[:, 1] - logits[:, 0], jnp.int32(1))[0]
    columns = jax.nn.log_softmax(logits).T, jnp.arange(logits.shape[1])
    scores, present = jax.vmap(one_class)(*columns)
    return jnp.mean(scores, axis=0, where=present[:, None])


def _brier(logits: jax.Array, labels: jax.Array, counted: jax.Array) -> jax.Array:
    """`sum((probability - truth)**2)` over the classes. Each of several labels has two classes."""
    if labels.shape == logits.shape and labels.ndim > 1 and labels.dtype.kind != "f":
        return 2 * jnp.mean((jax.nn.sigmoid(logits) - labels) ** 2, axis=1)
    p = jax.nn.softmax(_by_class(logits, labels, "The Brier score"))
    return jnp.sum((p - jax.nn.one_hot(labels, p.shape[1])) ** 2, axis=1)


def _by_class(logits: jax.Array, labels: jax.Array, name: str) -> jax.Array:
    if labels.ndim > 1:
        raise InputError(
            f"{name} needs one class an example, and these have {labels.shape[1]} targets. Use "
            "the default metric, loss, or one of your own."
        )
    if task_of(logits).log_probabilities is None:
        raise InputError(f"{name} needs classes, and this is regression. Use rmse or loss.")
    return jnp.stack([jnp.zeros_like(logits), logits], axis=1) if logits.ndim == 1 else logits


RMSE = Linearised(function=_rmse)
calibration = Linearised(function=_calibration, bias=_calibration_bias)
auc = Linearised(function=_auc, higher_is_better=True)
brier = Linearised(function=_brier)
BUILT_IN = {"calibration": calibration, "auc": auc, "brier": brier}
