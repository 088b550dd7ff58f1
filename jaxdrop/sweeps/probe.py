"""The one probe of a recipe before it trains, whether flags, a trick or `build` made it.

It refuses noise that ignores its key, and a model that reads the tokens that it is to predict.
`training/fit.py` has what `train` checks too, such as a final softmax.
"""

import contextlib
import itertools
from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jaxdrop.core.model import Batch, Tree
from jaxdrop.core.tasks import PADDING, TASKS
from jaxdrop.errors import InputError
from jaxdrop.flax import keys
from jaxdrop.sweeps import signature
from jaxdrop.sweeps.spec import Spec
from jaxdrop.training import masking
from jaxdrop.training.step import Recipe, TrainState, batch_loss, train_step

_ODD_SIZE = 29  # Of a batch, so that no other axis is likely to have it.
_CUTS = 24


def probed_step(state: TrainState, recipe: Recipe, batch: Batch) -> Tree:
    """The leaves of one step's result. Noise that would be the same at every step is refused."""

    def traced(function: Callable, *arguments: Tree) -> ClosedJaxpr:
        return jax.make_jaxpr(lambda *arguments: function(*arguments))(*arguments)  # Never cached.

    def step(state: TrainState, batch: Batch) -> Tree:
        return train_step(state, recipe, batch)

    program = traced(step, state, batch)
    result = jaxpr_as_fun(program)(*jax.tree.leaves((state, batch)))
    # NumPy draws while JAX traces, so its numbers become constants, and others the next time.
    if signature.of_program(traced(step, state, batch)) != signature.of_program(program):
        raise _fixed_noise("The training step")
    odd = jax.tree.map(lambda x: jnp.zeros((_ODD_SIZE, *x.shape[1:]), x.dtype), batch)
    noise, key = recipe.noise_at(state.step), jax.random.key(0)

    def masks(key: jax.Array, batch: Batch) -> Tree:
        return masking.draw(key, recipe.model, noise, state.params, _ODD_SIZE)

    def objective(key: jax.Array, batch: Batch) -> Tree:
        return batch_loss(state.params, state.replace(key=key), recipe, batch)[0]

    parts: dict[str, Callable | None] = {"transform": recipe.transform, "noise": masks}
    parts["objective or model"] = objective
    for name, part in parts.items():
        is_fixed, is_model = False, part is objective
        with contextlib.suppress(TypeError, ValueError):  # It may need the recipe's batch size.
            if part is not None:
                program = traced(part, state.key if is_model else key, odd)
                is_fixed = _has_fixed_noise(program, by_example=is_model)
        if is_fixed:
            raise _fixed_noise(f"The {name}")
    return result


def _has_fixed_noise(program: ClosedJaxpr, by_example: bool) -> bool:
    """Whether it draws by a constant key, or holds random-looking numbers for each example.

    A model may well draw fixed numbers, such as a projection, but not `by_example`.
    """
    for draw, key in keys.key_uses(program.jaxpr):
        is_fixed = (
            draw.primitive.name == "random_bits" and key and keys.STEP not in key.changes_with
        )
        if is_fixed and (not by_example or _ODD_SIZE in draw.outvars[0].aval.shape):
            return True
    return any(map(_is_noise, _constants(program)))


def _constants(program: Tree) -> list[Tree]:
    nested = [v for e in program.eqns for v in e.params.values() if isinstance(v, ClosedJaxpr)]
    return [*getattr(program, "consts", ()), *itertools.chain(*map(_constants, nested))]


def _is_noise(constant: Tree) -> bool:
    if isinstance(constant, jax.core.Tracer) or np.shape(constant)[:1] != (_ODD_SIZE,):
        return False
    rows = np.asarray(constant).reshape(_ODD_SIZE, -1)
    return rows.shape[1] > 1 and len(np.unique(rows, axis=0)) > 2


def _fixed_noise(part: str) -> InputError:
    return InputError(
        f"{part} draws random numbers without its key, so they would be the same at every step and "
        "for every seed. Draw them with jax.random, from the key that it is given; an objective "
        "has forward.key()."
    )


def refuse_reading_ahead(spec: Spec, families: Collection[Tree]) -> None:
    """Where each target is the next input. A tagger may look both ways."""
    data = spec.splits.data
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
