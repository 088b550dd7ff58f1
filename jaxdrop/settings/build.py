"""The built-in `build`. It enters the sweep by the same door as a user's."""

import types
from typing import Any

import jax
import optax

from jaxdrop import noise
from jaxdrop.data.dataset import Dataset
from jaxdrop.models.linear import logistic, softmax
from jaxdrop.models.mlp import mlp
from jaxdrop.models.model import Model
from jaxdrop.results.manifest import Point
from jaxdrop.training.dense import dense_step
from jaxdrop.training.recipe import Recipe, steps_per_epoch
from jaxdrop.training.submatrix import submatrix_step
from jaxdrop.updates import freeze_dropped, max_norm, momentum

BUILD_VERSION = "jaxdrop run"
KEEPS = ("keep", "input_keep", "hidden_keep")


def build(data: Dataset, *, epochs: int, **settings: Any) -> Recipe:
    s = types.SimpleNamespace(**settings)
    drawn = _noise(s)
    thin = drawn is not None and drawn.kept is not None and s.update == "masked"
    return Recipe(
        model=_model(s, data),
        noise=drawn,
        optimizer=_optimizer(s, epochs * steps_per_epoch(len(data.train.x), s.batch_size)),
        batch_size=s.batch_size,
        step=submatrix_step if thin else dense_step,
    )


def static_settings(point: Point) -> tuple[str, ...]:
    """Keeps are compiled in where they fix a shape, or where that spares a linear model masks.

    An MLP's masks cost so little that keep=1 is better off sharing its neighbours' program.
    """
    quiet = point["model"] != "mlp" and 1 in (point["keep"], point["input_keep"])
    return KEEPS if quiet or point["noise"] == "fixed_count" else ()


def _model(s: Any, data: Dataset) -> Model:
    options = {} if s.init_scale is None else {"init": jax.nn.initializers.normal(s.init_scale)}
    if s.model == "logistic":
        positive = data.classes.index(s.positive_class)
        return logistic(data.features, positive_class=positive, **options)
    if s.model == "softmax":
        return softmax(data.features, data.num_classes, **options)
    return mlp((data.features, *s.hidden, data.num_classes), activation=s.activation, **options)


def _noise(s: Any) -> noise.Noise | None:
    keep = s.keep if s.keep is not None else [s.input_keep] + [s.hidden_keep] * len(s.hidden or ())
    if all(isinstance(k, float) and k == 1 for k in jax.tree.leaves(keep)):
        return None
    if s.noise == "gaussian":
        return noise.gaussian(keep, per=s.mask_per)
    kind = noise.fixed_count if s.noise == "fixed_count" else noise.bernoulli
    return kind(keep, per=s.mask_per, scaling=s.scaling)


def _optimizer(s: Any, steps: int) -> optax.GradientTransformation:
    shape = {
        "constant": optax.constant_schedule(1.0),
        "cosine": optax.cosine_decay_schedule(1.0, steps),
        "linear": optax.linear_schedule(1.0, 0.0, steps),
    }[s.schedule]
    rule = momentum(
        lambda step: s.learning_rate * shape(step),
        s.momentum,
        weight_decay=s.weight_decay,
        nesterov=s.momentum_form == "nesterov",
        damped=s.momentum_form == "damped",
    )
    if s.update == "masked":
        rule = freeze_dropped(rule)
    if isinstance(s.max_norm, list):
        return optax.chain(rule, max_norm({f"layer_{i}": c for i, c in enumerate(s.max_norm)}))
    return rule if s.max_norm is None else optax.chain(rule, max_norm(s.max_norm))
