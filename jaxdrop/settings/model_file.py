"""`--model=FILE.py:NAME`: a researcher's own model on the command line."""

import functools
import inspect
import itertools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdrop.core.checks import is_traced
from jaxdrop.core.model import Model
from jaxdrop.core.task_interface import Shape
from jaxdrop.core.tasks import TASKS, batched
from jaxdrop.data.dataset import Dataset
from jaxdrop.errors import InputError, JaxdropWarning
from jaxdrop.flax.adapter import from_flax
from jaxdrop.flax.modules import Module
from jaxdrop.settings.model_settings import settings_of
from jaxdrop.settings.user_files import guarded, load, path_of
from jaxdrop.store.points import Point
from jaxdrop.store.ranges import at_share

_EXAMPLES: dict[tuple, np.ndarray] = {}


def model_from_file(spec: str, data: Dataset, settings: Point) -> Model:
    """`settings` are the point's, among which are the function's own."""
    function, path = load(spec), path_of(spec)
    if isinstance(function, type) or not callable(function):
        raise InputError(
            f"{spec} is a class or a value. Name a function of the data that makes the model, as "
            "in: def make(data): return Net(data.num_classes)"
        )
    takes_rngs, defaults = "rngs" in inspect.signature(function).parameters, settings_of(spec)

    def module_at(values: Point) -> Any:
        make = functools.partial(function, data, **values)
        return make if takes_rngs else guarded(path, make)

    # A folder of an earlier release has no value for them.
    usual = at_share(defaults, 0.5)
    values = {name: _as_declared(settings.get(name, usual[name]), function, name) for name in usual}
    if isinstance(module := module_at(values), Model):
        return module
    needed = TASKS[data.task].output_shape(data.target_shape, data.num_classes)
    if (problem := (function, data.example_shape, needed)) not in _EXAMPLES:
        # The form of the input is tried out in earnest, which a traced setting would not allow.
        plain = {k: usual[k] if is_traced(value) else value for k, value in values.items()}
        tried = module_at(plain) if any(map(is_traced, values.values())) else module
        with jax.core.eval_context(), warnings.catch_warnings():
            warnings.simplefilter("ignore", JaxdropWarning)
            _EXAMPLES[problem] = _example_for(tried, data, needed, path)
    return guarded(path, from_flax, module, _EXAMPLES[problem])


def _as_declared(value: Any, function: Callable, name: str) -> Any:
    """A point holds a list where the function's default is a tuple."""
    is_tuple = isinstance(inspect.signature(function).parameters[name].default, tuple)
    return tuple(value) if is_tuple else value


def _example_for(module: Module, data: Dataset, needed: Shape, path: Path) -> np.ndarray:
    """The first form of input for which the module gives each example its own outputs."""
    shape = data.example_shape
    with_channel = (*shape, 1) if len(shape) == 2 else shape
    forms = list(dict.fromkeys([shape, with_channel, (data.features,)]))
    faults: dict[str, list[str]] = {}
    of_another_width = []
    for dtype, form in itertools.product((np.float32, np.int32), forms):
        example = np.zeros((1, *form), dtype)
        try:
            outputs = guarded(path, _outputs_of_each, module, example, needed, len(forms) > 1)
        except InputError as error:
            tried = f"{example.dtype}[batch, {', '.join(map(str, form))}]"
            faults.setdefault(str(error), []).append(tried)
            continue
        if outputs == needed:
            return example
        of_another_width.append(example)
    if of_another_width:  # The trainer says what is wrong with that. Flat rows come first.
        return min(of_another_width, key=np.ndim)
    if len(faults) == 1:
        raise InputError(*faults)
    # Only one of these is the cause, and the others come of a form that was never meant.
    lines = "".join(f"\n  as {' or '.join(tried)}: {fault}" for fault, tried in faults.items())
    raise InputError(
        f"The model in {path.name} failed on every form of input:{lines}\nMend the fault of the "
        "form that it is meant for, or return jaxdrop.from_flax(module, example) with another."
    )


def _outputs_of_each(module: Module, example: np.ndarray, needed: Shape, may_mix: bool) -> Shape:
    """The shape of the outputs that the module gives an example."""
    passes = functools.partial(_two_passes, from_flax(module, example), example.size)
    shape = jax.eval_shape(passes)[0].shape
    rows, outputs = shape[0], shape[1:]
    if len(outputs) != len(needed):
        raise InputError(f"The module returns {batched(outputs)}. Return logits {batched(needed)}.")
    if rows != 3:
        raise InputError(f"The model gives {rows} rows of outputs for 3 examples. Give one each.")
    if may_mix and not jax.jit(passes)()[1]:
        raise InputError("The model's answer for one example depends on the others in its batch.")
    return outputs


def _two_passes(model: Model, features: int) -> tuple[jax.Array, jax.Array]:
    """A batch's outputs, and whether its first example leaves the others' alone.

    Flax takes an input that lacks an axis for a single example, and would slide over the batch.
    """
    x = np.random.default_rng(0).random((3, features), np.float32)
    before, after = _with_random_weights(model, [x, np.vstack([x[:1] + 1, x[1:]])])
    return before, jnp.allclose(before[1:], after[1:], atol=1e-6, equal_nan=True)


def _with_random_weights(model: Model, batches: list[np.ndarray]) -> list[jax.Array]:
    key, rng = jax.random.key(0), np.random.default_rng(1)
    shapes = jax.eval_shape(model.init, key)
    params = jax.tree.map(lambda w: rng.normal(0, 0.1, w.shape).astype(w.dtype), shapes)
    state = jax.device_put(params), model.init_buffers(key)
    return [
        model.forward(*state, jnp.asarray(x), masks=None, key=key, train=False)[0] for x in batches
    ]
