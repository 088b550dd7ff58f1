"""Update rules, as optax transformations, and schedules for their numbers."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxdrop.core import checks, trees
from jaxdrop.core.model import Params, Scalar
from jaxdrop.errors import InputError

Rate = Scalar | Callable[[jax.Array], Scalar]


class MomentumState(NamedTuple):
    steps: jax.Array
    velocity: Params


def at_step(step: jax.Array, *numbers: Rate) -> list[Scalar]:
    return [number(step) if callable(number) else number for number in numbers]


def momentum(
    learning_rate: Rate,
    decay: Rate = 0.9,
    *,
    weight_decay: Rate = 0.0,
    nesterov: bool = False,
    damped: bool = False,
) -> optax.GradientTransformation:
    """Classical momentum: `v <- decay * v - learning_rate * g`, then `w <- w + v`.

    The rate is inside the velocity, so this differs from `optax.sgd` once the rate changes.
    Each of the three numbers may be traced, or a schedule `step -> value`.

    Args:
        learning_rate: Multiplies the gradient of the batch's mean loss.
        decay: The share of the velocity that survives a step.
        weight_decay: Adds `weight_decay * w` to `g`, for kernels only.
        nesterov: Steps by `decay * v - learning_rate * g`, with the new `v`.
        damped: Multiplies the rate by `1 - decay`, so the top speed is the same at any decay.

    >>> rule, w = momentum(1.0, 0.5), jnp.zeros(())
    >>> first, state = rule.update(jnp.ones(()), rule.init(w), w)
    >>> second, state = rule.update(jnp.ones(()), state, w)
    >>> float(first), float(second)
    (-1.0, -1.5)
    """
    checks.within("learning_rate", learning_rate, 0)
    checks.within("The momentum's decay", decay, 0, 1)

    def init(params: Params) -> MomentumState:
        return MomentumState(jnp.zeros((), jnp.int32), optax.tree.zeros_like(params))

    def update(
        grads: Params, state: MomentumState, params: Params = None
    ) -> tuple[Params, MomentumState]:
        rate, mu, shrink = at_step(state.steps, learning_rate, decay, weight_decay)
        if not checks.is_zero(shrink):
            decayed = optax.add_decayed_weights(shrink, mask=trees.kernels)
            grads, _ = decayed.update(grads, decayed.init(params), params)
        push = optax.tree.scale(-rate * (1 - mu) if damped else -rate, grads)
        push = optax.tree.cast_like(push, grads)
        updates, moved = optax.trace(mu, nesterov).update(push, optax.TraceState(state.velocity))
        velocity = optax.tree.cast_like(moved.trace, state.velocity)
        return updates, MomentumState(state.steps + 1, velocity)

    return optax.GradientTransformation(init, update)


def adamw(
    learning_rate: Rate, decay: Rate = 0.9, *, weight_decay: Rate = 0.0
) -> optax.GradientTransformation:
    """AdamW: `w <- w - learning_rate * (m / (sqrt(v) + 1e-8) + weight_decay * w)`.

    `m` and `v` are the debiased averages of `g` and `g**2`, with decays `decay` and 0.999.
    Unlike `optax.adamw`'s default, only kernels decay. Each of the three numbers may be traced, or
    a schedule; `m` is then debiased with the step's own `decay`.

    >>> rule, w = adamw(0.5), jnp.zeros(())
    >>> round(float(rule.update(jnp.array(7.0), rule.init(w), w)[0]), 4)
    -0.5
    """
    checks.within("learning_rate", learning_rate, 0)
    checks.within("The momentum's decay", decay, 0, 1)

    def with_numbers(decay: Rate, weight_decay: Rate) -> optax.GradientTransformation:
        return optax.adamw(learning_rate, decay, weight_decay=weight_decay, mask=trees.kernels)

    if not (callable(decay) or callable(weight_decay)):
        return with_numbers(decay, weight_decay)

    def update(grads: Params, state: optax.OptState, params: Params = None) -> Any:
        # optax takes no schedule for the decay, and its 0.2.6 never advances the weight decay's.
        mu, shrink = at_step(state[0].count, decay, weight_decay)
        rule = with_numbers(mu, (lambda _: shrink) if callable(weight_decay) else shrink)
        updates, moved = rule.update(grads, state, params)
        return updates, optax.tree.cast_like(moved, state)

    return optax.GradientTransformation(with_numbers(0.0, weight_decay).init, update)


def exponential_decay(start: Scalar, steps: int) -> Callable[[jax.Array], jax.Array]:
    """`start * 0.01 ** (step / (steps - 1))`: a hundredth of `start` at the last step.

    >>> round(float(exponential_decay(1.0, 3)(1)), 4)
    0.1
    """
    return lambda step: start * jnp.power(0.01, step / max(steps - 1, 1))


def momentum_ramp(start: Scalar, end: Scalar, steps: int) -> Callable[[jax.Array], jax.Array]:
    """A line from `start` to `end` over the first sixth of `steps`, after Hinton et al. (2012).

    >>> [float(momentum_ramp(0.5, 1.0, 12)(step)) for step in (0, 1, 2, 11)]
    [0.5, 0.75, 1.0, 1.0]
    """
    checks.within("A momentum", (start, end), 0, 1)
    return lambda step: start + (end - start) * jnp.minimum(step / (steps / 6), 1)


def max_norm(
    limit: Scalar | Sequence[Scalar] | Mapping[str, Scalar],
) -> optax.GradientTransformation:
    """Scales each unit's incoming weights back to length `limit` if a step leaves them longer.

    Chain it last. It is the ordinary projection, so after `freeze_dropped` it may rescale a
    frozen weight. `limit` is one number, a list for a built-in model's layers, or one for each
    top-level layer by name. Each head's unit in attention counts alone: see `trees.incoming_axes`.

    >>> w = jnp.array([[3.0, 0.0], [4.0, 1.0]])
    >>> updates, _ = max_norm(2.5).update(jnp.zeros_like(w), (), w)
    >>> (w + updates).tolist()
    [[1.5, 0.0], [2.0, 1.0]]
    """
    if any(not (checks.is_traced(one) or one > 0) for one in jax.tree.leaves(limit)):
        raise InputError(f"The max-norm limit is {limit}. Give a length above 0.")
    if isinstance(limit, Sequence):
        limit = {f"layer_{i}": bound for i, bound in enumerate(limit)}

    def project(incoming: Mapping, path: tuple, u: jax.Array, w: jax.Array) -> jax.Array:
        if (axes := incoming.get(trees.name_of(path))) is None:
            return u
        bound = limit.get(path[0].key) if isinstance(limit, Mapping) else limit
        if bound is None:
            raise InputError(f"max_norm has no limit for {path[0].key!r}. Name every layer.")
        length = jnp.sqrt(jnp.sum((w + u) ** 2, axis=axes, keepdims=True))
        excess = jnp.where(length > bound, 1 - bound / length, 0)
        return u - excess * (w + u)

    def update(updates: Params, params: Params) -> Params:
        if params is None:
            raise InputError("max_norm needs the weights: call update(updates, state, params).")
        each = functools.partial(project, trees.incoming_axes(params))
        return jax.tree.map_with_path(each, updates, params)

    return optax.stateless(update)
