"""Calling any optax rule rightly, or refusing it by name."""

import re

import jax
import jax.numpy as jnp
import optax

from jaxdrop.core import trees
from jaxdrop.core.masked import freezes, refuse_accumulation, rule_name
from jaxdrop.core.model import Params, Tree
from jaxdrop.errors import InputError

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


def start(rule: optax.GradientTransformation, params: Params) -> optax.OptState:
    opt_state = rule.init(params)
    if freezes(opt_state):
        refuse_accumulation(opt_state)
    return opt_state


def update(
    rule: optax.GradientTransformation,
    grads: Params,
    opt_state: optax.OptState,
    params: Params,
    **offered: Tree,
) -> tuple[Params, optax.OptState]:
    """`rule.update`, with those of the `offered` arguments that the rule takes."""
    for kind, why in _UNFIT.items():
        if trees.nodes_of(kind, opt_state):
            raise InputError(f"The step cannot call this optimizer: {why}. {_REMEDY}")
    # MultiSteps passes arguments on, though its type does not say so.
    if not isinstance(getattr(rule.update, "__self__", None), optax.MultiSteps):
        rule = optax.with_extra_args_support(rule)
    try:
        return rule.update(grads, opt_state, params, **offered)
    except (TypeError, ValueError) as error:
        if "value" in offered and "unexpected keyword argument 'value'" in str(error):
            return update(rule, grads, opt_state, params, active=offered["active"])
        if isinstance(error, InputError) or not _LACKS_AN_ARGUMENT.search(str(error)):
            raise
        raise InputError(
            f"The optimizer ({rule_name(opt_state)}) needs more than the gradient and the "
            f"loss: {error}. {_REMEDY}"
        ) from error


def frozen_fraction(opt_state: optax.OptState, active: Params, params: Params) -> jax.Array:
    """The share of the weights that the masked update held still, if the rule has it."""
    if not freezes(opt_state):
        return jnp.float32(0)

    def idle(on: jax.Array, w: jax.Array) -> jax.Array:
        return jnp.sum(jnp.logical_not(on), dtype=jnp.float32) * (w.size / jnp.size(on))

    counts = jax.tree.map(idle, jax.tree.broadcast(active, params), params)
    return optax.tree.sum(counts) / float(optax.tree.size(params))


def scored_params(params: Params, opt_state: optax.OptState) -> Params:
    """The weights to evaluate and keep. A schedule-free rule trains at other ones."""
    if not (states := trees.nodes_of(optax.contrib.ScheduleFreeState, opt_state)):
        return params
    if states[1:] or trees.flatten(states[0].z).keys() != trees.flatten(params).keys():
        raise InputError("schedule_free covers only some of the weights. Let it wrap the rest.")
    return optax.contrib.schedule_free_eval_params(states[0], params)
