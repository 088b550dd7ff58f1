"""What steps can draw before they are taken: their rows, their masks' bits and their keys.

Philox compiles slowly, so it is kept out of the step where it can be.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxdrop.core import streams
from jaxdrop.core.jaxprs import Equation, as_traced, interpret, operations
from jaxdrop.core.model import Tree
from jaxdrop.core.noise import FromBits
from jaxdrop.training import masking
from jaxdrop.training.step import Recipe, TrainState, dense_step


class Draws(NamedTuple):
    """Each has a row for each step, or is None if the steps do not draw it in advance.

    Attributes:
        rows: The batch's examples. An epoch's last batch is filled up from the one before it.
        bits: `streams.site_bits` of the masks.
        keys: Of the transform.
    """

    rows: jax.Array | None
    bits: jax.Array | None
    keys: jax.Array | None


@dataclasses.dataclass(frozen=True)
class Drawer:
    """All that a recipe's draws depend on, but for the seed and the number of examples.

    Attributes:
        batch_size: None if each step takes all examples.
        sites: The number of masks whose bits are drawn.
    """

    batch_size: int | None
    sites: int
    transforms: bool

    @functools.partial(jax.jit, static_argnums=0, inline=True)  # Traced once for all data sets.
    def __call__(
        self, root: jax.Array, steps: jax.Array, examples: jax.Array | int, skipped: Tree = 0
    ) -> Draws:
        """For the `steps` of the run that has this `root`.

        `skipped` is for a state that has taken so many steps by hand, outside of any epoch.
        """

        def rows(step: jax.Array, size: int) -> jax.Array:
            epoch, batch = jnp.divmod(step - skipped, -(-examples // size))
            places = batch * size + jnp.arange(size)
            places = jnp.where(places < examples, places, places - size)
            key = streams.stream(root, streams.ORDER, epoch)
            return streams.shuffled(key, places[None], examples)[0]

        def of_step(step: jax.Array) -> Draws:
            masks_key = streams.stream(root, streams.MASKS, step)
            return Draws(
                rows(step, self.batch_size) if self.batch_size else None,
                streams.site_bits(masks_key, self.sites) if self.sites else None,
                streams.stream(root, streams.TRANSFORM, step) if self.transforms else None,
            )

        return jax.vmap(of_step)(steps)


def drawer_for(state: TrainState, recipe: Recipe, examples: int) -> Drawer:
    """Another step than `dense_step` may alter the state, and so draws its own bits and keys."""
    noise, is_dense = recipe.noise_at(state.step), recipe.step is dense_step
    sites = 0
    if is_dense and noise is not None and isinstance(noise.sample, FromBits):
        sites = len(masking.sites_of(recipe.model, noise, state.params))
    size = examples if recipe.batch_size == "full" else int(recipe.batch_size)
    return Drawer(size if size < examples else None, sites, is_dense and bool(recipe.transform))


def with_stored_draws(function: Callable) -> Callable:
    """The same function, with `streams.stored` around each of its random draws."""

    def rule(equation: Equation, operands: list) -> list:
        results = as_traced(equation, operands)
        is_draw = "random_bits" in operations([equation])
        return list(map(streams.stored, results)) if is_draw else results

    def storing(*arguments: Tree) -> Tree:
        returned: list[Tree] = []

        def arrays(*arguments: Tree) -> list[jax.Array]:
            returned.append(function(*arguments))
            return [leaf for leaf in jax.tree.leaves(returned) if isinstance(leaf, jax.Array)]

        program = jax.make_jaxpr(arrays)(*arguments)
        results = map(jnp.asarray, interpret(program, jax.tree.leaves(arguments), rule))
        return jax.tree.map(lambda x: next(results) if isinstance(x, jax.Array) else x, returned[0])

    return function if jax.config.values["jax_disable_jit"] else storing
