"""Flax's dropout, attention and BatchNorm layers, made to follow `markers.mode`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx

from jaxdrop.errors import InputError
from jaxdrop.flax.markers import Marker, mark, mode

Layer = Any  # Of either library: their layers have the same fields, but no common class.
Arguments = dict[str, Any]


def intercept_linen(method: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
    layer = context.module
    if context.method_name != "__call__":
        return method(*args, **kwargs)
    name = "/".join(layer.path) if layer.scope else type(layer).__name__
    if isinstance(layer, linen.Dropout):
        return _dropout(layer, name, method, args, kwargs)
    if isinstance(layer, linen.MultiHeadDotProductAttention):
        return _attention(layer, name, functools.partial(method, *args), kwargs)
    unset = len(args) < 2 and kwargs.get("use_running_average") is None
    if isinstance(layer, linen.BatchNorm) and layer.use_running_average is None and unset:
        kwargs = kwargs | {"use_running_average": not mode.value.train}
    return method(*args, **kwargs)


def intercept_nnx(layer: Layer, name: str) -> None:
    if isinstance(layer, nnx.Dropout | nnx.MultiHeadAttention | nnx.BatchNorm):
        layer.__dict__["_jaxdrop_name"] = name
        object.__setattr__(layer, "__class__", _intercepted(type(layer)))


def _dropout(layer: Layer, name: str, method: Callable, args: tuple, kwargs: Arguments) -> Any:
    given = dict(zip(("inputs", "deterministic", "rng"), args, strict=False)) | kwargs
    x, off = given["inputs"], _is_off(layer, given)
    if mode.value.dropouts:
        shared, stream = tuple(axis % x.ndim for axis in layer.broadcast_dims), layer.rng_collection
        keep = 1 - float(layer.rate)
        marker = Marker(name=name, shared=shared, keep=keep, stream=stream, off=off)
        return mark(x, marker, _key(layer, stream, given.get("rng", given.get("rngs"))))
    if not mode.value.train:
        return x
    return method(**given | {"deterministic": False}) if off is None else method(**given)


def _key(layer: Layer, stream: str, given: Any) -> jax.Array | None:
    """The key that the layer would drop by, if it has one."""
    if given is None and isinstance(layer, linen.Module):
        has_one = layer.scope and (layer.has_rng(stream) or layer.has_rng("params"))
        return layer.make_rng(stream) if has_one else None
    source = layer.rngs if given is None else given
    source = source[stream] if isinstance(source, nnx.Rngs) else source
    return source() if isinstance(source, nnx.RngStream) else source


def _is_off(layer: Layer, given: Arguments) -> bool | None:
    """What `deterministic` was set to, if anything. A traced one counts as not off."""
    value = layer.deterministic if given.get("deterministic") is None else given["deterministic"]
    return None if value is None else not isinstance(value, jax.core.Tracer) and bool(value)


def _attention(layer: Layer, name: str, method: Callable, given: Arguments) -> jax.Array:
    """Attention drops its weights without a `Dropout` layer, so its function is replaced."""
    library = linen.attention if isinstance(layer, linen.Module) else nnx.nn.attention
    attend, rate, off = layer.attention_fn, layer.dropout_rate, _is_off(layer, given)
    weights_of = library.dot_product_attention_weights

    @functools.wraps(attend)
    def marked(query: jax.Array, key: jax.Array, value: jax.Array, **options: Any) -> jax.Array:
        key, value = (jnp.repeat(z, query.shape[-2] // z.shape[-2], -2) for z in (key, value))
        accepted = (options.keys() & inspect.signature(weights_of).parameters) - {"deterministic"}
        known = {option: options[option] for option in accepted}
        if einsum := options.get("qk_attn_weights_einsum"):
            known["einsum"] = einsum
        weights = weights_of(query, key, deterministic=True, **known)
        one_mask = options["broadcast_dropout"]  # For all examples and heads.
        marker = Marker(
            name=name,
            shared=tuple(range(weights.ndim - 2)) if one_mask else (),
            keep=1 - float(rate),
            off=off,
        )
        rng = given.get("rngs") if options["dropout_rng"] is None else options["dropout_rng"]
        weights = mark(weights, marker, _key(layer, "dropout", rng))
        usual = functools.partial(jnp.einsum, precision=options["precision"])
        einsum = options.get("attn_weights_value_einsum") or usual
        return einsum("...hqk,...khd->...qhd", weights, value)

    if rate and mode.value.dropouts and attend is library.dot_product_attention:
        layer.__dict__["attention_fn"] = marked  # Linen's layers are frozen.
    elif not mode.value.train:
        layer.__dict__["dropout_rate"] = 0.0
    try:
        return method(**given | {"deterministic": False} if rate and off is None else given)
    finally:
        layer.__dict__.update(attention_fn=attend, dropout_rate=rate)


@functools.cache
def _intercepted(layer_class: Any) -> type:
    """NNX has no interceptors, so our private copy of a layer is made one of a subclass."""

    class Intercepted(layer_class):
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            method, name = super().__call__, self._jaxdrop_name
            if isinstance(self, nnx.Dropout):
                return _dropout(self, name, method, args, kwargs)
            if isinstance(self, nnx.BatchNorm):
                running = args[1] if args[1:] else kwargs.get("use_running_average")
                if running is False and not mode.value.train:
                    raise InputError(
                        f"The BatchNorm {name} uses the batch's statistics in evaluation. "
                        "Leave use_running_average to the mode, or to a train argument."
                    )
                return method(*args, **kwargs)
            return _attention(self, name, functools.partial(method, *args), kwargs)

    return Intercepted
