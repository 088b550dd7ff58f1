"""What training minimises: `objective(forward, loss, batch) -> (value, buffers)`.

`loss(outputs, targets)` gives one value an example.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxdrop.core import checks
from jaxdrop.core.model import Batch, Buffers, Scalar, Tree
from jaxdrop.core.task_interface import Loss
from jaxdrop.core.tasks import log_probabilities, named

# Which masks a pass has: those of its number in the step, those of a key, or with None their means.
WhichMasks = int | jax.Array | None


@dataclasses.dataclass(frozen=True)
class Forward:
    """`forward(x)` is a noisy pass, which returns `(outputs, buffers)`.

    Each call draws fresh masks, for a batch of any size. Calls that are given one `key` share
    theirs. Under `vmap` or `scan` one call stands for all, so give each a key of its own there.

    `forward(x, noisy=False)` is the pass of evaluation. `forward.key()` is for the objective's
    own draws; a function, so that it leaves no trace in a program that has none.
    `forward.task` is the recipe's.
    """

    run: Callable[[jax.Array, WhichMasks], tuple[jax.Array, Buffers]]
    key: Callable[[], jax.Array]
    task: str | None = None
    numbers: Iterator[int] = dataclasses.field(default_factory=itertools.count)

    def __call__(
        self, x: jax.Array, *, noisy: bool = True, key: jax.Array | None = None
    ) -> tuple[jax.Array, Buffers]:
        if not noisy:
            return self.run(x, None)
        return self.run(x, next(self.numbers) if key is None else key)

    def with_shared_masks(self) -> "Forward":
        """One whose calls all have the masks of this one's next call."""
        return dataclasses.replace(self, numbers=itertools.repeat(next(self.numbers)))


Objective = Callable[[Forward, Loss, Batch], tuple[jax.Array, Buffers]]


class Mixed(NamedTuple):
    """Targets that are `share` of `first` and the rest of `second`."""

    first: Tree
    second: Tree
    share: jax.Array


def with_mixed_targets(loss: Loss) -> Loss:
    """`loss`, extended to `Mixed` targets by mixing their losses."""

    def extended(outputs: jax.Array, t: Tree) -> jax.Array:
        if not isinstance(t, Mixed):
            return loss(outputs, t)
        return t.share * extended(outputs, t.first) + (1 - t.share) * extended(outputs, t.second)

    return extended


def mean_loss(forward: Forward, loss: Loss, batch: Batch) -> tuple[jax.Array, Buffers]:
    """The default: the batch's mean loss under noise."""
    outputs, buffers = forward(batch[0])
    return jnp.mean(loss(outputs, batch[1])), buffers


def label_smoothing(smoothing: Scalar, inner: Objective = mean_loss) -> Objective:
    """`inner`, on targets `(1 - smoothing) * onehot + smoothing / classes`.

    >>> batch = jnp.log(jnp.array([[0.5, 0.25, 0.25]])), jnp.array([0])
    >>> value, _ = label_smoothing(0.3)(lambda x: (x, {}), lambda y, t: -y[:, 0], batch)
    >>> round(float(value / jnp.log(2)), 4)
    1.2
    """
    checks.within("smoothing", smoothing, 0, 1)

    def objective(forward: Forward, loss: Loss, batch: Batch) -> tuple[jax.Array, Buffers]:
        def smoothed(logits: jax.Array, targets: Tree) -> jax.Array:
            of_targets = (1 - smoothing) * loss(logits, targets)
            log_p = log_probabilities(logits, _task(forward), "Label smoothing")
            unmixed = targets
            while isinstance(unmixed, Mixed):
                unmixed = unmixed.first
            of_all = named(_task(forward)).weighted(-log_p.mean(axis=-1), unmixed)
            return of_targets + smoothing * of_all

        return inner(forward, smoothed, batch)

    return inner if checks.is_zero(smoothing) else objective


def adversarial(length: Scalar, inner: Objective = mean_loss) -> Objective:
    """`inner`, on inputs `x + length * g / |g|`.

    `g` is the gradient of each example's loss in its input, without noise. It counts as a
    constant, and an example whose gradient is zero stays where it is.

    >>> batch = jnp.array([[3.0, 4.0]]), None
    >>> value, _ = adversarial(5.0)(lambda x, **_: (x, {}), lambda y, _: (y**2).sum(1), batch)
    >>> round(float(value))
    100
    """
    checks.within("length", length, 0)

    def objective(forward: Forward, loss: Loss, batch: Batch) -> tuple[jax.Array, Buffers]:
        named(_task(forward)).refuse("adversarial")
        x, targets = batch
        g = jax.grad(lambda x: loss(forward(x, noisy=False)[0], targets).sum())(x)
        return inner(forward, loss, (x + length * _direction(jax.lax.stop_gradient(g)), targets))

    return inner if checks.is_zero(length) else objective


def virtual_adversarial(length: Scalar, inner: Objective = mean_loss) -> Objective:
    """`inner`, plus the mean of `KL(p(x) || p(x + length * r / |r|))` (Miyato et al. 2016).

    `p` is the noisy pass's prediction. `r` is the divergence's Hessian at `x` times a normal draw:
    one power iteration towards the direction that changes `p` most. `p(x)` and `r` count as
    constants, and all passes share their masks. The buffers are `inner`'s.
    """
    checks.within("length", length, 0)

    def objective(forward: Forward, loss: Loss, batch: Batch) -> tuple[jax.Array, Buffers]:
        def log_p(x: jax.Array) -> jax.Array:
            return log_probabilities(forward(x)[0], _task(forward), "The virtual adversarial loss")

        named(_task(forward)).refuse("virtual_adversarial")
        forward = forward.with_shared_masks()
        x = jnp.asarray(batch[0])
        here, jacobian = jax.linearize(log_p, x)
        # The Hessian is J^T diag(p) J, with J the Jacobian of log p.
        pushed = jnp.exp(here) * jacobian(jax.random.normal(forward.key(), x.shape, x.dtype))
        (r,) = jax.linear_transpose(jacobian, x)(pushed)
        here, r = jax.lax.stop_gradient((here, r))
        there = log_p(x + length * _direction(r))
        value, buffers = inner(forward, loss, batch)
        return value + optax.losses.kl_divergence_with_log_targets(there, here).mean(), buffers

    return inner if checks.is_zero(length) else objective


def _task(forward: Forward) -> str | None:
    """A plain function may stand in for a `Forward`."""
    return getattr(forward, "task", None)


def _direction(g: jax.Array) -> jax.Array:
    axes = tuple(range(1, g.ndim))
    # A confident example's gradient is so small that its square would be zero in float32.
    largest = jnp.abs(g).max(axes, keepdims=True)
    g = g / jnp.where(largest > 0, largest, 1)
    return g / jnp.maximum(jnp.sqrt((g**2).sum(axes, keepdims=True)), 1)
