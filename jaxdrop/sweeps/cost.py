"""The arithmetic of a traced program, by the compiler's own count."""

import jax
from jax.extend import core

from jaxdrop.core.jaxprs import PRODUCTS, Equation, nested, operations
from jaxdrop.core.model import Tree

# These run in a library or in Python, where the compiler cannot look.
_OPAQUE = {"svd", "eig", "eigh", "qr", "geqrf", "lu", "cholesky", "triangular_solve", "schur"}
_OPAQUE |= {"pure_callback", "io_callback", "ffi_call", "pallas_call"}


def flops(traced: jax.stages.Traced) -> float | None:
    """None where that is not known: the count would miss some work, or there is no CPU backend."""
    if any(map(_is_uncounted, nested(traced.jaxpr.eqns))):
        return None
    try:
        cpu = jax.devices("cpu")[0]
    except RuntimeError:
        return None
    with jax.default_device(cpu):  # Only it counts without compiling.
        return _counted(traced) + _further_turns(traced.jaxpr.jaxpr)


def _is_uncounted(equation: Equation) -> bool:
    """Nothing says how many turns a `while` takes. Without a product, those hardly matter."""
    name = equation.primitive.name
    return name in _OPAQUE or (name == "while" and bool(PRODUCTS & {*operations([equation])}))


def _counted(traced: jax.stages.Traced) -> float:
    analysis: Tree = traced.lower().cost_analysis()
    return analysis.get("flops", 0.0)


def _further_turns(jaxpr: core.Jaxpr) -> float:
    """The compiler counts a loop's body once. That matters where the body has a product."""
    total = 0.0
    for equation in jaxpr.eqns:
        turns = equation.params["length"] if equation.primitive.name == "scan" else 1
        total += turns * sum(map(_further_turns, core.jaxprs_in_params(equation.params)))
        if turns > 1 and PRODUCTS & {*operations([equation])}:
            body = equation.params["jaxpr"]
            shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in body.in_avals]
            total += (turns - 1) * _counted(jax.jit(core.jaxpr_as_fun(body)).trace(*shapes))
    return total
