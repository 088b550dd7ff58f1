"""What the trainer needs to know about a model."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

Params = Any
Masks = tuple[jax.Array, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Site:
    """A place where noise enters. Its mask broadcasts to `[batch, *shape]`."""

    name: str
    shape: tuple[int, ...]


def misclassified(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return (logits > 0 if logits.ndim == 1 else jnp.argmax(logits, axis=-1)) != labels


@dataclasses.dataclass(frozen=True, kw_only=True)
class Model:
    """A classifier, as pure functions.

    Attributes:
        init: `key -> params`.
        apply: `(params, x, masks=None) -> logits`, with one multiplier a site in `masks`.
            Logits are `[batch, classes]`, or `[batch]` for one class against the rest.
        loss: `(logits, labels) -> [batch]`.
        error: `(logits, labels) -> [batch]`, true where the answer is wrong.
        sites: Where noise enters.
        active: `(params, masks) ->` booleans that broadcast to `params`, true for the weights
            that took part in the step. Only the masked update needs it.
    """

    init: Callable[[jax.Array], Params]
    apply: Callable[..., jax.Array]
    loss: Callable[[jax.Array, jax.Array], jax.Array] = (
        optax.softmax_cross_entropy_with_integer_labels
    )
    error: Callable[[jax.Array, jax.Array], jax.Array] = misclassified
    sites: tuple[Site, ...] = ()
    active: Callable[[Params, Masks], Params] | None = None
