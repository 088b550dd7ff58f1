"""Where a noise meets a model: its sites, its masks, and the weights that they leave active."""

import functools
import re
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxdrop.core import checks, trees
from jaxdrop.core.model import Masks, Model, Params, Site
from jaxdrop.core.noise import Noise
from jaxdrop.errors import InputError, check_choice


def sites_of(model: Model, noise: Noise, params: Params) -> tuple[Site, ...]:
    sites = model.sites
    if noise.over_weights:
        sites = tuple(site for site in sites if site.weight) or kernel_sites(params)
    if not sites:
        raise InputError(
            "The recipe has a noise, but its model has no site for it. Give the model a Dropout "
            "or jaxdrop.Mask layer, or leave the noise out."
        )
    return sites


def kernel_sites(params: Params) -> tuple[Site, ...]:
    """In the order of their names, with `layer_10` after `layer_9`."""
    found = {name: w for name, w in trees.flatten(params).items() if trees.is_kernel(name, w)}
    names = sorted(found, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(9), name))
    return tuple(Site(name=name, shape=found[name].shape, weight=name) for name in names)


def draw(
    key: jax.Array, model: Model, noise: Noise | None, params: Params, batch_size: int
) -> Masks | None:
    """One pass's masks."""
    if noise is None:
        return None
    sites = sites_of(model, noise, params)
    masks = checks.masks(noise.draw(key, sites, batch_size), sites, batch_size)
    if any(site.training_only for site in sites):
        triples = zip(sites, masks, noise.mean(sites), strict=True)
        return tuple(mask / mean if site.training_only else mask for site, mask, mean in triples)
    return masks


def mean(model: Model, noise: Noise | None, params: Params) -> Masks | None:
    if noise is None:
        return None
    sites = sites_of(model, noise, params)
    return checks.masks(noise.mean(sites), sites, 1)


def apply_to_weights(
    model: Model, noise: Noise | None, params: Params, masks: Masks | None
) -> tuple[Params, Masks | None]:
    """The weights times their masks, and the masks that are left for the model to apply."""
    if noise is None or not (by_weight := _by_weight(model, noise, params, masks)):
        return params, masks
    named = trees.flatten(params)
    masked = {
        name: named[name] * mask.astype(named[name].dtype) for name, mask in by_weight.items()
    }
    if noise.over_weights:  # It replaces the model's own Dropout layers, as any noise does.
        drops = any(site.keep is not None for site in model.sites)
        masks = tuple(jnp.ones(()) for _ in model.sites) if drops else None
    return trees.unflatten(params, named | masked), masks


def active(model: Model, noise: Noise | None, params: Params, masks: Masks | None) -> Params:
    """Which weights took part. None if the model cannot say."""
    if noise is None and any(site.keep not in (None, 1) for site in model.sites):
        return None  # Its own Dropout layers hide their masks.
    everything = jax.tree.map(lambda _: jnp.array(True), params)
    if noise is None or masks is None:
        return everything
    if not (noise.over_weights or model.active):
        return None
    by_units = (
        model.active(params, masks) if model.active and not noise.over_weights else everything
    )
    if not (by_weight := _by_weight(model, noise, params, masks)):
        return by_units
    named = trees.flatten(jax.tree.broadcast(by_units, params))
    kept = {name: named[name] & (mask != 0) for name, mask in by_weight.items()}
    return trees.unflatten(params, named | kept)


def active_in_any(
    model: Model, noise: Noise | None, params: Params, passes: Sequence[Masks | None]
) -> Params:
    """`active`, for a step of several passes."""
    first, *others = (active(model, noise, params, masks) for masks in passes)
    if first is None or not others:
        return first
    in_full = [jax.tree.broadcast(of_a_pass, params) for of_a_pass in (first, *others)]
    return jax.tree.map(lambda *flags: functools.reduce(jnp.logical_or, flags), *in_full)


def _by_weight(
    model: Model, noise: Noise, params: Params, masks: Masks | None
) -> dict[str, jax.Array]:
    names, found = trees.flatten(params), {}
    for site, mask in zip(sites_of(model, noise, params), masks or (), strict=False):
        if site.weight:
            name = check_choice("weight", site.weight, names)
            found[name] = jnp.broadcast_to(mask, (1, *site.shape))[0]
    return found
