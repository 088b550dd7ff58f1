"""What a sweep checks of a recipe before it trains, whether flags, a trick or `build` made it.

It refuses outputs that do not fit the data, noise that ignores its key, and a model that reads the
tokens that it is to predict.
"""

import contextlib
import itertools
from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from jaxdrop.core.model import Batch, Tree
from jaxdrop.core.tasks import PADDING, TASKS
from jaxdrop.data.dataset import Dataset
from jaxdrop.errors import InputError, warn
from jaxdrop.flax import keys
from jaxdrop.sweeps import signature
from jaxdrop.training import masking
from jaxdrop.training.data_checks import check_forward
from jaxdrop.training.step import Recipe, TrainState, batch_loss, train_step

# Of batches. An array that has each as its length in turn follows the batch: it is no matrix.
_ODD_SIZES = (29, 31)
_CUTS = 24


def check_outputs(recipe: Recipe, forward: ClosedJaxpr, data: Dataset) -> None:
    check_forward(recipe, forward, data)
    if (shape := forward.out_avals[0].shape)[1:] and shape[-1] > data.num_classes:
        warn(
            f"The model has {shape[-1]} outputs for {data.num_classes} classes. Size it with "
            "data.num_classes."
        )


def refuse_fixed_noise(state: TrainState, recipe: Recipe, batch: Batch) -> None:
    """Noise that does not come from its key would be the same at every step."""

    def step(state: TrainState, batch: Batch) -> Tree:
        return train_step(state, recipe, batch)

    # NumPy draws while JAX traces, so its numbers become constants, and others the next time.
    if signature.of_function(step, state, batch) != signature.of_function(step, state, batch):
        raise _fixed_noise("The training step")

    def masks(key: jax.Array, batch: Batch) -> Tree:
        noise = recipe.noise_at(state.step)
        return masking.draw(key, recipe.model, noise, state.params, len(batch[0]))

    def objective(root: jax.Array, batch: Batch) -> Tree:
        return batch_loss(state.params, state.replace(key=root), recipe, batch)[0]

    def is_fixed(part: Callable, size: int) -> bool:
        odd = jax.tree.map(lambda x: jnp.zeros((size, *x.shape[1:]), x.dtype), batch)
        key = state.key if part is objective else jax.random.key(0)
        with contextlib.suppress(TypeError, ValueError):  # It may need the recipe's batch size.
            return _has_fixed_noise(jax.make_jaxpr(part)(key, odd), size, part is objective)
        return False

    parts = {"transform": recipe.transform, "noise": masks, "objective or model": objective}
    for name, part in parts.items():
        if part and all(is_fixed(part, size) for size in _ODD_SIZES):
            raise _fixed_noise(f"The {name}")


def _has_fixed_noise(program: ClosedJaxpr, size: int, by_example: bool) -> bool:
    """Whether it draws by a constant key, or holds random-looking numbers for each example.

    A model may well draw fixed numbers, such as a projection, but not `by_example`.
    """
    for draw, key in keys.key_uses(program.jaxpr):
        is_fixed = (
            draw.primitive.name == "random_bits" and key and keys.STEP not in key.changes_with
        )
        if is_fixed and (not by_example or size in draw.outvars[0].aval.shape):
            return True
    return any(_is_noise(constant, size) for constant in _constants(program))


def _constants(program: Tree) -> list[Tree]:
    nested = [v for e in program.eqns for v in e.params.values() if isinstance(v, ClosedJaxpr)]
    return [*getattr(program, "consts", ()), *itertools.chain(*map(_constants, nested))]


def _is_noise(constant: Tree, size: int) -> bool:
    if isinstance(constant, jax.core.Tracer) or np.shape(constant)[:1] != (size,):
        return False
    rows = np.asarray(constant).reshape(size, -1)
    return rows.shape[1] > 1 and len(np.unique(rows, axis=0)) > 2


def _fixed_noise(part: str) -> InputError:
    return InputError(
        f"{part} draws random numbers without its key, so they would be the same at every step and "
        "for every seed. Draw them with jax.random, from the key that it is given; an objective "
        "has forward.key()."
    )


def refuse_reading_ahead(data: Dataset, families: Collection[Tree]) -> None:
    """Where each target is the next input. A tagger may look both ways."""
    x, targets = (np.asarray(part[:1000]) for part in data.train)
    if not TASKS[data.task].takes_ids or x.shape != targets.shape:
        return
    counted = targets[:, :-1] != PADDING
    if not counted.any() or np.mean(x[:, 1:] == targets[:, :-1], where=counted) < 0.99:
        return
    # Each sequence after the first has other ids from its cut on.
    length = x.shape[1]
    cuts = np.union1d(np.arange(1, min(length, _CUTS // 2)), np.linspace(1, length - 1, _CUTS // 2))
    later = np.arange(length) >= np.append(length, cuts.astype(int))[:, None]
    sequences = np.where(later, (x[0] + 1) % max(data.vocabulary, 2), x[0]).astype(x.dtype)
    for family in {family.signature["model"]: family for family in families}.values():
        changes = np.asarray(jax.jit(lambda x, family=family: _changes(family, x))(sequences))
        if (early := np.argwhere((changes > 1e-4 * changes.max()) & ~later)).size:
            raise InputError(
                f"In arm {family.point['arm']!r}, the answer at position {early[0, 1]} depends on "
                "later characters or tokens, so the model can read the one that it is to predict. "
                "Make it causal, as a mask does for attention."
            )


def _changes(family: Tree, sequences: jax.Array) -> jax.Array:
    """How far each position's outputs are from the first sequence's, under random weights."""
    model, key, rng = family.blank_recipe().model, jax.random.key(0), np.random.default_rng(0)
    shapes = jax.eval_shape(model.init, key)
    params = jax.tree.map(lambda w: jnp.asarray(rng.normal(0, 0.3, w.shape), w.dtype), shapes)
    buffers = model.init_buffers(key)

    def outputs(ids: jax.Array) -> jax.Array:
        with jax.default_matmul_precision("float32"):
            y = model.forward(params, buffers, ids[None], masks=None, key=key, train=False)[0]
        return y[0, :, :64]

    found = jax.lax.map(outputs, sequences)
    return jnp.abs(found - found[0]).max(axis=-1)
