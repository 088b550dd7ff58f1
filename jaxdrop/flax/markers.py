"""Sites in code that takes no masks.

Each site leaves a marker in the traced program, which is then replayed with a mask at every
marker. A program shows what Python's calls do not: that a layer runs once for each turn of a
scan, or again from a cached `jit`. So every use of a layer can get a mask of its own.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive, jaxprs_in_params
from jax.interpreters import ad, batching

from jaxdrop.core.jaxprs import Equation
from jaxdrop.errors import InputError
from jaxdrop.flax.interpreter import as_traced, interpret

Shape = tuple[int, ...]
Arrays = Sequence[jax.Array]
CALLS = ("jit", "pjit", "closed_call", "core_call")
REMATS = ("remat2", "checkpoint")


class Mode(NamedTuple):
    """How a module is being called: which layers leave markers, and whether it is training."""

    masks: bool = False
    dropouts: bool = False
    train: bool = False


# Unlike a plain global, this is part of the key of JAX's caches, so no trace is reused wrongly.
mode = jax.make_user_context(Mode())


@dataclasses.dataclass(frozen=True, kw_only=True)
class Marker:
    """One use of a layer that can be a site."""

    name: str  # The layer's. A second use is `name#2`.
    shape: Shape | None = None  # Of an example's mask, if the layer chose it.
    shared: Shape = ()  # The operand's axes along which a mask is constant.
    differentiated: bool = False  # By the module itself.
    keep: float | None = None  # A `Dropout` layer's.
    stream: str = "dropout"
    off: bool | None = False  # Whether the layer is set not to drop.
    operand: Shape = ()  # Of what it multiplies.
    turns: Shape = ()  # The lengths of the scans around it.


@dataclasses.dataclass(frozen=True)
class Mask:
    """Marks a site in a Linen or NNX module: `x = Mask("hidden")(x)`.

    The recipe's noise decides what it multiplies by, and outside `from_flax` it is the identity.
    `shape` is that of an example's mask, which broadcasts to the example: `(1,)` drops it whole,
    as stochastic depth drops a residual branch.
    """

    name: str
    shape: Shape | None = dataclasses.field(default=None, kw_only=True)

    def __call__(self, x: jax.Array) -> jax.Array:
        shape = None if self.shape is None else tuple(self.shape)
        return mark(x, Marker(name=self.name, shape=shape)) if mode.value.masks else x


def mark(x: jax.Array, marker: Marker, key: jax.Array | None = None) -> jax.Array:
    return SITE.bind(x, marker=marker) if key is None else SITE.bind(x, key, marker=marker)


def _under_vmap(operands: Arrays, axes: Sequence[Any], *, marker: Marker) -> tuple[jax.Array, int]:
    """The copies share a mask if they share a key, whether or not they share an input."""
    x, axis = operands[0], axes[0]
    if axis is None:
        x, axis = jnp.broadcast_to(x, (operands[1].shape[axes[1]], *x.shape)), 0
    one_key = len(operands) == 2 and axes[1] is None
    shared = tuple(other + 1 if other >= axis else other for other in marker.shared)
    marker = dataclasses.replace(marker, shared=(*shared, axis) if one_key else shared)
    return mark(x, marker, *operands[1:]), axis


def _under_jvp(operands: Arrays, tangents: Arrays, *, marker: Marker) -> Arrays:
    marker = dataclasses.replace(marker, differentiated=True)
    return mark(operands[0], marker, *operands[1:]), tangents[0]


SITE = Primitive("jaxdrop_site")  # The identity, until a replay puts a mask in its place.
SITE.def_impl(lambda x, *key, marker: x)
SITE.def_abstract_eval(lambda x, *key, marker: x)
batching.primitive_batchers[SITE] = _under_vmap
ad.primitive_jvps[SITE] = _under_jvp


def find(equations: Sequence[Equation]) -> list[Marker]:
    """A program's markers, in the order in which they run."""
    uses: collections.Counter = collections.Counter()
    found = []
    for marker in _markers(equations):
        uses[marker.name] += 1
        suffix = f"#{uses[marker.name]}" if uses[marker.name] > 1 else ""
        found.append(dataclasses.replace(marker, name=marker.name + suffix))
    return found


def _markers(equations: Sequence[Equation]) -> Iterator[Marker]:
    for equation in equations:
        if equation.primitive is SITE:
            operand = equation.outvars[0].aval.shape
            yield dataclasses.replace(equation.params["marker"], operand=operand)
        turns = (equation.params["length"],) if equation.primitive.name == "scan" else ()
        for inner in jaxprs_in_params(equation.params):
            for marker in _markers(inner.eqns):
                yield dataclasses.replace(marker, turns=turns + marker.turns)


def with_masks(function: Callable[[], Any], masks: Callable[[Marker], jax.Array]) -> Any:
    """Calls `function`, with each marker multiplying by `masks(marker)`: `[*turns, *operand]`."""
    program, shapes = jax.make_jaxpr(function, return_shape=True)()
    results = _replay(program, [], [masks(marker) for marker in find(program.eqns)])
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _replay(program: Jaxpr | ClosedJaxpr, arguments: Arrays, masks: Arrays) -> Arrays:
    left = iter(masks)

    def rule(equation: Equation, operands: Arrays) -> Arrays:
        if inside := list(_markers([equation])):
            return _masked(equation, operands, [next(left) for _ in inside], inside[0].name)
        return as_traced(equation, operands)

    return interpret(program, arguments, rule)


def _masked(equation: Equation, operands: Arrays, masks: Arrays, name: str) -> Arrays:
    kind, params = equation.primitive.name, equation.params
    if equation.primitive is SITE:
        if params["marker"].differentiated:
            raise InputError(
                f"The module differentiates through the site {name!r}, and that derivative would "
                "miss the mask. Leave the noise out, or move the site out of the derivative."
            )
        return [operands[0] * masks[0].astype(operands[0].dtype)]
    if kind in CALLS:
        return _replay(params.get("jaxpr") or params["call_jaxpr"], operands, masks)
    if kind in REMATS:
        remat = jax.checkpoint(lambda *a: _replay(params["jaxpr"], *a), policy=params["policy"])
        return remat(operands, masks)
    if kind == "scan":
        return _scan(equation, operands, masks)
    raise InputError(
        f"The site {name!r} is inside a {kind}, where it cannot get masks of its own. Move it "
        "out, or use a scan or jnp.where in its place."
    )


def scan_counts(equation: Equation) -> tuple[int, int]:
    """How many operands are constant, and how many carried. The others lose an axis inside it."""
    body = equation.params["jaxpr"]
    outputs = zip(equation.outvars, body.out_avals, strict=True)
    carried = sum(outer.aval.ndim == inner.ndim for outer, inner in outputs)
    inputs = zip(equation.invars, body.in_avals, strict=True)
    return sum(outer.aval.ndim == inner.ndim for outer, inner in inputs) - carried, carried


def _scan(equation: Equation, operands: Arrays, masks: Arrays) -> Arrays:
    """The same scan, over the masks too."""
    body, (constant, carried) = equation.params["jaxpr"], scan_counts(equation)
    constants, unscanned = operands[:constant], constant + carried

    def turn(carry: Arrays, scanned: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
        results = _replay(body, [*constants, *carry, *scanned[0]], masks=scanned[1])
        return list(map(jnp.asarray, results[:carried])), results[carried:]

    start: Arrays = list(map(jnp.asarray, operands[constant:unscanned]))
    options = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
    carry, stacked = jax.lax.scan(turn, start, (operands[unscanned:], masks), **options)
    return [*carry, *stacked]
