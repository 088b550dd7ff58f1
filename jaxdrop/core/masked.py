"""The masked update."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxdrop.core import trees
from jaxdrop.core.model import Params
from jaxdrop.errors import InputError


class FreezeState(NamedTuple):
    inner: optax.OptState


def freeze_dropped(inner: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """The masked update: holds a weight and its state, bit for bit, when it took no part.

    `update` takes `active`, booleans that broadcast to the weights (`Model.active`). All that
    `inner` does is frozen, so its weight decay weakens to about `keep_in * keep_out` of the
    nominal value. Step counts, such as Adam's or a schedule's, run on.

    >>> rule, w = freeze_dropped(optax.sgd(1.0, 0.5)), jnp.zeros(2)
    >>> _, state = rule.update(jnp.ones(2), rule.init(w), w, active=jnp.array([True, True]))
    >>> updates, state = rule.update(jnp.zeros(2), state, w, active=jnp.array([True, False]))
    >>> (w + updates).tolist()
    [-0.5, 0.0]
    """
    inner = optax.with_extra_args_support(inner)

    def init(params: Params) -> FreezeState:
        state = inner.init(params)
        _check_freezable(inner, state, params)
        return FreezeState(state)

    def update(
        grads: Params,
        state: FreezeState,
        params: Params = None,
        *,
        active: Params = None,
        **extra: Any,
    ) -> tuple[Params, FreezeState]:
        if active is None:
            raise InputError(
                "The masked update was not told which weights took part. Pass active= to from_flax "
                "or Model, and wrap freeze_dropped only in rules that pass on extra arguments, "
                "which MultiSteps does not."
            )
        active = jax.tree.broadcast(active, grads)
        updates, moved = inner.update(grads, state.inner, params, **extra)
        moves = _over_weights(inner, lambda _, on: on, moved, active)
        held = jax.tree.map(_select, moves, moved, state.inner)
        # Where an update is the new velocity itself, reading it from the held state spares the
        # compiler a copy of the old one.
        as_held = dict(zip(map(id, jax.tree.leaves(moved)), jax.tree.leaves(held), strict=True))
        # Adding -0.0 changes no float, while adding 0.0 would flip the sign of a -0.0.
        updates = jax.tree.map(
            lambda on, u: _select(on, as_held.get(id(u), u), -0.0), active, updates
        )
        return updates, FreezeState(held)

    return optax.GradientTransformationExtraArgs(init, update)


def freezes(opt_state: optax.OptState) -> bool:
    """Whether `freeze_dropped` is part of the rule that has this state."""
    return bool(trees.nodes_of(FreezeState, opt_state))


def refuse_accumulation(opt_state: optax.OptState) -> None:
    if trees.nodes_of((optax.MultiStepsState, optax.ApplyEvery), opt_state):
        raise InputError(
            "The masked update cannot work with MultiSteps or apply_every: a weight that is idle "
            "in the last part of a batch would lose the gradient of the others. Use a larger "
            "batch_size."
        )


def _check_freezable(
    inner: optax.GradientTransformation, state: optax.OptState, params: Params
) -> None:
    refuse_accumulation(state)
    try:
        fits = _over_weights(inner, lambda s, w: jnp.shape(s) == jnp.shape(w), state, params)
    except (TypeError, ValueError, AttributeError):  # Its state is not laid out by weight at all.
        fits = False
    if not all(jax.tree.leaves(fits)):
        raise InputError(
            "freeze_dropped needs an elementwise rule, with one state value a weight, such as "
            f"momentum, AdamW, RMSProp or Lion. This one ({rule_name(state)}) does not fit, as a "
            "factored rule such as Adafactor does not."
        )


def rule_name(opt_state: optax.OptState) -> str:
    """A rule has no name of its own, but the types of its states do."""
    found: dict[str, None] = {}

    def note(node: object) -> bool:
        if (name := type(node).__name__).endswith("State") and name != "EmptyState":
            found[name.removesuffix("State")] = None
        return False

    jax.tree.leaves(opt_state, is_leaf=note)
    return ", ".join(found) or "stateless"


def _over_weights(
    rule: optax.GradientTransformation, function: Callable, state: optax.OptState, like: Params
) -> optax.OptState:
    """Maps over the parts of `state` that hold one value a weight; the rest becomes True."""

    def skipped(node: object) -> bool:
        return isinstance(node, optax.MaskedNode)

    return optax.tree_map_params(
        rule,
        lambda value, other: value if skipped(value) else function(value, other),
        state,
        like,
        transform_non_params=lambda _: True,
        is_leaf=skipped,
    )


def _select(on: jax.Array | bool, new: Params, old: jax.Array | float) -> jax.Array:
    # A selection, not a product, so that a NaN cannot leak into a frozen weight.
    return new if on is True else jnp.where(jnp.broadcast_to(on, new.shape), new, old)
