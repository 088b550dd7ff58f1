"""Curriculum dropout (Morerio et al. 2017): a noise that grows as training goes on."""

import dataclasses

import jax
import jax.numpy as jnp

import jaxdrop as jd


def curriculum(
    recipe: jd.Recipe, *, keep: list[float], steps: int, speed: float = 10.0
) -> jd.Recipe:
    """`keep(t) = keep + (1 - keep) * exp(-speed * t / steps)`."""

    def noise(step: jax.Array) -> jd.Noise:
        left = jnp.exp(-speed * step / steps)
        return jd.bernoulli(jax.tree.map(lambda k: k + (1 - k) * left, keep), scaling="train")

    return dataclasses.replace(recipe, noise=noise)
