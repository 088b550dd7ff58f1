"""Digests of what a traced recipe computes. They tell when a `build` has changed."""

import dataclasses
import functools
import hashlib
import importlib.metadata
import platform
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.extend import core

from jaxdrop import __version__
from jaxdrop.core import trees
from jaxdrop.core.metrics import as_metrics
from jaxdrop.core.model import Tree
from jaxdrop.core.tasks import default_error, default_loss
from jaxdrop.data.dataset import Dataset
from jaxdrop.store.points import digest
from jaxdrop.training import masking
from jaxdrop.training.probes import probed
from jaxdrop.training.step import Recipe, TrainState, scored

# Parameters of an operation that do not change its result, or only its derivative, which is taken.
_COSMETIC = {"name", "inline", "keep_unused", "donated_invars"}
_COSMETIC |= {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}


def of_program(program: core.ClosedJaxpr) -> str:
    """Equal, in any process, for the same operations on the same arguments and constants."""
    total = hashlib.sha256()
    for part in _parts(program):
        total.update(part if isinstance(part, bytes) else f"{part};".encode())
    return total.hexdigest()[:12]


def of_function(function: Callable, *arguments: Tree) -> str:
    """The function is traced afresh, on the arguments' shapes."""
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
    return of_program(jax.make_jaxpr(lambda *arguments: function(*arguments))(*shapes))


def of_evaluation(recipe: Recipe, state: TrainState) -> str:
    """The signature of what evaluation gives the model: its weights and its masks."""

    def given(params: Tree, opt_state: Tree, step: jax.Array) -> Tree:
        weights, _ = scored(state.replace(params=params, opt_state=opt_state, step=step), recipe)
        return weights, masking.mean(recipe.model, recipe.noise_at(step), weights)

    return of_function(given, state.params, state.opt_state, state.step)


def of_scoring(
    recipe: Recipe, state: TrainState, forward: core.ClosedJaxpr, data: Dataset
) -> dict[str, str]:
    """A signature for each part that scores a run. `forward` is the model's own pass."""
    weights = trees.flatten((state.params, state.buffers))
    parts = {
        "libraries": libraries(),
        "shape of the model": digest({name: leaf.shape for name, leaf in weights.items()}),
        "model": of_program(forward),
        "evaluation": of_evaluation(recipe, state),
    }
    outputs = forward.out_avals[0]
    pair = jax.ShapeDtypeStruct((2, *outputs.shape[1:]), outputs.dtype), data.train.labels[:2]
    for name, metric in as_metrics(recipe.metrics).items():
        parts[f"metric {name}"] = of_function(metric, *pair)
    for name, default in {"loss": default_loss, "error": default_error}.items():
        function = getattr(recipe.model, name)
        parts[name] = "default" if function is default else of_function(function, *pair)
    for name, probe in recipe.probes.items():
        with_one = dataclasses.replace(recipe, probes={name: probe})
        parts[f"probe {name}"] = of_function(functools.partial(probed, state, with_one, data))
    return parts


@functools.cache
def versions() -> dict[str, str]:
    names = ("jax", "jaxlib", "flax", "optax", "numpy")
    installed = {name: importlib.metadata.version(name) for name in names}
    return {"python": platform.python_version(), "jaxdrop": __version__, **installed}


def libraries() -> str:
    """Other versions trace the same code differently."""
    return digest({name: versions()[name] for name in ("jaxdrop", "jax", "flax", "optax")})


def _parts(program: Tree) -> Iterator[str | bytes]:
    jaxpr: Tree = getattr(program, "jaxpr", program)
    numbers: dict[core.Var, int] = {}

    def named(variable: Tree) -> str | bytes:
        if isinstance(variable, core.Literal):
            return _value(variable.val)
        if variable in numbers:
            return str(numbers[variable])
        numbers[variable] = len(numbers)
        return f"{getattr(variable.aval, 'dtype', '')}{getattr(variable.aval, 'shape', '')}"

    yield from map(_value, getattr(program, "consts", ()))
    # Numbered first, or two arguments could change places unnoticed.
    yield from map(named, [*jaxpr.constvars, *jaxpr.invars])
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        yield from map(named, [*equation.invars, *equation.outvars])
        for name, value in sorted(equation.params.items()):
            if name in _COSMETIC or name == "precision":
                continue
            for leaf in _flattened(value):
                if hasattr(leaf, "eqns"):
                    yield from _parts(leaf)
                elif isinstance(leaf, np.ndarray):
                    yield _value(leaf)
                elif isinstance(leaf, int | float | str | np.dtype):
                    yield f"{name}={leaf!r}"
    yield from map(named, jaxpr.outvars)


def _flattened(value: object) -> list[Tree]:
    """With the lengths of its tuples, so that `((0,), ())` differs from `((), (0,))`."""
    if not isinstance(value, tuple | list):
        return [value]
    return [len(value), *(leaf for item in value for leaf in _flattened(item))]


def _value(constant: Tree) -> bytes:
    if isinstance(constant, jax.core.Tracer):
        return b"traced"
    if jax.dtypes.issubdtype(getattr(constant, "dtype", float), jax.dtypes.prng_key):
        constant = jax.random.key_data(constant)
    return np.asarray(constant).tobytes()
