"""The dropout multilayer perceptron."""

import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxdrop import limits
from jaxdrop.choices import ACTIVATIONS
from jaxdrop.errors import InputError, check_choice
from jaxdrop.models.layers import active_in_stack, affine
from jaxdrop.models.model import Masks, Model, Params, Site

Initializer = Callable[..., jax.Array]
HE = jax.nn.initializers.variance_scaling(2.0, "fan_in", "normal")


def mlp(
    sizes: Sequence[int],
    *,
    activation: str | Callable[[jax.Array], jax.Array] = "relu",
    init: Initializer = HE,
) -> Model:
    """A perceptron whose units, inputs included, put out `z = m * f(a)` for a mask `m`.

    Args:
        sizes: Inputs, hidden widths and classes. Each but the last has a site.
        activation: "relu", "sigmoid", "tanh" or a function.
        init: `(key, shape, dtype) -> kernel`; He's normal by default. Biases start at zero.

    >>> model = mlp((784, 1000, 1000, 10))
    >>> [site.name for site in model.sites]
    ['input', 'hidden_1', 'hidden_2']
    >>> model.apply(model.init(jax.random.key(0)), jnp.ones((5, 784))).shape
    (5, 10)
    """
    if len(sizes) < 2 or min(sizes) < 1:
        raise InputError(f"sizes is {sizes}. Give positive (inputs, hidden widths..., classes).")
    limits.check(len(sizes) - 2, limits.LAYERS, "hidden layers", "Use fewer.")
    limits.check(max(sizes[1:]), limits.WIDTH, "units in a layer", "Use a narrower one.")
    if isinstance(activation, str):
        activation = getattr(jax.nn, check_choice("activation", activation, ACTIVATIONS))

    def initialise(key: jax.Array) -> Params:
        return {
            f"layer_{i}": {
                "kernel": init(jax.random.fold_in(key, i), shape, jnp.float32),
                "bias": jnp.zeros(shape[1], jnp.float32),
            }
            for i, shape in enumerate(itertools.pairwise(sizes))
        }

    def apply(params: Params, x: jax.Array, masks: Masks | None = None) -> jax.Array:
        a = affine(params["layer_0"], x, masks, 0)
        for i in range(1, len(params)):
            a = affine(params[f"layer_{i}"], activation(a), masks, i)
        return a

    sites = tuple(
        Site(name=f"hidden_{i}" if i else "input", shape=(size,))
        for i, size in enumerate(sizes[:-1])
    )
    return Model(init=initialise, apply=apply, sites=sites, active=active_in_stack)
