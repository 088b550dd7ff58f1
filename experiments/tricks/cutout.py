"""Cutout (DeVries and Taylor 2017): an augmentation."""

import dataclasses

import jax
import jax.numpy as jnp

import jaxdrop as jd


def cutout(recipe: jd.Recipe, *, data: jd.Dataset, side: int = 3) -> jd.Recipe:
    """Zeroes a square of each centred image, around a random pixel. It may overhang the edge."""
    shape = data.example_shape

    def cut(key: jax.Array, row: jax.Array) -> jax.Array:
        corner = jax.random.randint(key, (2, 1, 1), 0, jnp.array(shape[:2])[:, None, None])
        offsets = jnp.indices(shape[:2]) - corner + side // 2
        inside = ((offsets >= 0) & (offsets < side)).all(axis=0)
        return jnp.where(inside[..., None], 0, row.reshape(*shape[:2], -1)).ravel()

    def transform(key: jax.Array, batch: tuple) -> tuple:
        x = jax.vmap(cut)(jax.random.split(jax.random.fold_in(key, 2), len(batch[0])), batch[0])
        return recipe.transform(key, (x, batch[1])) if recipe.transform else (x, batch[1])

    return dataclasses.replace(recipe, transform=transform)
