"""Sites in code that takes no masks.

Each site leaves a marker in the traced program, which is then replayed with a mask at every
marker. A program shows what Python's calls do not: that a layer runs once for each turn of a
scan, or again from a cached `jit`. So every use of a layer gets a mask of its own.
"""

import collections
import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.ad_checkpoint
import jax.numpy as jnp
from jax.extend import core

from jaxdrop.errors import InputError

_PREFIX = "jaxdrop site "
_CALLS = ("jit", "pjit", "closed_call", "core_call")
_REMATS = ("remat2", "checkpoint")


class Mode(NamedTuple):
    """How a module is being called: which layers leave markers, and whether it is training."""

    masks: bool = False
    dropouts: bool = False
    train: bool = False


# Unlike a plain global, this is part of the key of JAX's caches, so no trace is reused wrongly.
mode = jax.make_user_context(Mode())


@dataclasses.dataclass(frozen=True, kw_only=True)
class Marker:
    """One use of a layer that can be a site.

    Attributes:
        name: The layer's. A second use is `name#2`.
        shape: Of an example's mask, if the layer chose it.
        shared: The axes, counted from the end, along which a mask is constant.
        keep, stream, off: A `Dropout`'s own keep and random stream, and whether it is set not
            to drop.
        operand: The shape of what it multiplies.
        turns: The lengths of the scans around it.
    """

    name: str
    shape: Sequence[int] | None = None
    shared: Sequence[int] = ()
    keep: float | None = None
    stream: str = "dropout"
    off: bool = False
    operand: tuple[int, ...] = ()
    turns: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True)
class Mask:
    """Marks a site in a Linen or NNX module: `x = Mask("hidden")(x)`.

    The recipe's noise decides what it multiplies by, and outside `from_flax` it is the identity.
    `shape` is that of an example's mask, which broadcasts to the example: `(1,)` drops it whole,
    as stochastic depth drops a residual branch.
    """

    name: str
    shape: tuple[int, ...] | None = dataclasses.field(default=None, kw_only=True)

    def __call__(self, x: jax.Array) -> jax.Array:
        return mark(x, name=self.name, shape=self.shape) if mode.value.masks else x


def mark(x: jax.Array, **fields: Any) -> jax.Array:
    return jax.ad_checkpoint.checkpoint_name(x, _PREFIX + json.dumps(fields))


def find(jaxpr: Any) -> list[Marker]:
    """A program's markers, in the order in which they run."""
    uses: collections.Counter = collections.Counter()
    found = []
    for marker in _markers(jaxpr.eqns):
        uses[marker.name] += 1
        suffix = f"#{uses[marker.name]}" if uses[marker.name] > 1 else ""
        found.append(dataclasses.replace(marker, name=marker.name + suffix))
    return found


def _markers(equations: Sequence[Any]) -> Iterator[Marker]:
    for equation in equations:
        kind = equation.primitive.name
        if kind == "name" and (text := equation.params["name"]).startswith(_PREFIX):
            fields = json.loads(text.removeprefix(_PREFIX))
            yield Marker(**fields, operand=equation.outvars[0].aval.shape)
        turns = (equation.params["length"],) if kind == "scan" else ()
        for inner in core.jaxprs_in_params(equation.params):
            for marker in _markers(inner.eqns):
                yield dataclasses.replace(marker, turns=turns + marker.turns)


def with_masks(function: Callable[[], Any], masks: Callable[[Marker], jax.Array]) -> Any:
    """Calls `function`, with each marker multiplying by `masks(marker)`: `[*turns, *operand]`."""
    program, like = jax.make_jaxpr(function, return_shape=True)()
    results = _replay(program, [], [masks(marker) for marker in find(program.jaxpr)])
    return jax.tree.unflatten(jax.tree.structure(like), results)


def _replay(program: Any, arguments: Sequence[Any], masks: Sequence[jax.Array]) -> list[Any]:
    jaxpr, masks = getattr(program, "jaxpr", program), list(masks)
    inputs = [*getattr(program, "consts", ()), *arguments]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(variable: Any) -> Any:
        return variable.val if isinstance(variable, core.Literal) else values[variable]

    for equation in jaxpr.eqns:
        primitive, operands = equation.primitive, list(map(read, equation.invars))
        if inside := list(_markers([equation])):
            own, masks = masks[: len(inside)], masks[len(inside) :]
            results = _masked(equation, operands, own, inside[0].name)
        else:
            with equation.ctx.manager:
                results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
            results = results if primitive.multiple_results else [results]
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _masked(equation: Any, operands: list[Any], masks: Sequence[jax.Array], name: str) -> Any:
    kind, params = equation.primitive.name, equation.params
    if kind == "name":
        return [operands[0] * masks[0].astype(operands[0].dtype)]
    if kind in _CALLS:
        return _replay(params.get("jaxpr") or params["call_jaxpr"], operands, masks)
    if kind in _REMATS:
        again = jax.checkpoint(lambda *a: _replay(params["jaxpr"], *a), policy=params["policy"])
        return again(operands, masks)
    if kind == "scan":
        return _scan(equation, operands, masks, params)
    raise InputError(
        f"The site {name!r} is inside a {kind}, where it cannot get masks of its own. Move it "
        "out, or use a scan or jnp.where in its place."
    )


def _scan(equation: Any, operands: list[Any], masks: Sequence[jax.Array], params: Mapping) -> Any:
    """The same scan, over the masks too. What is scanned has one axis less inside it."""
    body = params["jaxpr"]

    def whole(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.ndim for a, b in zip(outer, inner, strict=True))

    carried, fixed = whole(equation.outvars, body.out_avals), whole(equation.invars, body.in_avals)
    constants = operands[: fixed - carried]

    def turn(carry: list[Any], scanned: Any) -> Any:
        results = _replay(body, [*constants, *carry, *scanned[0]], scanned[1])
        return list(map(jnp.asarray, results[:carried])), results[carried:]

    start = list(map(jnp.asarray, operands[fixed - carried : fixed]))
    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    carry, stacked = jax.lax.scan(turn, start, (operands[fixed:], masks), **options)
    return [*carry, *stacked]
