"""Calling any optax rule rightly, or refusing it by name."""

import re
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxdrop.core import trees
from jaxdrop.core.masked import freezes, refuse_accumulation, rule_name
from jaxdrop.core.model import Params
from jaxdrop.errors import InputError
from jaxdrop.training.state import Metrics, TrainState

_LINE_SEARCH = "a line search, as in lbfgs, evaluates the loss itself"
_UNFIT = {
    optax.LookaheadState: "lookahead keeps two sets of weights",
    optax.contrib.SAMState: "sam takes gradients at weights of its own",
    optax.contrib.DifferentiallyPrivateAggregateState: "dpsgd needs each example's gradient",
    optax.ScaleByZoomLinesearchState: _LINE_SEARCH,
    optax.ScaleByBacktrackingLinesearchState: _LINE_SEARCH,
}
_LACKS_AN_ARGUMENT = re.compile(r"missing \d+ required|_fn\b")
_REMEDY = "Use another rule, or call this one from a Recipe.step of your own."


def start(rule: Any, params: Params) -> optax.OptState:
    opt_state = rule.init(params)
    if freezes(opt_state):
        refuse_accumulation(opt_state)
    return opt_state


def descend(
    state: TrainState, rule: Any, grads: Params, active: Params, loss: jax.Array
) -> tuple[TrainState, Metrics]:
    """Applies the rule. If it ignores `active`, the compiler drops that work."""
    grads = optax.tree.cast_like(grads, state.params)
    updates, opt_state = _update(rule, grads, state, active=active, value=loss)
    params = optax.apply_updates(state.params, updates)
    frozen = _idle_share(active, params) if freezes(opt_state) else jnp.float32(0)
    metrics = {"loss": loss, "frozen_fraction": frozen}
    return with_lead(
        state.replace(params=params, opt_state=opt_state, step=state.step + 1)
    ), metrics


def with_lead(state: TrainState) -> TrainState:
    return state if state.lead is None else state.replace(lead=_lead(state))


def is_schedule_free(opt_state: optax.OptState) -> bool:
    return bool(trees.nodes_of(optax.contrib.ScheduleFreeState, opt_state))


def scored_params(state: TrainState) -> Params:
    """The weights to evaluate and keep. A schedule-free rule trains at other ones."""
    if not is_schedule_free(state.opt_state):
        return state.params
    averaged = optax.contrib.schedule_free_eval_params(_schedule_free(state), state.params)
    if state.lead is None:
        return averaged
    return optax.tree.where(jnp.isclose(_lead(state), state.lead, 1e-3, 0), averaged, state.params)


def _schedule_free(state: TrainState) -> Any:
    found, *others = trees.nodes_of(optax.contrib.ScheduleFreeState, state.opt_state)
    if others or trees.flatten(found.z).keys() != trees.flatten(state.params).keys():
        raise InputError("schedule_free covers only some of the weights. Let it wrap the rest.")
    return found


def _lead(state: TrainState) -> jax.Array:
    return jnp.float32(optax.tree.norm(optax.tree.sub(state.params, _schedule_free(state).z)))


def _update(rule: Any, grads: Params, state: TrainState, **offered: Any) -> Any:
    for kind, why in _UNFIT.items():
        if trees.nodes_of(kind, state.opt_state):
            raise InputError(f"The step cannot call this optimizer: {why}. {_REMEDY}")
    rule = optax.with_extra_args_support(rule)
    try:
        return rule.update(grads, state.opt_state, state.params, **offered)
    except (TypeError, ValueError) as error:
        if "value" in offered and "unexpected keyword argument 'value'" in str(error):
            return _update(rule, grads, state, active=offered["active"])
        if isinstance(error, InputError) or not _LACKS_AN_ARGUMENT.search(str(error)):
            raise
        raise InputError(
            f"The optimizer ({rule_name(state.opt_state)}) needs more than the gradient and the "
            f"loss: {error}. {_REMEDY}"
        ) from error


def _idle_share(active: Params, params: Params) -> jax.Array:
    def idle(on: jax.Array, w: jax.Array) -> jax.Array:
        return jnp.sum(jnp.logical_not(on), dtype=jnp.float32) * (w.size / jnp.size(on))

    counts = jax.tree.map(idle, jax.tree.broadcast(active, params), params)
    return optax.tree.sum(counts) / float(optax.tree.size(params))
