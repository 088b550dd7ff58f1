"""Modules that cannot be trained, and modules that would not train as their authors meant."""

import jax
from jax.extend.core import Var

from jaxdrop.core import jaxprs, trees
from jaxdrop.errors import InputError, warn
from jaxdrop.flax import markers
from jaxdrop.flax.modules import Network

_PASS_THE_MODE = (
    "Unless that is meant, give the outermost module a train argument, and pass it on to every "
    "layer that needs it."
)


def check_results(network: Network) -> None:
    outputs, updated = network.result_shapes()
    buffers = network.shapes[1]
    if getattr(outputs, "ndim", 0) not in (2, 3):
        raise InputError(
            f"The module returns {jax.tree.map(lambda y: y.shape, outputs)}. Return logits "
            "[batch, classes] or [batch, length, classes], or for regression [batch, targets]."
        )
    before, after = ({k: v.shape for k, v in trees.flatten(b).items()} for b in (buffers, updated))
    if changed := sorted({name for name, _ in before.items() ^ after.items()}):
        raise InputError(
            f"The module's variable {changed[0]} changes shape from call to call, as sown values "
            "and caches do, so it cannot be carried through training. Leave it out."
        )


def check_modes(network: Network) -> None:
    """Warns of the layers that the training mode misses, or overrides."""
    training, evaluating = (network.trace(2, train=train).jaxpr for train in (True, False))
    if off := [m.name for m in markers.find(training.eqns) if m.off and m.keep != 1]:
        warn(
            f"The dropout of {', '.join(off)} is deterministic in training too, until a noise "
            f"replaces it. {_PASS_THE_MODE}"
        )
    if frozen := [
        name.removesuffix("/mean")
        for name, result in zip(trees.flatten(network.shapes[1]), training.outvars[1:], strict=True)
        if name.endswith("/mean") and isinstance(result, Var) and result in training.invars
    ]:
        warn(f"The statistics of {', '.join(frozen)} are never updated. {_PASS_THE_MODE}")
    if jaxprs.is_random(evaluating):
        warn(f"The module draws random numbers in evaluation too. {_PASS_THE_MODE}")
    if thawed := [name for name in network.made_frozen if name not in (*frozen, *off)]:
        warn(
            f"The factory freezes {', '.join(thawed)}, but the training mode thaws that, as NNX's "
            "train() does. To keep a layer frozen, give use_running_average=True or "
            "deterministic=True where it is called. Otherwise leave that out of the factory."
        )
