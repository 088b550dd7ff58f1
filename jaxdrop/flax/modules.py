"""Linen and NNX modules as pure functions."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import flax
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from jax.extend.core import ClosedJaxpr

from jaxdrop.core.model import Buffers, Params
from jaxdrop.errors import InputError
from jaxdrop.flax.layers import Arguments, Layer, intercept_linen, intercept_nnx
from jaxdrop.flax.markers import Mode, Shape, mode

Module = linen.Module | Callable[..., Any]
Streams = Sequence[str]
USUAL_STREAMS = ("params", "dropout")
# The names of a module's switch, and the value that each has in training.
_SWITCHES = {"train": True, "training": True, "is_training": True, "is_train": True}
_SWITCHES |= {"deterministic": False, "use_running_average": False}


@dataclasses.dataclass(frozen=True, eq=False)
class Network:
    """A module of either library, with the input, random streams and named axes that it takes."""

    init_module: Callable[[jax.Array, jax.Array, Streams], tuple[Params, Buffers]]
    call_module: Callable[[Params, Buffers, jax.Array, jax.Array, Streams], Any]
    example_shape: Shape
    made_frozen: Sequence[str] = ()  # The layers that an NNX factory leaves in evaluation mode.
    dtype: jax.typing.DTypeLike = jnp.float32
    streams: Streams = ()  # Besides the usual ones.
    axes: Sequence[str] = ()
    _traces: dict = dataclasses.field(default_factory=dict, init=False, repr=False)

    def init(self, key: jax.Array) -> tuple[Params, Buffers]:
        x = jnp.zeros((1, *self.example_shape), self.dtype)
        return _on_one_device(lambda: self.init_module(key, x, self.streams), self.axes)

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
            call = functools.partial(self.call_module, params, buffers, x, key, self.streams)
            outputs, buffers = _on_one_device(call, self.axes)
        return outputs[:, None] if getattr(outputs, "ndim", 0) == 1 else outputs, buffers

    def trace(self, batch_size: int, *, train: bool) -> ClosedJaxpr:
        """The program, with all its markers."""
        return self._traced(batch_size, Mode(masks=True, dropouts=True, train=train))[0]

    def result_shapes(self) -> tuple[Any, Buffers]:
        """Of a training pass on two examples."""
        return self._traced(2, Mode(masks=True, dropouts=True, train=True))[1]

    def _traced(self, batch_size: int, how: Mode) -> tuple[ClosedJaxpr, Any]:
        if (batch_size, how) not in self._traces:
            x = jax.ShapeDtypeStruct((batch_size, *self.example_shape), jnp.float32)
            key = jax.eval_shape(jax.random.key, 0)
            trace = jax.make_jaxpr(functools.partial(self.call, how), return_shape=True)
            self._traces[batch_size, how] = trace(*self.shapes, x, key)
        return self._traces[batch_size, how]


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _on_one_device(function: Callable[[], Any], axes: Sequence[str] = ()) -> Any:
    """A run has one device, so its named axes have size 1, and nothing is partitioned."""
    if axes:
        inner = functools.partial(_on_one_device, function, axes[1:])
        copies = jax.vmap(inner, axis_name=axes[0], axis_size=1)()
        return jax.tree.map(lambda copy: copy[0], copies)
    mesh = jax.sharding.get_abstract_mesh()
    if not (mesh.empty or mesh.manual_axes):  # The user's own, around a loop of their own.
        return function()
    # Flax would take a sweep's mesh, whose devices hold other runs, for one to partition over.
    with replaced(flax.core.meta, "get_global_mesh", lambda: None), nnx.use_eager_sharding(False):
        return function()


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
    parameters = dict(inspect.signature(module.__call__).parameters)
    first = parameters.pop(next(iter(parameters))) if parameters else None
    if first is None or first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD):
        takes = f"{first.name!r} as a keyword-only argument" if first else "no input"
        raise InputError(
            f"The module's __call__ takes {takes}. Make the input its first positional argument, "
            "as in __call__(self, x)."
        )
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

    def init(key: jax.Array, x: jax.Array, streams: Streams) -> tuple[Params, Buffers]:
        with mode(Mode(train=True)), linen.intercept_methods(intercept_linen):
            net, arguments = in_mode()
            numbered = enumerate([*USUAL_STREAMS, *streams])
            rngs = {name: jax.random.fold_in(key, i) if i else key for i, name in numbered}
            buffers = dict(net.init(rngs, x, **arguments))
        return buffers.pop("params", {}), buffers

    def call(params: Params, buffers: Buffers, x: Any, key: jax.Array, streams: Streams) -> Any:
        net, arguments = in_mode()
        names = [*USUAL_STREAMS, *streams]
        rngs = {name: jax.random.fold_in(key, i) for i, name in enumerate(names)}
        mutable = list(buffers) if mode.value.train else []
        try:
            with linen.intercept_methods(intercept_linen):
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


def _nnx(factory: Callable, example_shape: Shape) -> Network:
    def create(key: jax.Array | int) -> Layer:
        rngs, by_keyword = nnx.Rngs(key), "rngs" in inspect.signature(factory).parameters
        net = factory(rngs=rngs) if by_keyword else factory(rngs)
        for layer in _layers(net).values():
            for name, value in list(vars(layer).items()):
                if isinstance(value, jax.Array | np.ndarray):  # A plain array becomes a buffer.
                    setattr(layer, name, nnx.data(nnx.Variable(jnp.asarray(value))))
        return net

    abstract = _on_one_device(lambda: nnx.eval_shape(lambda: create(0)))
    frozen = [name for name, layer in _layers(abstract).items() if _is_frozen(layer)]
    graph, state = nnx.split(abstract)
    streams = nnx.to_pure_dict(nnx.filter_state(state, nnx.RngState))
    buffer = nnx.Not(nnx.Any(nnx.Param, nnx.RngState))

    def init(key: jax.Array, *_: object) -> tuple[Params, Buffers]:
        params, buffers = nnx.state(create(key), nnx.Param, buffer)
        return nnx.to_pure_dict(params), nnx.to_pure_dict(buffers)

    def call(params: Params, buffers: Buffers, x: Any, key: jax.Array, _: Any) -> Any:
        net = nnx.merge(graph, params, buffers, _reseeded(streams, key))
        net.train() if mode.value.train else net.eval()
        for name, layer in _layers(net).items():
            flags = [field for field, value in vars(layer).items() if type(value) is bool]
            layer.__dict__.update(_switches(flags))
            intercept_nnx(layer, name)
        arguments = _arguments(net)
        if "rngs" in inspect.signature(net.__call__).parameters:
            arguments["rngs"] = nnx.Rngs(jax.random.fold_in(key, 0))
        return net(x, **arguments), nnx.to_pure_dict(nnx.state(net, buffer))

    return Network(init, call, example_shape, made_frozen=frozen)


def _is_frozen(layer: Layer) -> bool:
    if isinstance(layer, nnx.Dropout):
        return bool(layer.deterministic and layer.rate)
    if isinstance(layer, nnx.MultiHeadAttention):
        return bool(layer.deterministic and layer.dropout_rate)
    return isinstance(layer, nnx.BatchNorm) and bool(layer.use_running_average)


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
