"""Users' own Flax modules as models."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxdrop.core import trees
from jaxdrop.core.layers import took_part
from jaxdrop.core.model import Buffers, Masks, Model, Params, Site
from jaxdrop.errors import InputError, check_choice, warn
from jaxdrop.flax import markers
from jaxdrop.flax.markers import Marker, Mode

Ends = Mapping[str, tuple[str | None, str | None]]


def from_flax(
    module: Any,
    example: jax.typing.ArrayLike,
    *,
    active: Ends | Callable[[Params, Masks], Params] | None = None,
) -> Model:
    """Wraps a Flax model as it is written, with its statistics, dropout and training mode.

    Its sites are its `Mask` layers, or if it has none its `Dropout` layers, in the order of their
    calls. Without a noise, `Dropout` layers drop at their own rates.

    Args:
        module: A Linen module, or a factory `nnx.Rngs -> nnx.Module`.
        example: A batch of inputs as the module takes them. Flat rows are reshaped to match,
            and reach a module that looks up ids as integers.
        active: For the masked update, the sites at the two ends of each layer that can be
            frozen, as `{"layer/path": (site before, site after)}` with None for no site.
            Other weights always take part. Or a function, as `Model.active`.

    >>> import flax.linen as nn
    >>> net = nn.Sequential([nn.Dense(8), nn.relu, nn.Dropout(0.5), nn.Dense(3)])
    >>> from_flax(net, jnp.ones((1, 4))).sites
    (Site(name='layers_2', shape=(8,)),)
    """
    flax = FlaxForward(module, jnp.atleast_2d(example))
    if isinstance(active, Mapping):
        active = _active_from_ends(active, flax.params, flax.sites)
    passes: dict[str, Any] = {"apply": flax.apply}
    if flax.has_modes:
        passes = {"forward": flax, "init_buffers": lambda key: flax.init(key)[1]}
    return Model(
        init=lambda key: flax.init(key)[0],
        sites=tuple(flax.sites.values()),
        active=active,
        integer_inputs=flax.takes_ids,
        **passes,
    )


class FlaxForward:
    """A module's forward pass. Making one traces the module, to learn what it has.

    Attributes:
        dtype: Of its inputs: the example's if they are ids, else float32 or the precision's.
        takes_ids: Whether some of them are ids, which it may itself make of floats.
        params: The shapes of its weights.
        sites: By name.
        drops: Whether it has `Dropout` layers that drop.
        unreached_noise: Whether it trains with randomness that is at none of its sites.
        nests_sites: Whether a site is within a scan or a `jit`.
        has_modes: Whether it has buffers, or differs between training and evaluation.
    """

    def __init__(self, module: Any, example: jax.Array) -> None:
        from jaxdrop.flax.modules import as_pure

        self._pure, self._shape = as_pure(module), example.shape[1:]
        self.dtype: Any = jnp.float32
        self._streams: list[str] = []
        if jnp.issubdtype(example.dtype, jnp.integer) and self._looks_up_ids():
            self.dtype = example.dtype
        self.params, buffers = jax.eval_shape(self.init, jax.random.key(0))

        # The axis that grows from one batch size to the next is that of the examples.
        (training, (outputs, moved)), (larger, _), (evaluating, _) = (
            self._trace(size, train, self.params, buffers)
            for size, train in ((2, True), (3, True), (2, False))
        )
        _check_results(outputs, buffers, moved)
        found = markers.find(training.jaxpr)
        dropouts = [marker for marker in found if marker.keep is not None]
        self._marked = Mode(masks=True, dropouts=len(dropouts) == len(found))
        self._streams = sorted({marker.stream for marker in dropouts})
        evaluated = {marker.name for marker in markers.find(evaluating.jaxpr)}
        self.sites: dict[str, Site] = {}
        self._axes: dict[str, int | None] = {}
        for marker, other in zip(found, markers.find(larger.jaxpr), strict=True):
            if marker.keep is None or self._marked.dropouts:
                self._axes[marker.name] = axis = _batch_axis(marker, other)
                self.sites[marker.name] = Site(
                    name=marker.name,
                    shape=(*marker.turns, *_mask_shape(marker, axis)),
                    keep=marker.keep,
                    training_only=marker.name not in evaluated,
                )
        _warn_of_unswitched_layers(dropouts, training.jaxpr, evaluating.jaxpr, buffers)
        self.drops = any(marker.keep != 1 for marker in dropouts)
        nested = [e for e in training.jaxpr.eqns if e.primitive.name in ("scan", "jit", "pjit")]
        self.nests_sites = bool(markers.find(training.jaxpr.replace(eqns=nested)))
        random = _is_random(training.jaxpr)
        self.unreached_noise = random or (self.drops and not self._marked.dropouts)
        self.takes_ids = self.dtype != jnp.float32 or _reads_ids(training.jaxpr, ())
        differs = str(training) != str(evaluating)
        self.has_modes = bool(jax.tree.leaves(buffers)) or self.drops or random or differs

    def init(self, key: jax.Array) -> tuple[Params, Buffers]:
        return self._pure.init(key, jnp.zeros((1, *self._shape), self.dtype))

    def apply(self, params: Params, x: jax.Array, masks: Masks | None = None) -> jax.Array:
        return self(params, {}, x, masks=masks, key=jax.random.key(0), train=False)[0]

    def __call__(
        self, params: Params, buffers: Buffers, x: Any, *, masks: Any, key: jax.Array, train: bool
    ) -> tuple[jax.Array, Buffers]:
        if masks is None or not self.sites:
            return self._call(Mode(train=train), params, buffers, x, key)
        named = dict(zip(self.sites, masks, strict=True))
        return markers.with_masks(
            lambda: self._call(self._marked._replace(train=train), params, buffers, x, key),
            lambda marker: self._fitted(named.get(marker.name), marker, len(x)),
        )

    def _call(self, mode: Mode, params: Params, buffers: Buffers, x: Any, key: jax.Array) -> Any:
        x = x.reshape(len(x), *self._shape)
        if jnp.issubdtype(self.dtype, jnp.integer):
            x = jnp.round(x).astype(self.dtype)
        with markers.mode(mode):
            outputs, buffers = self._pure.call(params, buffers, x, key, self._streams)
        return outputs[:, None] if getattr(outputs, "ndim", 0) == 1 else outputs, buffers

    def _trace(self, size: int, train: bool, params: Params, buffers: Buffers) -> Any:
        def call(params: Params, buffers: Buffers, x: jax.Array, key: jax.Array) -> Any:
            return self._call(Mode(masks=True, dropouts=True, train=train), params, buffers, x, key)

        x = jax.ShapeDtypeStruct((size, *self._shape), jnp.float32)
        key = jax.eval_shape(jax.random.key, 0)
        return jax.make_jaxpr(call, return_shape=True)(params, buffers, x, key)

    def _looks_up_ids(self) -> bool:
        """Whether the module needs integers. Raw pixels are integers too, but mere amounts."""
        try:
            program, _ = self._trace(2, False, *jax.eval_shape(self.init, jax.random.key(0)))
        except Exception:  # If floats are not the cause, it is raised again with integers.
            return True
        return _reads_ids(program.jaxpr, {"eq"})

    def _fitted(self, mask: Any, marker: Marker, examples: int) -> jax.Array:
        """A site's mask `[batch, *turns, *shape]` as `[*turns, *operand]`."""
        if mask is None:  # A layer that only evaluation uses.
            return jnp.ones(marker.turns)
        shape, axis = self.sites[marker.name].shape, self._axes[marker.name]
        depth = len(marker.turns)
        mask = jnp.broadcast_to(mask, jnp.broadcast_shapes(jnp.shape(mask), (1, *shape)))
        if axis is None:
            return mask[0]
        whole = _example_shape(marker.operand, axis, examples)
        ones = (1,) * (len(whole) + depth - len(shape))
        mask = mask.reshape(len(mask), *marker.turns, *ones, *shape[depth:])
        mask = jnp.broadcast_to(mask, (examples, *marker.turns, *whole))
        return jnp.moveaxis(mask, 0, depth + axis).reshape(*marker.turns, *marker.operand)


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from _equations(inner)


def _is_random(jaxpr: Any) -> bool:
    return any(equation.primitive.name == "random_bits" for equation in _equations(jaxpr))


def _reads_ids(jaxpr: Any, signs: Collection[str]) -> bool:
    """Whether it makes integers of its input, or gives that to one of these operations."""
    derived = {jaxpr.invars[-2]}  # The input, and what only rearranges it.
    for equation in jaxpr.eqns:
        if derived.isdisjoint(v for v in equation.invars if isinstance(v, core.Var)):
            continue
        kinds = {e.primitive.name for e in _equations(jaxpr.replace(eqns=[equation]))}
        if kinds & set(signs) or jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.integer):
            return True
        if kinds <= {"reshape", "slice", "squeeze", "transpose", "broadcast_in_dim", "split"}:
            derived.update(equation.outvars)
    return False


def _warn_of_unswitched_layers(
    dropouts: list[Marker], training: Any, evaluating: Any, buffers: Buffers
) -> None:
    off = [marker.name for marker in dropouts if marker.off and marker.keep != 1]
    given = set(training.invars)
    frozen = [
        name.removesuffix("/mean")
        for name, result in zip(trees.flatten(buffers), training.outvars[1:], strict=True)
        if name.endswith("/mean") and isinstance(result, core.Var) and result in given
    ]
    faults = {
        f"The dropout of {', '.join(off)} is deterministic in training too": off,
        f"The statistics of {', '.join(frozen)} are never updated": frozen,
        "The module draws random numbers in evaluation too": _is_random(evaluating),
    }
    for fault in (fault for fault, holds in faults.items() if holds):
        warn(
            f"{fault}. Unless that is meant, give the outermost module a train argument, and "
            "pass it on to every layer that needs it."
        )


def _check_results(outputs: Any, buffers: Buffers, moved: Buffers) -> None:
    if getattr(outputs, "ndim", 0) != 2:
        raise InputError(
            f"The module returns {jax.tree.map(jnp.shape, outputs)}. Return logits "
            "[batch, classes], or for regression [batch, 1]."
        )
    before, after = ({k: v.shape for k, v in trees.flatten(b).items()} for b in (buffers, moved))
    if changed := sorted({name for name, _ in before.items() ^ after.items()}):
        raise InputError(
            f"The module's variable {changed[0]} changes shape from call to call, as sown values "
            "and caches do, so it cannot be carried through training. Leave it out."
        )


def _batch_axis(marker: Marker, larger: Marker) -> int | None:
    sizes = zip(marker.operand, larger.operand, strict=True)
    axes = [axis for axis, (a, b) in enumerate(sizes) if a != b]
    if len(axes) > 1 or marker.turns != larger.turns:
        raise InputError(
            f"The site {marker.name!r} has no one axis of examples, so it cannot get a mask for "
            "each. Move it to where the batch is an axis."
        )
    return axes[0] if axes else None


def _example_shape(operand: tuple[int, ...], axis: int, examples: int) -> tuple[int, ...]:
    """An axis may hold several rows an example, as after reshaping to `[batch * time, ...]`."""
    rows = operand[axis] // examples
    return operand[:axis] + ((rows,) if rows > 1 else ()) + operand[axis + 1 :]


def _mask_shape(marker: Marker, axis: int | None) -> tuple[int, ...]:
    shape = list(marker.operand)
    for shared in marker.shared:
        shape[shared] = 2 if shared % len(shape) == axis else 1
    own = tuple(shape) if axis is None else _example_shape(tuple(shape), axis, 2)
    return own if marker.shape is None else tuple(marker.shape)


def _active_from_ends(ends: Ends, params: Params, sites: Mapping[str, Site]) -> Callable:
    def split(path: tuple) -> tuple[str, str]:
        layer, _, leaf = trees.name_of(path).rpartition("/")
        return layer, leaf

    layers = sorted({split(path)[0] for path, _ in jax.tree.leaves_with_path(params)})
    for layer, pair in ends.items():
        check_choice("layer", layer, layers)
        kernel = trees.flatten(params).get(f"{layer}/kernel")
        for site, units in zip(pair, (0, 0) if kernel is None else kernel.shape[-2:], strict=True):
            width = site and sites[check_choice("site", site, sites)].shape[-1:]
            if width and units and width[0] not in (1, units):
                raise InputError(
                    f"The site {site!r} has {width[0]} units, but that end of {layer!r} has "
                    f"{units}. Give active={{layer: (site before, site after)}}."
                )

    def active(params: Params, masks: Masks) -> Params:
        named: dict[str | None, jax.Array] = dict(zip(sites, masks, strict=True))

        def of_leaf(path: tuple, _: jax.Array) -> jax.Array:
            layer, leaf = split(path)
            before, after = ends.get(layer, (None, None))
            return took_part(named.get(before), named.get(after)).get(leaf, jnp.array(True))

        return jax.tree.map_with_path(of_leaf, params)

    return active
