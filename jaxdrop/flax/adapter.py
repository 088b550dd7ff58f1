"""Users' own Flax modules as models."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, Var, jaxprs_in_params

from jaxdrop.core import trees
from jaxdrop.core.layers import took_part
from jaxdrop.core.model import Buffers, Masks, Model, Params, Site
from jaxdrop.errors import InputError, check_choice, warn
from jaxdrop.flax import markers
from jaxdrop.flax.markers import Equation, Marker, Mode, Shape
from jaxdrop.flax.modules import Module, Network, network_of

Ends = Mapping[str, tuple[str | None, str | None]]
Active = Callable[[Params, Masks], Params]


def from_flax(
    module: Module, example: jax.typing.ArrayLike, *, active: Ends | Active | None = None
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
    forward = _forward_of(network := _network_for(module, jnp.atleast_2d(example)))
    if isinstance(active, Mapping):
        active = _active_from_ends(active, network.shapes[0], forward.sites)
    passes: dict[str, Any] = {"apply": forward.apply}
    if forward.has_modes:
        passes = {"forward": forward, "init_buffers": lambda key: network.init(key)[1]}
    return Model(
        init=lambda key: network.init(key)[0],
        sites=tuple(forward.sites.values()),
        active=active,
        integer_inputs=forward.takes_ids,
        **passes,
    )


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class FlaxForward:
    """A module's forward pass, as `Model.forward`, and what tracing it has shown."""

    network: Network
    sites: dict[str, Site]
    batch_axes: dict[str, int | None]  # Of what each site multiplies.
    dropouts_are_sites: bool  # As they are unless it has `Mask` layers.
    takes_ids: bool  # It may itself make them of floats.
    drops: bool  # It has `Dropout` layers that drop.
    unreached_noise: bool  # It trains with randomness that is at none of its sites.
    nests_sites: bool  # A site is within a scan or a `jit`.
    has_modes: bool  # It has buffers, or differs between training and evaluation.

    def apply(self, params: Params, x: jax.Array, masks: Masks | None = None) -> jax.Array:
        return self(params, {}, x, masks=masks, key=jax.random.key(0), train=False)[0]

    def __call__(
        self, params: Params, buffers: Buffers, x: Any, *, masks: Any, key: jax.Array, train: bool
    ) -> tuple[jax.Array, Buffers]:
        if masks is None or not self.sites:
            return self.network.call(Mode(train=train), params, buffers, x, key)
        by_name = dict(zip(self.sites, masks, strict=True))
        marking = Mode(masks=True, dropouts=self.dropouts_are_sites, train=train)
        return markers.with_masks(
            lambda: self.network.call(marking, params, buffers, x, key),
            lambda marker: self._broadcast(by_name.get(marker.name), marker, len(x)),
        )

    def _broadcast(self, mask: jax.Array | None, marker: Marker, examples: int) -> jax.Array:
        """A site's mask `[batch, *turns, *shape]` as `[*turns, *operand]`."""
        if mask is None:  # A layer that only evaluation uses.
            return jnp.ones(marker.turns)
        shape, axis = self.sites[marker.name].shape, self.batch_axes[marker.name]
        depth = len(marker.turns)
        mask = jnp.broadcast_to(mask, jnp.broadcast_shapes(jnp.shape(mask), (1, *shape)))
        if axis is None:
            return mask[0]
        example = _example_shape(marker.operand, axis, examples)
        missing = (1,) * (len(example) + depth - len(shape))
        mask = mask.reshape(len(mask), *marker.turns, *missing, *shape[depth:])
        mask = jnp.broadcast_to(mask, (examples, *marker.turns, *example))
        return jnp.moveaxis(mask, 0, depth + axis).reshape(*marker.turns, *marker.operand)


def _network_for(module: Module, example: jax.Array) -> Network:
    """Integers reach a module only if it looks them up. Raw pixels are mere amounts."""
    network = network_of(module, example.shape[1:])
    if not jnp.issubdtype(example.dtype, jnp.integer):
        return network
    try:
        needs_integers = _reads_ids(network.trace(2, train=False)[0].jaxpr, {"eq"})
    except Exception:  # If floats are not the cause, it is raised again with integers.
        needs_integers = True
    return dataclasses.replace(network, dtype=example.dtype if needs_integers else jnp.float32)


def _forward_of(network: Network) -> FlaxForward:
    training, (outputs, updated) = network.trace(2, train=True)
    larger, evaluating = network.trace(3, train=True)[0], network.trace(2, train=False)[0]
    _check_results(outputs, buffers := network.shapes[1], updated)
    found = markers.find(training.eqns)
    dropouts = [marker for marker in found if marker.keep is not None]
    dropouts_are_sites = len(dropouts) == len(found)
    evaluated = {marker.name for marker in markers.find(evaluating.eqns)}
    sites, batch_axes = {}, {}
    for marker, in_larger_batch in zip(found, markers.find(larger.eqns), strict=True):
        if marker.keep is None or dropouts_are_sites:
            batch_axes[marker.name] = axis = _batch_axis(marker, in_larger_batch)
            sites[marker.name] = Site(
                name=marker.name,
                shape=(*marker.turns, *_mask_shape(marker, axis)),
                keep=marker.keep,
                training_only=marker.name not in evaluated,
            )
    _warn_of_unswitched_layers(dropouts, training.jaxpr, evaluating.jaxpr, buffers)
    drops = any(marker.keep != 1 for marker in dropouts)
    draws = "random_bits" in _operations(training.eqns)
    differs = str(training) != str(evaluating)
    nested = [e for e in training.eqns if e.primitive.name in ("scan", "jit", "pjit")]
    return FlaxForward(
        network=dataclasses.replace(network, streams=sorted({m.stream for m in dropouts})),
        sites=sites,
        batch_axes=batch_axes,
        dropouts_are_sites=dropouts_are_sites,
        takes_ids=network.dtype != jnp.float32 or _reads_ids(training.jaxpr),
        drops=drops,
        unreached_noise=draws or (drops and not dropouts_are_sites),
        nests_sites=bool(markers.find(nested)),
        has_modes=drops or draws or differs or bool(jax.tree.leaves(buffers)),
    )


def _operations(equations: Sequence[Equation]) -> Iterator[str]:
    for equation in equations:
        yield equation.primitive.name
        for inner in jaxprs_in_params(equation.params):
            yield from _operations(inner.eqns)


def _reads_ids(jaxpr: Any, lookups: Collection[str] = ()) -> bool:
    """Whether it makes integers of its input, or gives that to one of these operations."""
    inputs = {jaxpr.invars[-2]}  # The batch, and what only rearranges it.
    for equation in jaxpr.eqns:
        if any(isinstance(operand, Var) and operand in inputs for operand in equation.invars):
            names, dtype = set(_operations([equation])), equation.outvars[0].aval.dtype
            if names.intersection(lookups) or jnp.issubdtype(dtype, jnp.integer):
                return True
            if names <= {"reshape", "slice", "squeeze", "transpose", "broadcast_in_dim", "split"}:
                inputs.update(equation.outvars)
    return False


def _warn_of_unswitched_layers(
    dropouts: list[Marker], training: Jaxpr, evaluating: Jaxpr, buffers: Buffers
) -> None:
    remedy = "Unless that is meant, give the outermost module a train argument, and pass it on."
    if off := [marker.name for marker in dropouts if marker.off and marker.keep != 1]:
        warn(f"The dropout of {', '.join(off)} is deterministic in training too. {remedy}")
    if frozen := [
        name.removesuffix("/mean")
        for name, result in zip(trees.flatten(buffers), training.outvars[1:], strict=True)
        if name.endswith("/mean") and isinstance(result, Var) and result in training.invars
    ]:
        warn(f"The statistics of {', '.join(frozen)} are never updated. {remedy}")
    if "random_bits" in _operations(evaluating.eqns):
        warn(f"The module draws random numbers in evaluation too. {remedy}")


def _check_results(outputs: Any, buffers: Buffers, updated: Buffers) -> None:
    if getattr(outputs, "ndim", 0) != 2:
        raise InputError(
            f"The module returns {jax.tree.map(jnp.shape, outputs)}. Return logits "
            "[batch, classes], or for regression [batch, 1]."
        )
    before, after = ({k: v.shape for k, v in trees.flatten(b).items()} for b in (buffers, updated))
    if changed := sorted({name for name, _ in before.items() ^ after.items()}):
        raise InputError(
            f"The module's variable {changed[0]} changes shape from call to call, as sown values "
            "and caches do, so it cannot be carried through training. Leave it out."
        )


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
    shape = list(marker.operand)
    for shared in marker.shared:
        shape[shared] = 2 if shared % len(shape) == axis else 1
    whole = tuple(shape) if axis is None else _example_shape(tuple(shape), axis, 2)
    return whole if marker.shape is None else tuple(marker.shape)


def _active_from_ends(ends: Ends, params: Params, sites: Mapping[str, Site]) -> Active:
    weights = trees.flatten(params)
    for layer, pair in ends.items():
        check_choice("layer", layer, sorted({name.rpartition("/")[0] for name in weights}))
        kernel = weights.get(f"{layer}/kernel")
        for site, units in zip(pair, (0, 0) if kernel is None else kernel.shape[-2:], strict=True):
            width = sites[check_choice("site", site, sites)].shape[-1:] if site else ()
            if width and units and width[0] not in (1, units):
                raise InputError(
                    f"The site {site!r} has {width[0]} units, but that end of {layer!r} has "
                    f"{units}. Give active={{layer: (site before, site after)}}."
                )

    def active(params: Params, masks: Masks) -> Params:
        by_name: dict[str | None, jax.Array] = dict(zip(sites, masks, strict=True))
        found = {}
        for name in weights:
            layer, _, leaf = name.rpartition("/")
            before, after = (by_name.get(site) for site in ends.get(layer, (None, None)))
            found[name] = took_part(before, after).get(leaf, jnp.array(True))
        return trees.unflatten(params, found)

    return active
