"""`--model=FILE.py:NAME`: a researcher's own model on the command line."""

import contextlib
import functools
import inspect
import sys
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxdrop.data.dataset import Dataset
from jaxdrop.errors import InputError, JaxdropWarning, suggest
from jaxdrop.models.flax_adapter import from_flax
from jaxdrop.models.model import Model


def model_from_file(spec: str, data: Dataset) -> Model:
    file, _, name = spec.rpartition(":")
    if not (path := Path(file).expanduser().resolve()).is_file():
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
    if "rngs" in inspect.signature(function).parameters:
        return _wrapped(lambda rngs: function(data, rngs=rngs), data, path)
    made = _guarded(path, function, data)
    return made if isinstance(made, Model) else _wrapped(made, data, path)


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


def _wrapped(module: Any, data: Dataset, path: Path) -> Model:
    """Gives the module the first form of input for which it returns `[batch, outputs]`."""
    shape, fitted = data.example_shape, data.preprocessing
    shapes = dict.fromkeys([(data.features,), (*shape, 1) if len(shape) == 2 else shape, shape])
    raw = not fitted.center and fitted.scale in ("auto", "none")
    kinds = [jnp.int32, jnp.float32] if raw and fitted.scale == "none" else [jnp.float32, jnp.int32]
    for kind in kinds:
        for own in shapes:
            # If no form fits, one is tried again below, and its error is shown.
            with contextlib.suppress(Exception):
                model = from_flax(module, jnp.zeros((1, *own), kind))
                if _outputs(model, data).shape[1] >= data.num_classes:
                    return model
    return _guarded(path, from_flax, module, jnp.zeros((1, *list(shapes)[len(shapes) > 2])))


def _outputs(model: Model, data: Dataset) -> Any:
    def run(key: jax.Array) -> jax.Array:
        state, x = (model.init(key), model.init_buffers(key)), jnp.zeros((2, data.features))
        return model.forward(*state, x, masks=None, key=key, train=False)[0]

    return jax.eval_shape(run, jax.random.key(0))


def _guarded(path: Path, function: Callable, *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except (InputError, JaxdropWarning):
        raise
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        line = f", line {frames[-1].lineno}," if frames else ""
        raise InputError(f"{path.name}{line} raised {type(error).__name__}: {error}") from error
