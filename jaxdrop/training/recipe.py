"""A recipe: everything about a run but its seed and its data."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import optax

from jaxdrop import draws
from jaxdrop.choices import PRECISIONS
from jaxdrop.errors import InputError, check_choice
from jaxdrop.models.model import Model
from jaxdrop.noise import Noise, bernoulli, fixed_count, gaussian
from jaxdrop.training.dense import dense_step
from jaxdrop.training.state import Batch, Metrics, TrainState


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to train. It passes through `jit` as a constant; to trace a rate, build it inside.

    Attributes:
        model: What to train.
        optimizer: Any optax transformation. It is offered `active=`, for the masked update.
        noise: None, a `Noise`, or a function from the step count to one.
        batch_size: Examples a step, or "full". An epoch's last batch may be smaller.
        step: `(state, recipe, batch) -> (state, metrics)`: `dense_step`, or a fast path.
        precision: Of the products in training: "float32", "tensorfloat32" or "bfloat16".
            Weights, velocities and evaluation are always float32.
    """

    model: Model
    optimizer: optax.GradientTransformation
    noise: Noise | Callable[[jax.Array], Noise] | None = None
    batch_size: int | Literal["full"] = 100
    step: Callable[[TrainState, "Recipe", Batch], tuple[TrainState, Metrics]] = dense_step
    precision: str = "float32"

    def __post_init__(self) -> None:
        check_choice("precision", self.precision, PRECISIONS)
        if not hasattr(self.optimizer, "update"):
            raise InputError("optimizer is not an optax rule. Call it, as in momentum(0.1).")
        uncalled = any(self.noise is kind for kind in (bernoulli, fixed_count, gaussian))
        if uncalled or not (callable(self.noise) or isinstance(self.noise, Noise | None)):
            raise InputError(f"noise is {self.noise!r}. Give a Noise, such as bernoulli(0.5).")
        size = self.batch_size
        if not (size > 0 if isinstance(size, numbers.Integral) else size == "full"):
            raise InputError(f'batch_size is {size!r}. Give a positive whole number or "full".')

    def noise_at(self, step: jax.Array) -> Noise | None:
        return self.noise(step) if callable(self.noise) else self.noise


def steps_per_epoch(examples: int, batch_size: int | Literal["full"]) -> int:
    return 1 if batch_size == "full" else -(-examples // batch_size)


def init_state(key: jax.Array, recipe: Recipe) -> TrainState:
    """Starts a run. `jax.random.key(seed)` gives the run that a sweep makes of that seed."""
    return state_from_root(draws.root(key), recipe)


def state_from_root(root: jax.Array, recipe: Recipe) -> TrainState:
    params = recipe.model.init(draws.stream(root, draws.WEIGHTS))
    opt_state = recipe.optimizer.init(params)
    return TrainState(params=params, opt_state=opt_state, step=jnp.zeros((), jnp.int32), key=root)
