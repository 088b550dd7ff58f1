"""From a module's markers to its sites, and from the sites' masks back to the markers.

A mask is shared wherever Flax would share it: along `broadcast_dims`, among attention's examples
and heads, and among the turns, copies and calls that get the same key.
"""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxdrop.core.model import Site
from jaxdrop.errors import InputError
from jaxdrop.flax import keys, markers
from jaxdrop.flax.markers import Marker, Shape
from jaxdrop.flax.modules import Network


class Use(NamedTuple):
    """Where one marker gets its mask."""

    site: Site
    batch_axis: int | None  # Of the marker's operand. None if the batch shares one mask.


def layout_of(network: Network, *, dropouts: bool) -> dict[str, Use]:
    """By the markers' names. `dropouts` says whether the sites are `Dropout` layers or `Mask`s."""

    def traced(batch_size: int, train: bool) -> list[Marker]:
        found = markers.find(network.trace(batch_size, train=train).eqns)
        return [marker for marker in found if dropouts or marker.keep is None]

    if not (training := traced(2, True)):
        return {}
    origins: dict[str, keys.Origin] = {}
    if dropouts:
        found = keys.key_uses(network.trace(2, train=True).jaxpr)
        marked = [use.origin for use in found if use.equation.primitive is markers.SITE]
        origins = {m.name: origin for m, origin in zip(training, marked, strict=True) if origin}
        _refuse_fixed_keys(origins)
    evaluated = {marker.name for marker in traced(2, False)}
    uses: dict[str, Use] = {}
    first_with_key: dict[keys.Origin, Use] = {}
    for marker, in_larger_batch in zip(training, traced(3, True), strict=True):
        origin = origins.get(marker.name)
        batch_axis = _batch_axis(marker, in_larger_batch)
        axis = None if batch_axis in marker.shared else batch_axis
        site = Site(
            name=marker.name,
            shape=(*_mask_turns(marker, origin), *_mask_shape(marker, axis)),
            keep=marker.keep,
            training_only=marker.name not in evaluated,
        )
        use = uses[marker.name] = Use(site, axis)
        if origin and (first := first_with_key.setdefault(origin, use)) is not use:
            uses[marker.name] = _with_same_key(first, use)
    return uses


def broadcast(mask: jax.Array, use: Use, marker: Marker, examples: int) -> jax.Array:
    """A site's mask `[batch, *turns, *shape]` as `[*turns, *operand]`."""
    shape, axis, depth = use.site.shape, use.batch_axis, len(marker.turns)
    mask = jnp.broadcast_to(mask, jnp.broadcast_shapes(jnp.shape(mask), (1, *shape)))
    if axis is None:
        return jnp.broadcast_to(mask[0], (*marker.turns, *shape[depth:]))
    example = _example_shape(marker.operand, axis, examples)
    missing = (1,) * (len(example) + depth - len(shape))
    mask = mask.reshape(len(mask), *shape[:depth], *missing, *shape[depth:])
    mask = jnp.broadcast_to(mask, (examples, *marker.turns, *example))
    return jnp.moveaxis(mask, 0, depth + axis).reshape(*marker.turns, *marker.operand)


def _with_same_key(first: Use, later: Use) -> Use:
    """One site if they would have one mask; else two that threshold the same random numbers."""
    renamed = dataclasses.replace(later.site, name=first.site.name)
    if later._replace(site=renamed) == first and later.site.keep == first.site.keep:
        return first
    return later._replace(site=dataclasses.replace(later.site, draws_with=first.site.name))


def _refuse_fixed_keys(origins: Mapping[str, keys.Origin]) -> None:
    if fixed := [name for name, origin in origins.items() if keys.STEP not in origin.changes_with]:
        raise InputError(
            f"The dropout of {', '.join(fixed)} has a constant key, so it drops the same units at "
            "every step. Take the key from make_rng, or from the rngs."
        )


def _mask_turns(marker: Marker, key: keys.Origin | None) -> Shape:
    """The scans' lengths, but 1 for a scan whose turns all get the same key."""
    if key is None:
        return marker.turns
    return tuple(n if depth in key.changes_with else 1 for depth, n in enumerate(marker.turns))


def _batch_axis(marker: Marker, larger: Marker) -> int | None:
    """The axis that grows from one batch size to the next."""
    sizes = zip(marker.operand, larger.operand, strict=True)
    axes = [axis for axis, (a, b) in enumerate(sizes) if a != b]
    if len(axes) > 1 or marker.turns != larger.turns:
        raise InputError(
            f"The site {marker.name!r} has no one axis of examples, so it cannot get a mask for "
            "each. Move it to where the batch is an axis."
        )
    return axes[0] if axes else None


def _example_shape(operand: Shape, axis: int, examples: int) -> Shape:
    """An axis may hold several rows an example, as after reshaping to `[batch * time, ...]`."""
    rows = operand[axis] // examples
    return operand[:axis] + ((rows,) if rows > 1 else ()) + operand[axis + 1 :]


def _mask_shape(marker: Marker, axis: int | None) -> Shape:
    if marker.shape is not None:
        return marker.shape
    shape = tuple(1 if i in marker.shared else size for i, size in enumerate(marker.operand))
    return shape if axis is None else _example_shape(shape, axis, 2)
