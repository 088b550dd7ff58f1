"""Sites in code that takes no masks.

Each site leaves a marker in the traced program, which is then replayed with a mask at every
marker. A program shows what Python's calls do not: that a layer runs once for each turn of a
scan, or again from a cached `jit`. So every use of a layer gets a mask of its own.
"""

import collections
import dataclasses
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.ad_checkpoint
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var, jaxprs_in_params

from jaxdrop.errors import InputError

Equation = Any  # Of a jaxpr. JAX's own annotation gives its variables no shapes.
Shape = tuple[int, ...]
Arrays = Sequence[jax.Array]
_PREFIX = "jaxdrop site "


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
    shape: Sequence[int] | None = None  # Of an example's mask, if the layer chose it.
    shared: Sequence[int] = ()  # The axes, counted from the end, along which a mask is constant.
    keep: float | None = None  # A `Dropout` layer's.
    stream: str = "dropout"
    off: bool = False  # Whether the layer is set not to drop.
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
        return mark(x, name=self.name, shape=self.shape) if mode.value.masks else x


def mark(x: jax.Array, **fields: Any) -> jax.Array:
    return jax.ad_checkpoint.checkpoint_name(x, _PREFIX + json.dumps(fields))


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
        kind = equation.primitive.name
        if kind == "name" and (text := equation.params["name"]).startswith(_PREFIX):
            fields = json.loads(text.removeprefix(_PREFIX))
            yield Marker(**fields, operand=equation.outvars[0].aval.shape)
        turns = (equation.params["length"],) if kind == "scan" else ()
        for inner in jaxprs_in_params(equation.params):
            for marker in _markers(inner.eqns):
                yield dataclasses.replace(marker, turns=turns + marker.turns)


def with_masks(function: Callable[[], Any], masks: Callable[[Marker], jax.Array]) -> Any:
    """Calls `function`, with each marker multiplying by `masks(marker)`: `[*turns, *operand]`."""
    program, shapes = jax.make_jaxpr(function, return_shape=True)()
    results = _replay(program, [], [masks(marker) for marker in find(program.eqns)])
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _replay(program: Jaxpr | ClosedJaxpr, arguments: Arrays, masks: Arrays) -> Arrays:
    jaxpr = getattr(program, "jaxpr", program)
    inputs = [*getattr(program, "consts", ()), *arguments]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(variable: Var | Literal) -> jax.Array:
        return variable.val if isinstance(variable, Literal) else values[variable]

    for equation in jaxpr.eqns:
        primitive, operands = equation.primitive, list(map(read, equation.invars))
        if inside := list(_markers([equation])):
            results = _masked(equation, operands, masks[: len(inside)], inside[0].name)
            masks = masks[len(inside) :]
        else:
            with equation.ctx.manager:
                results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
            results = results if primitive.multiple_results else [results]
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _masked(equation: Equation, operands: Arrays, masks: Arrays, name: str) -> Arrays:
    kind, params = equation.primitive.name, equation.params
    if kind == "name":
        return [operands[0] * masks[0].astype(operands[0].dtype)]
    if kind in ("jit", "pjit", "closed_call", "core_call"):
        return _replay(params.get("jaxpr") or params["call_jaxpr"], operands, masks)
    if kind in ("remat2", "checkpoint"):
        remat = jax.checkpoint(lambda *a: _replay(params["jaxpr"], *a), policy=params["policy"])
        return remat(operands, masks)
    if kind == "scan":
        return _scan(equation, operands, masks)
    raise InputError(
        f"The site {name!r} is inside a {kind}, where it cannot get masks of its own. Move it "
        "out, or use a scan or jnp.where in its place."
    )


def _scan(equation: Equation, operands: Arrays, masks: Arrays) -> Arrays:
    """The same scan, over the masks too. What is scanned has one axis less inside it."""
    body = equation.params["jaxpr"]
    outputs = zip(equation.outvars, body.out_avals, strict=True)
    carried = sum(outer.aval.ndim == inner.ndim for outer, inner in outputs)
    inputs = zip(equation.invars, body.in_avals, strict=True)
    unscanned = sum(outer.aval.ndim == inner.ndim for outer, inner in inputs)
    constants = operands[: unscanned - carried]

    def turn(carry: Arrays, scanned: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
        results = _replay(body, [*constants, *carry, *scanned[0]], masks=scanned[1])
        return list(map(jnp.asarray, results[:carried])), results[carried:]

    start: Arrays = list(map(jnp.asarray, operands[len(constants) : unscanned]))
    options = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
    carry, stacked = jax.lax.scan(turn, start, (operands[unscanned:], masks), **options)
    return [*carry, *stacked]
