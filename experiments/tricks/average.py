"""An exponential average of the weights, as in the mean teacher (Tarvainen and Valpola 2017)."""

import dataclasses

import optax

import jaxdrop as jd


def average(recipe: jd.Recipe, *, decay: float = 0.99) -> jd.Recipe:
    """`a <- decay * a + (1 - decay) * w` after each step, and `a` is what gets scored."""

    def update(updates: optax.Updates, a: optax.Params, params: optax.Params) -> tuple:
        return updates, optax.incremental_update(optax.apply_updates(params, updates), a, 1 - decay)

    rule = optax.chain(recipe.optimizer, optax.GradientTransformation(lambda w: w, update))
    return dataclasses.replace(recipe, optimizer=rule, scored_params=lambda s: s.opt_state[1])
