"""The layers that the built-in models are made of, and which of their weights took part."""

import jax
import jax.numpy as jnp
import optax

from jaxdrop.core.model import Buffers, Masks, Params
from jaxdrop.errors import InputError

STATISTICS_DECAY = 0.9
_EPSILON = 1e-5


def affine(layer: Params, z: jax.Array, masks: Masks | None, site: int) -> jax.Array:
    """`a = (m * z) @ w + b`. With bfloat16 weights, only the product is in bfloat16."""
    w, b = layer["kernel"], layer["bias"]
    if z.shape[-1] != len(w):
        raise InputError(
            f"The model takes {len(w)} features, and the examples have {z.shape[-1]}. "
            "Size it with data.features, and give it flat rows."
        )
    if masks is not None:
        z = z * jnp.asarray(masks[site])
    total = jnp.promote_types(w.dtype, jnp.float32)
    return (z.astype(w.dtype) @ w).astype(total) + b.astype(total)[None]


def normalise(
    layer: Params, running: Buffers, a: jax.Array, train: bool
) -> tuple[jax.Array, Buffers]:
    """BatchNorm: `scale * (a - mean) / sqrt(var + 1e-5) + bias`.

    Training uses the batch's moments, and evaluation their running averages.
    """
    moments = running
    if train:
        moments = {"mean": a.mean(axis=0), "var": a.var(axis=0)}
        running = optax.incremental_update(moments, running, 1 - STATISTICS_DECAY)
    standard = (a - moments["mean"][None]) * jax.lax.rsqrt(moments["var"] + _EPSILON)[None]
    return layer["scale"][None] * standard + layer["bias"][None], running


def took_part(mask_in: jax.Array | None, mask_out: jax.Array | None) -> dict[str, jax.Array]:
    """Which weights of a layer took part, given the masks at its two ends (None for no mask).

    A weight took part if one and the same example kept both its ends. A bias follows its unit.
    """
    kept_in, kept_out = _kept(mask_in), _kept(mask_out)
    bias = kept_out.any(axis=0)
    if len(kept_in) == 1 or len(kept_out) == 1:
        return {"kernel": kept_in.any(axis=0)[:, None] & bias[None, :], "bias": bias}
    together = kept_in.T.astype(jnp.float32) @ kept_out.astype(jnp.float32)
    return {"kernel": together > 0, "bias": bias}


def _kept(mask: jax.Array | None) -> jax.Array:
    """`[examples, units]`. A channel counts as kept if it is kept at any position."""
    kept = jnp.atleast_2d(True if mask is None else mask != 0)
    return kept.any(axis=tuple(range(1, kept.ndim - 1)))


def active_in_stack(params: Params, masks: Masks) -> Params:
    """`Model.active` for layers in a row with a site before each. Logits are never masked."""
    ends = (*masks, None)
    active = {}
    for i in range(len(masks)):
        layer = active[f"layer_{i}"] = took_part(ends[i], ends[i + 1])
        if f"norm_{i}" in params:
            active[f"norm_{i}"] = {"scale": layer["bias"], "bias": layer["bias"]}
    return active
