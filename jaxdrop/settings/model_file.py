"""`--model=FILE.py:NAME`: a researcher's own model on the command line."""

import contextlib
import functools
import inspect
import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np

from jaxdrop.core.model import Model
from jaxdrop.data.dataset import Dataset
from jaxdrop.errors import InputError, JaxdropWarning
from jaxdrop.flax.adapter import from_flax
from jaxdrop.flax.modules import Module
from jaxdrop.settings.user_files import guarded, load, path_of

_EXAMPLES: dict[tuple, np.ndarray] = {}


def model_from_file(spec: str, data: Dataset) -> Model:
    function, path = load(spec, "--model"), path_of(spec)
    if isinstance(function, type) or not callable(function):
        raise InputError(
            f"{spec} is a class or a value. Name a function of the data that makes the model, as "
            "in: def make(data): return Net(data.num_classes)"
        )
    takes_rngs = "rngs" in inspect.signature(function).parameters
    module = functools.partial(function, data) if takes_rngs else guarded(path, function, data)
    if isinstance(module, Model):
        return module
    if (problem := (function, data.example_shape, data.num_classes)) not in _EXAMPLES:
        with jax.core.eval_context(), warnings.catch_warnings():
            warnings.simplefilter("ignore", JaxdropWarning)
            _EXAMPLES[problem] = _example_for(module, data)
    return guarded(path, from_flax, module, _EXAMPLES[problem])


def _example_for(module: Module, data: Dataset) -> np.ndarray:
    """The first form of input that keeps examples apart; else flat rows, to show their error."""
    shape = data.example_shape
    with_channel = (*shape, 1) if len(shape) == 2 else shape
    shapes = list(dict.fromkeys([shape, with_channel, (data.features,)]))
    mixing = False
    for dtype, form in itertools.product((np.float32, np.int32), shapes):
        with contextlib.suppress(Exception):
            model = from_flax(module, example := np.zeros((1, *form), dtype))
            passes = functools.partial(_two_passes, model, data.features)
            if jax.eval_shape(passes)[0].shape == (3, data.num_classes):
                if len(shapes) == 1 or jax.jit(passes)()[1]:
                    return example
                mixing = True
    if mixing:
        raise InputError(
            f"With examples of shape {shape}, the model's answer for one depends on the others "
            "in its batch. Return jaxdrop.from_flax(module, example), with the input that it takes."
        )
    return np.zeros((1, *shapes[-1]), np.float32)


def _two_passes(model: Model, features: int) -> tuple[jax.Array, jax.Array]:
    """A batch's outputs, and whether its first example leaves the others' alone.

    Flax takes an input that lacks an axis for a single example, and would slide over the batch.
    """
    key, rng = jax.random.key(0), np.random.default_rng(0)
    shapes, x = jax.eval_shape(model.init, key), rng.random((3, features), np.float32)
    params = jax.tree.map(lambda w: rng.normal(0, 0.1, w.shape).astype(w.dtype), shapes)
    state = jax.device_put(params), model.init_buffers(key)
    before, after = (
        model.forward(*state, jnp.asarray(batch), masks=None, key=key, train=False)[0]
        for batch in (x, np.vstack([x[:1] + 1, x[1:]]))
    )
    return before, jnp.allclose(before[1:], after[1:], atol=1e-6, equal_nan=True)
