"""What the trainer needs to know about a model."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxdrop.core.task_interface import Loss
from jaxdrop.core.tasks import default_error, default_loss
from jaxdrop.errors import InputError

Tree = Any  # Arrays, nested in dicts, lists and tuples.
Params = Tree
Buffers = Tree
Batch = tuple[Tree, Tree]  # x [batch, features], and targets
Metrics = dict[str, jax.Array]
Masks = tuple[jax.Array, ...]
Scalar = float | jax.Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Site:
    """A place where noise enters. Its mask broadcasts to `[batch, *shape]`.

    Attributes:
        name: For a `keep` that is a dict.
        shape: Of one example's mask.
        weight: The path of a weight, such as "layer_0/kernel", if the mask multiplies that.
            The trainer then applies the mask, and a batch shares it.
        keep: That of the model's own `Dropout` layer here, which a noise replaces.
        training_only: Whether evaluation passes it by. Its masks are then divided by their mean.
        draws_with: An earlier site whose random numbers it shares, as layers with one key do.
    """

    name: str
    shape: tuple[int, ...]
    weight: str | None = dataclasses.field(default=None, repr=False)
    keep: float | None = dataclasses.field(default=None, repr=False, compare=False)
    training_only: bool = dataclasses.field(default=False, repr=False)
    draws_with: str | None = dataclasses.field(default=None, repr=False)


def no_buffers(_: jax.Array) -> Buffers:
    return {}


@dataclasses.dataclass(frozen=True)
class _Stateless:
    """The `forward` of a model that has only an `apply`."""

    apply: Callable[..., jax.Array]

    def __call__(
        self, params: Params, buffers: Buffers, x: jax.Array, *, masks: Masks | None, **_: object
    ) -> tuple[jax.Array, Buffers]:
        return self.apply(params, x, masks), buffers


@dataclasses.dataclass(frozen=True)
class _Evaluating:
    """The `apply` of a model that has only a `forward`."""

    forward: Callable
    init_buffers: Callable

    def __call__(self, params: Params, x: jax.Array, masks: Masks | None = None) -> jax.Array:
        key = jax.random.key(0)
        if jax.tree.leaves(buffers := self.init_buffers(key)):
            raise InputError("This model has buffers, which apply lacks. Call its forward.")
        return self.forward(params, buffers, x, masks=masks, key=key, train=False)[0]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Model:
    """A model, as pure functions. Give `apply` or `forward`; the other follows from it.

    Outputs are logits `[batch, classes]`, logits `[batch]` for one class against the rest,
    `[batch, targets]` for numbers or labels, or `[batch, length, classes]` for tokens.

    Attributes:
        init: `key -> params`.
        apply: `(params, x, masks=None) -> outputs`, with one multiplier a site in `masks`.
        loss: `(outputs, targets) -> [batch]`. It is what gets reported. For labels and tokens it
            is each example's mean, or has a value for each target.
        error: `(logits, labels) -> [batch]`, true where the answer is wrong.
        sites: Where noise enters.
        active: `(params, masks) ->` booleans that broadcast to `params`, true for the weights
            that took part in the step. Only the masked update needs it.
        init_buffers: `key ->` state that is not trained, such as BatchNorm's statistics.
        forward: `(params, buffers, x, *, masks, key, train) -> (outputs, buffers)`. Training
            and evaluation call nothing else.
        integer_inputs: Whether inputs are ids, which no precision may round.
    """

    init: Callable[[jax.Array], Params]
    apply: Callable[..., jax.Array] = None  # type: ignore[assignment]
    loss: Loss = default_loss
    error: Loss = default_error
    sites: tuple[Site, ...] = ()
    active: Callable[[Params, Masks], Params] | None = None
    init_buffers: Callable[[jax.Array], Buffers] = no_buffers
    forward: Callable[..., tuple[jax.Array, Buffers]] = None  # type: ignore[assignment]
    integer_inputs: bool = False
    # `dataclasses.replace` carries this along, which tells what it replaced.
    _former: tuple = dataclasses.field(default=(None, None), repr=False, compare=False)

    def __post_init__(self) -> None:
        apply, forward = self.apply, self.forward
        if apply is None and forward is None:
            raise InputError("The model has neither apply nor forward. Give one.")
        if forward is None or isinstance(forward, _Stateless):
            forward = _Stateless(apply)
        elif forward is self._former[1] and apply is not self._former[0]:
            raise InputError(
                "This model has buffers or a training mode, which a replaced apply would switch "
                "off. Replace forward instead."
            )
        elif apply is None or apply is self._former[0]:
            apply = _Evaluating(forward, self.init_buffers)
        object.__setattr__(self, "apply", apply)
        object.__setattr__(self, "forward", forward)
        object.__setattr__(self, "_former", (apply, forward))

    def is_positive(self, labels: jax.Array) -> jax.Array:
        """For a model with one logit: the labels for which a positive logit is no error."""
        return jnp.logical_not(self.error(jnp.ones(len(labels)), labels))
