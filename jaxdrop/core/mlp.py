"""The built-in models: the dropout perceptron, and softmax and logistic regression."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import optax

from jaxdrop import limits
from jaxdrop.choices import ACTIVATIONS
from jaxdrop.core.layers import active_in_stack, affine, normalise
from jaxdrop.core.model import Buffers, Masks, Model, Params, Site
from jaxdrop.core.tasks import default_error
from jaxdrop.errors import InputError, check_choice

Initializer = Callable[..., jax.Array]
HE = jax.nn.initializers.variance_scaling(2.0, "fan_in", "normal")
SMALL = jax.nn.initializers.normal(0.01)


@dataclasses.dataclass(frozen=True)
class Stack:
    """A perceptron's forward pass. Its type tells `submatrix_step` that any widths will do."""

    activation: Callable[[jax.Array], jax.Array]
    one_logit: bool = False

    def __call__(
        self,
        params: Params,
        buffers: Buffers,
        x: jax.Array,
        *,
        masks: Masks | None,
        train: bool,
        **_: object,
    ) -> tuple[jax.Array, Buffers]:
        a, moved = affine(params["layer_0"], x, masks, 0), {}
        layers = len(params) - len(buffers)  # Each BatchNorm is in both.
        for i in range(1, layers):
            if (norm := f"norm_{i - 1}") in buffers:
                a, moved[norm] = normalise(params[norm], buffers[norm], a, train)
            a = affine(params[f"layer_{i}"], self.activation(a), masks, i)
        return a[:, 0] if self.one_logit else a, moved

    def apply(self, params: Params, x: jax.Array, masks: Masks | None = None) -> jax.Array:
        return self(params, {}, x, masks=masks, train=False)[0]


def is_plain_stack(model: Model) -> bool:
    """Whether a model is a built-in one without BatchNorm, and with its passes not replaced."""
    return isinstance(getattr(model.apply, "__self__", None), Stack)


def mlp(
    sizes: Sequence[int],
    *,
    activation: str | Callable[[jax.Array], jax.Array] = "relu",
    init: Initializer = HE,
    batch_norm: bool = False,
) -> Model:
    """A perceptron whose units, inputs included, put out `z = m * f(a)` for a mask `m`.

    Args:
        sizes: Inputs, hidden widths, and classes (1 for regression). Each but the last has a site.
        activation: "relu", "sigmoid", "tanh" or a function.
        init: `(key, shape, dtype) -> kernel`; He's normal by default. Biases start at zero.
        batch_norm: Normalises each hidden layer's `a` over the batch.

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

    def norms(**starts: float) -> Params:
        return {
            f"norm_{i}": {name: jnp.full(size, v, jnp.float32) for name, v in starts.items()}
            for i, size in enumerate(sizes[1:-1] if batch_norm else ())
        }

    def initialise(key: jax.Array) -> Params:
        return norms(scale=1, bias=0) | {
            f"layer_{i}": {
                "kernel": init(jax.random.fold_in(key, i), shape, jnp.float32),
                "bias": jnp.zeros(shape[1], jnp.float32),
            }
            for i, shape in enumerate(itertools.pairwise(sizes))
        }

    sites = tuple(
        Site(name=f"hidden_{i}" if i else "input", shape=(size,))
        for i, size in enumerate(sizes[:-1])
    )
    stack = Stack(activation)
    model = Model(init=initialise, apply=stack.apply, sites=sites, active=active_in_stack)
    if not batch_norm:
        return model
    return dataclasses.replace(model, forward=stack, init_buffers=lambda _: norms(mean=0, var=1))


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
        return default_error(logits, labels == positive_class)

    apply = Stack(jax.nn.identity, one_logit=True).apply
    return dataclasses.replace(unit, apply=apply, loss=loss, error=error)
