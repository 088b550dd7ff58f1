"""Logistic and softmax regression: perceptrons with no hidden layer."""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from jaxdrop.core.mlp import Initializer, Stack, mlp
from jaxdrop.core.model import Model, misclassified

SMALL = jax.nn.initializers.normal(0.01)


def softmax(features: int, classes: int, *, init: Initializer = SMALL) -> Model:
    """`y = softmax(x @ w + b)`. The cross-entropy's gradient is `outer(x, y - onehot(t))`.

    With one class it is linear regression.

    >>> softmax(64, 10).init(jax.random.key(0))["layer_0"]["kernel"].shape
    (64, 10)
    """
    return mlp((features, classes), init=init)


def logistic(features: int, *, positive_class: int = 1, init: Initializer = SMALL) -> Model:
    """`y = sigmoid(x @ w + b)`, with target `t = (label == positive_class)`.

    The loss `-(t log y + (1 - t) log(1 - y))` is computed from the logit, so it never
    overflows. Its gradient is `(y - t) x`. The kernel is `[features, 1]`; logits are `[batch]`.

    >>> logistic(64).loss(jnp.array([-1e4]), jnp.array([1])).tolist()
    [10000.0]
    """
    unit = mlp((features, 1), init=init)

    def loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(logits, jnp.equal(labels, positive_class))

    def error(logits: jax.Array, labels: jax.Array) -> jax.Array:
        return misclassified(logits, labels == positive_class)

    apply = Stack(jax.nn.identity, one_logit=True).apply
    return dataclasses.replace(unit, apply=apply, loss=loss, error=error)
