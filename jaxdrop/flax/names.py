"""The random streams and the axes that a module asks for by name."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator

import flax
import jax

from jaxdrop.flax import markers
from jaxdrop.flax.modules import USUAL_STREAMS, Network, replaced

# A new value makes a `jit` run the module's Python again, rather than reuse a trace.
_listening = jax.make_user_context(None)


def with_names(network: Network) -> Network:
    """The network with every axis and stream that its module needs."""
    try:
        with _streams_asked_for() as asked:
            found = markers.find(network.trace(2, train=True).eqns)
    except NameError as error:
        axis = re.search(r"unbound axis name: (\S+?)\.?(\s|$)", str(error))
        if axis is None or axis[1] in network.axes:
            raise
        return with_names(dataclasses.replace(network, axes=(*network.axes, axis[1])))
    except flax.errors.InvalidRngError:
        if not (missing := asked.difference(USUAL_STREAMS, network.streams)):
            raise
        return with_names(_with_streams(network, missing))
    network = _with_streams(network, {m.stream for m in found if m.keep is not None})
    return _with_streams(network, asked)


def _with_streams(network: Network, streams: set[str]) -> Network:
    added = sorted(streams.difference(USUAL_STREAMS, network.streams))
    return dataclasses.replace(network, streams=(*network.streams, *added)) if added else network


@contextlib.contextmanager
def _streams_asked_for() -> Iterator[set[str]]:
    """Linen's interceptors do not see `make_rng`, but that asks its scope's `has_rng` first."""
    asked: set[str] = set()
    has_rng = flax.core.Scope.has_rng

    def noting(scope: flax.core.Scope, name: str) -> bool:
        asked.add(name)
        return has_rng(scope, name)

    with replaced(flax.core.Scope, "has_rng", noting), _listening(object()):
        yield asked
