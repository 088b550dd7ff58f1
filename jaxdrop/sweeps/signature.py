"""Traced functions, and digests of what they compute. Those tell when a `build` has changed."""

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
from jaxdrop.core.metrics import as_metrics
from jaxdrop.core.model import Tree
from jaxdrop.core.tasks import default_error, default_loss
from jaxdrop.data.dataset import Dataset
from jaxdrop.store.points import digest
from jaxdrop.training import masking
from jaxdrop.training.evaluation import weights_to_score
from jaxdrop.training.step import Recipe, TrainState

# Parameters of an operation that do not change its result, or only its derivative, which is taken.
_COSMETIC = {"name", "inline", "keep_unused", "donated_invars"}
_COSMETIC |= {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}


@dataclasses.dataclass(frozen=True, eq=False)
class Traced:
    """A function as JAX's program, with the shapes of its arguments and its result."""

    jaxpr: core.ClosedJaxpr
    arguments: Tree
    result: Tree

    def __call__(self, *arguments: Tree) -> Tree:
        leaves = core.jaxpr_as_fun(self.jaxpr)(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(self.result), leaves)

    def used(self) -> Tree:
        """For each leaf of its arguments, whether the result can depend on it."""
        jaxpr = self.jaxpr.jaxpr
        needed = set(map(id, jaxpr.outvars))
        for equation in reversed(jaxpr.eqns):
            if not needed.isdisjoint(map(id, equation.outvars)):
                needed.update(map(id, equation.invars))
        flags = [id(variable) in needed for variable in jaxpr.invars]
        return jax.tree.unflatten(jax.tree.structure(self.arguments), flags)

    @functools.cached_property
    def signature(self) -> str:
        return of_program(self.jaxpr)

    @functools.cached_property
    def identity(self) -> tuple:
        """Equal, in this process, only if one can stand in for the other."""
        structure = jax.tree.structure((self.arguments, self.result))
        return structure, _hash(_parts(self.jaxpr, exact=True))


def trace(function: Callable, *arguments: Tree) -> Traced:
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
    jaxpr, result = jax.make_jaxpr(function, return_shape=True)(*shapes)
    return Traced(jaxpr, shapes, result)


def of_program(program: core.ClosedJaxpr) -> str:
    """Equal, in any process, for the same operations on the same arguments and constants."""
    return _hash(_parts(program, exact=False))[:12]


def of_evaluation(recipe: Recipe, state: TrainState) -> str:
    """The signature of what evaluation gives the model: its weights and its masks."""

    def given(params: Tree, opt_state: Tree, step: jax.Array) -> Tree:
        weights = weights_to_score(
            state.replace(params=params, opt_state=opt_state, step=step), recipe
        )
        return weights, masking.mean(recipe.model, recipe.noise_at(step), weights)

    return trace(given, state.params, state.opt_state, state.step).signature


def of_scores(recipe: Recipe, outputs: Tree, data: Dataset) -> dict[str, str]:
    """The signatures of what scores a model, given the shape of one example's outputs."""
    pair = jax.ShapeDtypeStruct((2, *outputs.shape[1:]), outputs.dtype), data.train.labels[:2]
    model = recipe.model
    scores = {f"metric {name}": m.__call__ for name, m in as_metrics(recipe.metrics).items()}
    found = {name: trace(function, *pair).signature for name, function in scores.items()}
    for name, default in {"loss": default_loss, "error": default_error}.items():
        function = getattr(model, name)
        found[name] = "default" if function is default else trace(function, *pair).signature
    return found


@functools.cache
def versions() -> dict[str, str]:
    names = ("jax", "jaxlib", "flax", "optax", "numpy")
    installed = {name: importlib.metadata.version(name) for name in names}
    return {"python": platform.python_version(), "jaxdrop": __version__, **installed}


def libraries() -> str:
    """Other versions trace the same code differently."""
    return digest({name: versions()[name] for name in ("jaxdrop", "jax", "flax", "optax")})


def product_bytes(program: core.Jaxpr | core.ClosedJaxpr, turns: int = 1) -> Iterator[int]:
    """The size of the result of each product and convolution in a program."""
    for equation in program.eqns:
        if equation.primitive.name in ("dot_general", "conv_general_dilated"):
            result: Tree = equation.outvars[0].aval
            yield turns * result.size * result.dtype.itemsize
        for inner in core.jaxprs_in_params(equation.params):
            yield from product_bytes(inner, turns * equation.params.get("length", 1))


def _hash(parts: Iterator[str | bytes]) -> str:
    total = hashlib.sha256()
    for part in parts:
        total.update(part if isinstance(part, bytes) else f"{part};".encode())
    return total.hexdigest()


def _parts(program: Tree, *, exact: bool) -> Iterator[str | bytes]:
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
            if name in _COSMETIC or (name == "precision" and not exact):
                continue
            for leaf in _flattened(value):
                if hasattr(leaf, "eqns"):
                    yield from _parts(leaf, exact=exact)
                elif isinstance(leaf, np.ndarray):
                    yield _value(leaf)
                elif exact or isinstance(leaf, int | float | str | np.dtype):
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
