"""Gradient centralisation (Yong et al. 2020): a wrapper of the optimiser."""

import dataclasses

import jax
import optax

import jaxdrop as jd


def centralise(recipe: jd.Recipe) -> jd.Recipe:
    """`g <- g - mean(g)`, over each unit's incoming weights."""

    def centred(g: jax.Array, _: jax.Array) -> jax.Array:
        return g - g.mean(tuple(range(g.ndim - 1)), keepdims=True) if g.ndim > 1 else g

    rule = optax.chain(optax.stateless_with_tree_map(centred), recipe.optimizer)
    return dataclasses.replace(recipe, optimizer=rule)
