"""Update rules, as optax transformations. A kernel is any weight with two or more axes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxdrop.errors import InputError
from jaxdrop.models.model import Params

Scalar = float | jax.Array
Rate = Scalar | Callable[[jax.Array], Scalar]


class MomentumState(NamedTuple):
    steps: jax.Array
    velocity: Params


class FreezeState(NamedTuple):
    inner: optax.OptState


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
    if isinstance(learning_rate, int | float) and learning_rate < 0:
        raise InputError(f"learning_rate is {learning_rate}. Give a number that is 0 or more.")
    if isinstance(decay, int | float) and not 0 <= decay <= 1:
        raise InputError(f"The momentum's decay is {decay}. Give a number from 0 to 1.")

    def init(params: Params) -> MomentumState:
        return MomentumState(jnp.zeros((), jnp.int32), optax.tree.zeros_like(params))

    def update(
        grads: Params, state: MomentumState, params: Params = None
    ) -> tuple[Params, MomentumState]:
        rate, mu, shrink = (
            value(state.steps) if callable(value) else value
            for value in (learning_rate, decay, weight_decay)
        )
        if params is not None or not isinstance(shrink, int | float) or shrink:
            decayed = optax.add_decayed_weights(shrink, mask=_kernels)
            grads, _ = decayed.update(grads, decayed.init(params), params)
        push = optax.tree.scale(-rate * (1 - mu) if damped else -rate, grads)
        push = optax.tree.cast_like(push, grads)
        updates, moved = optax.trace(mu, nesterov).update(push, optax.TraceState(state.velocity))
        velocity = optax.tree.cast_like(moved.trace, state.velocity)
        return updates, MomentumState(state.steps + 1, velocity)

    return optax.GradientTransformation(init, update)


def _kernels(params: Params) -> Params:
    return jax.tree.map(lambda w: jnp.ndim(w) > 1, params)


def max_norm(limit: Scalar | Mapping[str, Scalar]) -> optax.GradientTransformation:
    """Scales each unit's incoming weights back to length `limit` if a step leaves them longer.

    Chain it last. It is the ordinary projection, so after `freeze_dropped` it may rescale a
    frozen weight. `limit` is one number, or one for each top-level layer by name.

    >>> w = jnp.array([[3.0, 0.0], [4.0, 1.0]])
    >>> updates, _ = max_norm(2.5).update(jnp.zeros_like(w), (), w)
    >>> (w + updates).tolist()
    [[1.5, 0.0], [2.0, 1.0]]
    """
    for value in jax.tree.leaves(limit):
        if not isinstance(value, jax.core.Tracer) and not value > 0:
            raise InputError(f"The max-norm limit is {value}. Give a length above 0.")

    def project(path: tuple, u: jax.Array, w: jax.Array) -> jax.Array:
        if w.ndim < 2:
            return u
        bound = limit.get(path[0].key) if isinstance(limit, Mapping) else limit
        if bound is None:
            raise InputError(f"max_norm has no limit for {path[0].key!r}. Name every layer.")
        length = jnp.sqrt(jnp.sum((w + u) ** 2, axis=tuple(range(w.ndim - 1)), keepdims=True))
        excess = jnp.where(length > bound, 1 - bound / length, 0)
        return u - excess * (w + u)

    def update(updates: Params, params: Params) -> Params:
        if params is None:
            raise InputError("max_norm needs the weights: call update(updates, state, params).")
        return jax.tree.map_with_path(project, updates, params)

    return optax.stateless(update)


def freeze_dropped(inner: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """The masked update: holds a weight and its state, bit for bit, when it took no part.

    `update` takes `active`, booleans that broadcast to the weights (`Model.active`). All that
    `inner` does is frozen, so its weight decay weakens to about `keep_in * keep_out` of the
    nominal value. Step counts, such as Adam's or a schedule's, run on.

    >>> rule, w = freeze_dropped(momentum(1.0, 0.5)), jnp.zeros(2)
    >>> _, state = rule.update(jnp.ones(2), rule.init(w), w, active=jnp.array([True, True]))
    >>> updates, state = rule.update(jnp.zeros(2), state, w, active=jnp.array([True, False]))
    >>> (w + updates).tolist()
    [-0.5, 0.0]
    """
    inner = optax.with_extra_args_support(inner)

    def init(params: Params) -> FreezeState:
        state = inner.init(params)
        fits = _over_weights(inner, lambda s, w: jnp.shape(s) == jnp.shape(w), state, params)
        if not all(jax.tree.leaves(fits)):
            raise InputError(
                "freeze_dropped needs an elementwise rule, with one state value a weight, such "
                "as momentum, AdamW, RMSProp or Lion. A factored rule such as Adafactor does "
                "not fit."
            )
        return FreezeState(state)

    def update(
        grads: Params, state: FreezeState, params: Params = None, *, active: Params, **extra: Any
    ) -> tuple[Params, FreezeState]:
        if active is None:
            raise InputError(
                "The masked update must know which weights took part, and this model does not "
                "say. Pass active= to from_flax or Model."
            )
        active = jax.tree.broadcast(active, grads)
        updates, moved = inner.update(grads, state.inner, params, **extra)
        moves = _over_weights(inner, lambda _, on: on, moved, active)
        held = jax.tree.map(_select, moves, moved, state.inner)
        # Where an update is the new velocity itself, reading it from the held state spares the
        # compiler a copy of the old one.
        twins = dict(zip(map(id, jax.tree.leaves(moved)), jax.tree.leaves(held), strict=True))
        # Adding -0.0 changes no float, while adding 0.0 would flip the sign of a -0.0.
        updates = jax.tree.map(
            lambda on, u: _select(on, twins.get(id(u), u), -0.0), active, updates
        )
        return updates, FreezeState(held)

    return optax.GradientTransformationExtraArgs(init, update)


def freezes(opt_state: optax.OptState) -> bool:
    """Whether `freeze_dropped` is part of the rule that has this state."""
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, FreezeState))
    return any(isinstance(node, FreezeState) for node in nodes)


def _over_weights(rule: Any, function: Callable, state: optax.OptState, like: Params) -> Any:
    """Maps over the parts of `state` that hold one value a weight; the rest becomes True."""

    def skipped(node: Any) -> bool:
        return isinstance(node, optax.MaskedNode)

    return optax.tree_map_params(
        rule,
        lambda value, other: value if skipped(value) else function(value, other),
        state,
        like,
        transform_non_params=lambda _: True,
        is_leaf=skipped,
    )


def _select(on: Any, new: Any, old: Any) -> jax.Array:
    # A selection, not a product, so that a NaN cannot leak into a frozen weight.
    return new if on is True else jnp.where(jnp.broadcast_to(on, new.shape), new, old)
