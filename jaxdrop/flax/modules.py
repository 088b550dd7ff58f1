"""Linen and NNX modules as pure functions, whose dropout layers follow `markers.mode`."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

import flax
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from jax.extend.core import ClosedJaxpr

from jaxdrop.core.model import Buffers, Params
from jaxdrop.errors import InputError
from jaxdrop.flax.markers import Mode, Shape, mark, mode

Module = linen.Module | Callable[..., Any]
Layer = Any  # Of either library: their layers have the same fields, but no common class.
Arguments = dict[str, Any]
# The names of a module's switch, and the value that each has in training.
_SWITCHES = {"train": True, "training": True, "is_training": True, "is_train": True}
_SWITCHES |= {"deterministic": False, "use_running_average": False}


@dataclasses.dataclass(frozen=True)
class Network:
    """A module of either library, with the input and the random streams that it takes."""

    init_module: Callable[[jax.Array, jax.Array], tuple[Params, Buffers]]
    call_module: Callable[[Params, Buffers, jax.Array, jax.Array, Sequence[str]], Any]
    example_shape: Shape
    dtype: jax.typing.DTypeLike = jnp.float32
    streams: Sequence[str] = ()

    def init(self, key: jax.Array) -> tuple[Params, Buffers]:
        return self.init_module(key, jnp.zeros((1, *self.example_shape), self.dtype))

    @functools.cached_property
    def shapes(self) -> tuple[Params, Buffers]:
        return jax.eval_shape(self.init, jax.random.key(0))

    def call(
        self, how: Mode, params: Params, buffers: Buffers, x: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, Buffers]:
        x = x.reshape(len(x), *self.example_shape)
        if jnp.issubdtype(self.dtype, jnp.integer):
            x = jnp.round(x).astype(self.dtype)
        with mode(how):
            outputs, buffers = self.call_module(params, buffers, x, key, self.streams)
        return outputs[:, None] if getattr(outputs, "ndim", 0) == 1 else outputs, buffers

    def trace(self, batch_size: int, *, train: bool) -> tuple[ClosedJaxpr, Any]:
        """The program with all its markers, and the shapes of its results."""
        call = functools.partial(self.call, Mode(masks=True, dropouts=True, train=train))
        x = jax.ShapeDtypeStruct((batch_size, *self.example_shape), jnp.float32)
        key = jax.eval_shape(jax.random.key, 0)
        return jax.make_jaxpr(call, return_shape=True)(*self.shapes, x, key)


def network_of(module: Module, example_shape: Shape) -> Network:
    if isinstance(module, linen.Module):
        return _linen(module, example_shape)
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
    return _nnx(module, example_shape)


def _switches(names: Collection[str]) -> Arguments:
    return {name: on == mode.value.train for name, on in _SWITCHES.items() if name in names}


def _arguments(module: Layer) -> Arguments:
    """The switches that its `__call__` takes, if it needs nothing else but the input."""
    parameters = dict(list(inspect.signature(module.__call__).parameters.items())[1:])
    for name, parameter in parameters.items():
        named = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if named and parameter.default is parameter.empty and name not in (*_SWITCHES, "rngs"):
            raise InputError(
                f"The module's argument {name!r} would get no value. Give it a default, or if it "
                f"is the training mode, call it one of {', '.join(_SWITCHES)}."
            )
    return _switches(parameters)


def _linen(module: linen.Module, example_shape: Shape) -> Network:
    def in_mode() -> tuple[linen.Module, Arguments]:
        arguments, fields = _arguments(module), _switches(vars(module))
        for name in arguments.keys() & fields.keys():  # Flax refuses a switch that is set twice.
            del (fields if getattr(module, name) is None else arguments)[name]
        return module.clone(**fields), arguments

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
                outputs, updated = net.apply(
                    {"params": params, **buffers}, x, rngs=rngs, mutable=mutable, **arguments
                )
        except flax.errors.ModifyScopeVariableError as error:
            raise InputError(
                f"The module changes its state in evaluation: {str(error).partition(' (http')[0]} "
                "Give it a train argument, and BatchNorm use_running_average=not train."
            ) from error
        return outputs, buffers | dict(updated)

    return Network(init, call, example_shape)


def _intercept(method: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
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


def _dropout(layer: Layer, name: str, method: Callable, args: tuple, kwargs: Arguments) -> Any:
    given = dict(zip(("inputs", "deterministic", "rng"), args, strict=False)) | kwargs
    x, off = given["inputs"], _is_off(layer, given)
    if mode.value.dropouts:
        shared = [axis % x.ndim - x.ndim for axis in layer.broadcast_dims]
        keep = 1 - float(layer.rate)
        return mark(x, name=name, shared=shared, keep=keep, stream=layer.rng_collection, off=off)
    if not mode.value.train:
        return x
    return method(**given | {"deterministic": False}) if off is None else method(**given)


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
        weights = weights_of(query, key, deterministic=True, **{k: options[k] for k in accepted})
        weights = mark(weights, name=name, keep=1 - float(rate), off=off)
        return jnp.einsum("...hqk,...khd->...qhd", weights, value, precision=options["precision"])

    if rate and mode.value.dropouts and attend is library.dot_product_attention:
        layer.__dict__["attention_fn"] = marked  # Linen's layers are frozen.
    elif not mode.value.train:
        layer.__dict__["dropout_rate"] = 0.0
    try:
        return method(**given | {"deterministic": False} if rate and off is None else given)
    finally:
        layer.__dict__.update(attention_fn=attend, dropout_rate=rate)


def _nnx(factory: Callable, example_shape: Shape) -> Network:
    def create(key: jax.Array | int) -> Layer:
        rngs, by_keyword = nnx.Rngs(key), "rngs" in inspect.signature(factory).parameters
        net = factory(rngs=rngs) if by_keyword else factory(rngs)
        for layer in _layers(net).values():
            for name, value in list(vars(layer).items()):
                if isinstance(value, jax.Array | np.ndarray):  # A plain array becomes a buffer.
                    setattr(layer, name, nnx.data(nnx.Variable(jnp.asarray(value))))
        return net

    graph, state = nnx.split(nnx.eval_shape(lambda: create(0)))
    streams = nnx.to_pure_dict(nnx.filter_state(state, nnx.RngState))
    buffer = nnx.Not(nnx.Any(nnx.Param, nnx.RngState))

    def init(key: jax.Array, _: jax.Array) -> tuple[Params, Buffers]:
        params, buffers = nnx.state(create(key), nnx.Param, buffer)
        return nnx.to_pure_dict(params), nnx.to_pure_dict(buffers)

    def call(params: Params, buffers: Buffers, x: Any, key: jax.Array, _: Any) -> Any:
        net = nnx.merge(graph, params, buffers, _reseeded(streams, key))
        net.train() if mode.value.train else net.eval()
        for name, layer in _layers(net).items():
            flags = [field for field, value in vars(layer).items() if type(value) is bool]
            layer.__dict__.update(_switches(flags))
            if isinstance(layer, nnx.Dropout | nnx.MultiHeadAttention | nnx.BatchNorm):
                vars(layer)["_jaxdrop_name"] = name
                object.__setattr__(layer, "__class__", _intercepted(type(layer)))
        arguments = _arguments(net)
        if "rngs" in inspect.signature(net.__call__).parameters:
            arguments["rngs"] = nnx.Rngs(jax.random.fold_in(key, 0))
        return net(x, **arguments), nnx.to_pure_dict(nnx.state(net, buffer))

    return Network(init, call, example_shape)


def _layers(net: nnx.Module) -> dict[str, Layer]:
    nodes = nnx.iter_graph(net)
    return {"/".join(map(str, path)): node for path, node in nodes if isinstance(node, nnx.Module)}


def _reseeded(streams: Any, key: jax.Array) -> Any:
    """NNX keeps keys and counts in its layers. Each call gets new ones, from the step's key."""

    def fresh(number: int, leaf: Any) -> jax.Array:
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.split(jax.random.fold_in(key, number), leaf.shape)
        return jnp.zeros(leaf.shape, leaf.dtype)

    leaves, structure = jax.tree.flatten(streams)
    return jax.tree.unflatten(structure, map(fresh, range(1, len(leaves) + 1), leaves))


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
