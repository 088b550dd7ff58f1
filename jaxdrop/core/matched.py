"""The masked update, with its numbers matched to the standard one's."""

import itertools
from collections.abc import Sequence

import jax.numpy as jnp
import optax

from jaxdrop.core import checks, trees
from jaxdrop.core.masked import freeze_dropped
from jaxdrop.core.model import Params, Scalar
from jaxdrop.core.updates import MomentumState, Rate, at_step, momentum
from jaxdrop.errors import InputError


def matched_momentum(
    learning_rate: Rate,
    decay: Rate = 0.9,
    *,
    keep: Sequence[Scalar],
    weight_decay: Rate = 0.0,
    damped: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """The masked update that acts as `momentum` with these numbers does, for a built-in model.

    With one mask a batch, a weight takes part in a share `k = keep_in * keep_out` of the steps,
    and its velocity ages only then. So each layer gets

        decay <- 1 - (1 - decay) / k        weight_decay <- weight_decay / k

    and, unless `damped`, `learning_rate / k`. `keep` has one value a site.

    >>> w = {"layer_0": {"bias": jnp.zeros(1), "kernel": jnp.zeros((1, 1))}}
    >>> rule, ones = matched_momentum(1.0, 0.75, keep=[0.5]), optax.tree.ones_like(w)
    >>> _, state = rule.update(ones, rule.init(w), w, active=True)
    >>> updates = rule.update(ones, state, w, active=True)[0]["layer_0"]
    >>> updates["bias"].item(), updates["kernel"].item()
    (-1.75, -3.0)
    """
    checks.keeps(keep)
    ends: list[Scalar] = [*keep, 1.0]  # Logits are never masked.
    shares: Params = {}
    for i, (before, after) in enumerate(itertools.pairwise(ends)):
        shares[f"layer_{i}/kernel"] = before * after
        shares |= dict.fromkeys([f"layer_{i}/bias", f"norm_{i}/bias", f"norm_{i}/scale"], after)
    if not (callable(decay) or checks.is_traced((decay, keep))):
        checks.within("At these keeps, the momentum", decay, round(1 - min(shares.values()), 9), 1)

    def update(
        grads: Params, state: MomentumState, params: Params = None
    ) -> tuple[Params, MomentumState]:
        rate, mu, shrink = at_step(state.steps, learning_rate, decay, weight_decay)
        g, v, w = map(trees.flatten, (grads, state.velocity, params))
        if not {f"layer_{len(keep) - 1}/kernel"} <= g.keys() <= shares.keys():
            raise InputError("matched_momentum needs a built-in model, and one keep for each site.")
        updates = {}
        for name, k in ((name, shares[name]) for name in g):
            # A traced momentum that is too low cannot be refused, and poisons its run instead.
            layer_mu = jnp.where(1 - mu <= k * (1 + 1e-6), 1 - (1 - mu) / k, jnp.nan)
            push = g[name]
            if trees.is_kernel(name, push) and not checks.is_zero(shrink):
                push = push + shrink / k * w[name]
            updates[name] = layer_mu * v[name] - rate * (1 - mu if damped else 1) / k * push
        velocity = trees.unflatten(grads, updates)
        return velocity, MomentumState(state.steps + 1, velocity)

    return freeze_dropped(optax.GradientTransformation(momentum(learning_rate).init, update))
