"""Linen and NNX modules as pure functions, whose dropout layers follow `markers.mode`."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import flax
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

from jaxdrop.core.model import Buffers, Params
from jaxdrop.errors import InputError
from jaxdrop.flax.markers import Mode, mark, mode

# The names of a module's switch, and the value that each has in training.
_SWITCHES = {"train": True, "training": True, "is_training": True, "is_train": True}
_SWITCHES |= {"deterministic": False, "use_running_average": False}


class Pure(NamedTuple):
    """`init(key, x) -> (params, buffers)` and `call(params, buffers, x, key, streams)`."""

    init: Callable[[jax.Array, jax.Array], tuple[Params, Buffers]]
    call: Callable[[Params, Buffers, jax.Array, jax.Array, Sequence[str]], tuple[Any, Buffers]]


def as_pure(module: Any) -> Pure:
    if isinstance(module, linen.Module):
        return _linen(module)
    if isinstance(module, nnx.Module):
        raise InputError(
            "An NNX instance already has its weights, so all seeds would start alike. "
            "Pass a factory instead: lambda rngs: Net(rngs)."
        )
    if not callable(module) or (isinstance(module, type) and issubclass(module, linen.Module)):
        raise InputError(
            f"{module!r} is not a model. Give a Linen module, as in Net(), or for NNX a factory, "
            "as in lambda rngs: Net(rngs)."
        )
    return _nnx(module)


def _switches(names: Any) -> dict[str, Any]:
    return {name: on == mode.value.train for name, on in _SWITCHES.items() if name in names}


def _arguments(module: Any) -> dict[str, Any]:
    """The switches that its `__call__` takes, if it needs nothing else but the input."""
    own = dict(list(inspect.signature(module.__call__).parameters.items())[1:])
    for name, parameter in own.items():
        plain = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if plain and parameter.default is parameter.empty and name not in (*_SWITCHES, "rngs"):
            raise InputError(
                f"The module's argument {name!r} would get no value. Give it a default, or if it "
                f"is the training mode, call it one of {', '.join(_SWITCHES)}."
            )
    return _switches(own)


def _linen(module: linen.Module) -> Pure:
    def in_mode() -> tuple[Any, dict[str, bool]]:
        arguments = _arguments(module)
        fields = _switches(vars(module))
        # Flax refuses a switch that is set both as a field and as an argument.
        own = {k: v for k, v in fields.items() if k not in arguments or vars(module)[k] is not None}
        return module.clone(**own), {k: v for k, v in arguments.items() if k not in own}

    def init(key: jax.Array, x: jax.Array) -> tuple[Params, Buffers]:
        with mode(Mode(train=True)), linen.intercept_methods(_intercept):
            net, arguments = in_mode()
            rngs = {"params": key, "dropout": jax.random.fold_in(key, 1)}
            buffers = dict(net.init(rngs, x, **arguments))
        return buffers.pop("params", {}), buffers

    def call(params: Params, buffers: Buffers, x: Any, key: jax.Array, streams: Any) -> Any:
        net, arguments = in_mode()
        # Flax draws from "params" for any stream that it was not given.
        names = dict.fromkeys(["params", "dropout", *streams])
        rngs = {name: jax.random.fold_in(key, i) for i, name in enumerate(names)}
        mutable = list(buffers) if mode.value.train else []
        try:
            with linen.intercept_methods(_intercept):
                outputs, moved = net.apply(
                    {"params": params, **buffers}, x, rngs=rngs, mutable=mutable, **arguments
                )
        except flax.errors.ModifyScopeVariableError as error:
            raise InputError(
                f"The module changes its state in evaluation: {str(error).partition(' (http')[0]} "
                "Give it a train argument, and BatchNorm use_running_average=not train."
            ) from error
        return outputs, buffers | dict(moved)

    return Pure(init, call)


def _intercept(method: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
    layer = context.module
    if context.method_name != "__call__":
        return method(*args, **kwargs)
    name = "/".join(layer.path) if layer.scope else type(layer).__name__
    if isinstance(layer, linen.Dropout):
        given = dict(zip(("inputs", "deterministic", "rng"), args, strict=False)) | kwargs
        return _dropout(layer, name, method, given)
    if isinstance(layer, linen.MultiHeadDotProductAttention):
        with _attention(layer, name, kwargs, linen.attention) as changed:
            return method(*args, **kwargs | changed)
    unset = len(args) < 2 and kwargs.get("use_running_average") is None
    if isinstance(layer, linen.BatchNorm) and layer.use_running_average is None and unset:
        kwargs = kwargs | {"use_running_average": not mode.value.train}
    return method(*args, **kwargs)


def _dropout(layer: Any, name: str, method: Callable, given: dict[str, Any]) -> jax.Array:
    x, off = given["inputs"], _is_off(layer, given)
    if mode.value.dropouts:
        shared = [axis % x.ndim - x.ndim for axis in layer.broadcast_dims]
        keep = 1 - float(layer.rate)
        return mark(x, name=name, shared=shared, keep=keep, stream=layer.rng_collection, off=off)
    if not mode.value.train:
        return x
    return method(**given | ({} if off is not None else {"deterministic": False}))


def _is_off(layer: Any, given: dict[str, Any]) -> bool | None:
    """What `deterministic` was set to, if anything. A traced one counts as not off."""
    value = layer.deterministic if given.get("deterministic") is None else given["deterministic"]
    return None if value is None else not isinstance(value, jax.core.Tracer) and bool(value)


@contextlib.contextmanager
def _attention(layer: Any, name: str, given: dict, library: Any) -> Iterator[dict[str, Any]]:
    """Attention drops its weights without a `Dropout` layer. Yields arguments to override."""
    usual, rate, off = layer.attention_fn, layer.dropout_rate, _is_off(layer, given)
    weigh = library.dot_product_attention_weights

    @functools.wraps(usual)
    def marked(query: Any, key: Any, value: Any, **options: Any) -> jax.Array:
        key, value = (jnp.repeat(z, query.shape[-2] // z.shape[-2], -2) for z in (key, value))
        known = {k: v for k, v in options.items() if k in inspect.signature(weigh).parameters}
        weights = weigh(query, key, **known | {"deterministic": True})
        weights = mark(weights, name=name, keep=1 - float(rate), off=off)
        return jnp.einsum("...hqk,...khd->...qhd", weights, value, precision=options["precision"])

    changes: dict[str, Any] = {}
    if rate and mode.value.dropouts and usual is library.dot_product_attention:
        changes = {"attention_fn": marked}
    elif not mode.value.train:
        changes = {"dropout_rate": 0.0}
    before = {field: getattr(layer, field) for field in changes}
    vars(layer).update(changes)  # Linen's layers are frozen.
    try:
        yield {"deterministic": False} if rate and off is None else {}
    finally:
        vars(layer).update(before)


def _nnx(factory: Callable) -> Pure:
    def made(key: Any) -> Any:
        rngs, named = nnx.Rngs(key), "rngs" in inspect.signature(factory).parameters
        net = factory(rngs=rngs) if named else factory(rngs)
        for _, layer in list(nnx.iter_graph(net)):  # A plain array is kept as a buffer.
            for name, value in list(vars(layer).items()) if isinstance(layer, nnx.Module) else ():
                if isinstance(value, jax.Array | np.ndarray):
                    setattr(layer, name, nnx.data(nnx.Variable(jnp.asarray(value))))
        return net

    graph, state = nnx.split(nnx.eval_shape(lambda: made(0)))
    random = nnx.filter_state(state, nnx.RngState)
    kept = nnx.Not(nnx.Any(nnx.Param, nnx.RngState))

    def init(key: jax.Array, _: jax.Array) -> tuple[Params, Buffers]:
        net = made(key)
        return nnx.to_pure_dict(nnx.state(net, nnx.Param)), nnx.to_pure_dict(nnx.state(net, kept))

    def call(params: Params, buffers: Buffers, x: Any, key: jax.Array, _: Any) -> Any:
        net = nnx.merge(graph, params, buffers, _reseeded(nnx.to_pure_dict(random), key))
        net.train() if mode.value.train else net.eval()
        for path, layer in nnx.iter_graph(net):
            if isinstance(layer, nnx.Module):
                vars(layer).update(
                    _switches([k for k, v in vars(layer).items() if type(v) is bool])
                )
            if isinstance(layer, nnx.Dropout | nnx.MultiHeadAttention | nnx.BatchNorm):
                vars(layer)["_jaxdrop_name"] = "/".join(map(str, path))
                object.__setattr__(layer, "__class__", _intercepted(type(layer)))
        arguments = _arguments(net)
        if "rngs" in inspect.signature(net.__call__).parameters:
            arguments["rngs"] = nnx.Rngs(jax.random.fold_in(key, 0))
        return net(x, **arguments), nnx.to_pure_dict(nnx.state(net, kept))

    return Pure(init, call)


def _reseeded(streams: Any, key: jax.Array) -> Any:
    """NNX keeps keys and counts in its layers. Each call gets new ones, from the step's key."""

    def fresh(number: int, leaf: Any) -> jax.Array:
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.split(jax.random.fold_in(key, number), leaf.shape)
        return jnp.zeros(leaf.shape, leaf.dtype)

    leaves, structure = jax.tree.flatten(streams)
    return jax.tree.unflatten(structure, map(fresh, range(1, len(leaves) + 1), leaves))


@functools.cache
def _intercepted(kind: Any) -> Any:
    """NNX has no interceptors, so our private copy of a layer is made one of a subclass."""

    class Intercepted(kind):
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            method = super().__call__
            if isinstance(self, nnx.Dropout):
                given = dict(zip(["inputs"], args, strict=False)) | kwargs
                return _dropout(self, self._jaxdrop_name, method, given)
            if isinstance(self, nnx.BatchNorm):
                running = args[1] if args[1:] else kwargs.get("use_running_average")
                if running is False and not mode.value.train:
                    raise InputError(
                        f"The BatchNorm {self._jaxdrop_name} uses the batch's statistics in "
                        "evaluation. Leave use_running_average to the mode, or to a train argument."
                    )
                return method(*args, **kwargs)
            with _attention(self, self._jaxdrop_name, kwargs, nnx.nn.attention) as changed:
                return method(*args, **kwargs | changed)

    return Intercepted
