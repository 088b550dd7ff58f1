"""`--model=FILE.py:NAME`: a researcher's own model on the command line."""

import contextlib
import functools
import inspect
import itertools
import sys
import traceback
import types
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdrop.core.model import Model
from jaxdrop.data.dataset import Dataset
from jaxdrop.errors import InputError, JaxdropWarning, suggest
from jaxdrop.flax.adapter import from_flax
from jaxdrop.settings import bundled

_EXAMPLES: dict[tuple, np.ndarray] = {}


def model_from_file(spec: str, data: Dataset) -> Model:
    file, _, name = spec.rpartition(":")
    if not (path := bundled.model_file(file)).is_file():
        raise InputError(f"There is no file {file}. Check the path in --model={spec}.")
    module = _imported(path, path.read_bytes())
    if not callable(function := getattr(module, name, None)):
        own = [
            k for k, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__
        ]
        raise InputError(f"{file} has no function named {name!r}. {suggest(name, own)}")
    if isinstance(function, type):
        raise InputError(
            f"{name} in {file} is a class. Name a function of the data that makes the model, as "
            f"in: def make(data): return {name}(data.num_classes)"
        )
    takes_rngs = "rngs" in inspect.signature(function).parameters
    made = functools.partial(function, data) if takes_rngs else _guarded(path, function, data)
    if isinstance(made, Model):
        return made
    if (known := (function, data.example_shape, data.num_classes)) not in _EXAMPLES:
        with jax.core.eval_context(), warnings.catch_warnings():
            warnings.simplefilter("ignore", JaxdropWarning)
            _EXAMPLES[known] = _example_for(made, data)
    return _guarded(path, from_flax, made, _EXAMPLES[known])


@functools.lru_cache(maxsize=16)
def _imported(path: Path, source: bytes) -> types.ModuleType:
    """Its neighbours can be imported while it loads, as if it were run as a script."""
    module = types.ModuleType(f"jaxdrop_model_{path.stem}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    sys.path.insert(0, str(path.parent))
    try:
        with jax.core.eval_context():  # It may be first needed under a trace, but outlives that.
            _guarded(path, lambda: exec(compile(source, path, "exec"), vars(module)))
    finally:
        sys.path.remove(str(path.parent))
    return module


def _example_for(module: Any, data: Dataset) -> np.ndarray:
    """The first form of input for which the module gives each example its own outputs.

    If none does, it is flat rows, whose error the caller then shows.
    """
    shape = data.example_shape
    with_channel = (*shape, 1) if len(shape) == 2 else shape
    shapes = list(dict.fromkeys([shape, with_channel, (data.features,)]))
    mixing = False
    for kind, own in itertools.product((np.float32, np.int32), shapes):
        with contextlib.suppress(Exception):
            model = from_flax(module, example := np.zeros((1, *own), kind))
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


def _guarded(path: Path, function: Callable, *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except (InputError, JaxdropWarning):
        raise
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        line = f", line {frames[-1].lineno}," if frames else ""
        raise InputError(f"{path.name}{line} raised {type(error).__name__}: {error}") from error
