"""Users' own Flax modules as models."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import flax
import jax
import jax.numpy as jnp

from jaxdrop.errors import InputError, check_choice
from jaxdrop.models.layers import took_part
from jaxdrop.models.model import Masks, Model, Params, Site

Ends = Mapping[str, tuple[str | None, str | None]]
Hook = Callable[[str, jax.Array], jax.Array]

# Set only while a module is being called, so that masks reach layers at any depth of Linen and
# NNX alike, without every module between having to pass them on.
_hook: contextvars.ContextVar[Hook] = contextvars.ContextVar("hook", default=lambda _, x: x)


@dataclasses.dataclass(frozen=True)
class Mask:
    """Marks a site in a Linen or NNX module: `x = Mask("hidden")(x)`.

    It stands where `Dropout` would. The recipe's noise decides what it multiplies by, and
    outside `from_flax` it is the identity.
    """

    name: str

    def __call__(self, x: jax.Array) -> jax.Array:
        return _hook.get()(self.name, x)


@contextlib.contextmanager
def _at_each_mask(hook: Hook) -> Iterator[None]:
    token = _hook.set(hook)
    try:
        yield
    finally:
        _hook.reset(token)


def from_flax(
    module: Any,
    example: jax.typing.ArrayLike,
    *,
    active: Ends | Callable[[Params, Masks], Params] | None = None,
) -> Model:
    """Wraps a Flax classifier whose `Mask` layers mark the sites, in the order of their calls.

    Args:
        module: A Linen module, or a factory `nnx.Rngs -> nnx.Module`.
        example: A batch of inputs as the module takes them. Flat rows are reshaped to match.
        active: For the masked update, the sites at the two ends of each layer that can be
            frozen, as `{"layer/path": (site before, site after)}` with None for no site.
            Other weights always take part. Or a function, as `Model.active`.

    >>> import flax.linen as nn
    >>> net = nn.Sequential([nn.Dense(8), nn.relu, Mask("hidden"), nn.Dense(3)])
    >>> from_flax(net, jnp.ones((1, 4))).sites
    (Site(name='hidden', shape=(8,)),)
    """
    shape = jnp.atleast_2d(example).shape[1:]
    init, call = _pure_functions(module, shape)
    params = jax.eval_shape(init, jax.random.key(0))
    sites: dict[str, Site] = {}

    def record(name: str, x: jax.Array) -> jax.Array:
        if name in sites:
            raise InputError(f"Two Mask layers are named {name!r}. Give each its own name.")
        sites[name] = Site(name=name, shape=x.shape[1:])
        return x

    with _at_each_mask(record):
        logits = jax.eval_shape(call, params, jnp.zeros((1, *shape), jnp.float32))
    if logits.ndim != 2 or logits.shape[1] < 2:
        raise InputError(f"The module returns {logits.shape}. Return logits [batch, classes].")

    def apply(params: Params, x: jax.Array, masks: Masks | None = None) -> jax.Array:
        named = {} if masks is None else dict(zip(sites, masks, strict=True))
        with _at_each_mask(lambda name, z: z * jnp.asarray(named.get(name, 1), z.dtype)):
            return call(params, x.reshape(len(x), *shape))

    if isinstance(active, Mapping):
        active = _active_from_ends(active, params, list(sites))
    return Model(init=init, apply=apply, sites=tuple(sites.values()), active=active)


def _pure_functions(module: Any, shape: tuple[int, ...]) -> tuple[Callable, Callable]:
    """`(key -> params, (params, x) -> logits)` for either of Flax's two interfaces."""
    from flax import linen, nnx

    if isinstance(module, nnx.Module):
        raise InputError(
            "An NNX instance already has its weights, so all seeds would start alike. "
            "Pass a factory instead: from_flax(lambda rngs: Net(rngs), example)."
        )
    if isinstance(module, linen.Module):

        def variables(key: jax.Array) -> Any:
            return module.init(key, jnp.zeros((1, *shape), jnp.float32))

        def call(params: Params, x: jax.Array) -> Any:
            try:
                return module.apply({"params": params}, x)
            except flax.errors.InvalidRngError as error:
                raise _stateful("a random stream") from error

        if extra := set(jax.eval_shape(variables, jax.random.key(0))) - {"params"}:
            raise _stateful(", ".join(sorted(extra)))
        return lambda key: variables(key)["params"], call

    graph, state = nnx.split(nnx.eval_shape(lambda: module(nnx.Rngs(0))))
    if jax.tree.leaves(rest := nnx.filter_state(state, nnx.Not(nnx.Param))):
        raise _stateful(", ".join(map(str, rest)))
    return (
        lambda key: nnx.to_pure_dict(nnx.state(module(nnx.Rngs(key)), nnx.Param)),
        lambda params, x: nnx.merge(graph, params)(x),
    )


def _stateful(what: str) -> InputError:
    return InputError(
        f"The module has state besides its weights ({what}), as BatchNorm and Dropout do. "
        "Use LayerNorm or GroupNorm for BatchNorm, and jaxdrop.Mask for Dropout."
    )


def _active_from_ends(ends: Ends, params: Params, sites: list[str]) -> Callable:
    def split(path: tuple) -> tuple[str, str]:
        layer, _, leaf = jax.tree_util.keystr(path, simple=True, separator="/").rpartition("/")
        return layer, leaf

    layers = sorted({split(path)[0] for path, _ in jax.tree.leaves_with_path(params)})
    for layer, pair in ends.items():
        check_choice("layer", layer, layers)
        for site in filter(None, pair):
            check_choice("site", site, sites)

    def active(params: Params, masks: Masks) -> Params:
        named: dict[str | None, jax.Array] = dict(zip(sites, masks, strict=True))

        def of_leaf(path: tuple, _: jax.Array) -> jax.Array:
            layer, leaf = split(path)
            before, after = ends.get(layer, (None, None))
            return took_part(named.get(before), named.get(after)).get(leaf, jnp.array(True))

        return jax.tree.map_with_path(of_leaf, params)

    return active
