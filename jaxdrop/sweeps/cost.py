"""The arithmetic of a traced program, by the compiler's own count."""

import jax
from jax.extend import core

from jaxdrop.core.jaxprs import Equation, nested, operations
from jaxdrop.core.model import Tree

_PRODUCTS = {"dot_general", "conv_general_dilated"}
# These run in a library or in Python, where the compiler cannot look.
_OPAQUE = {"svd", "eig", "eigh", "qr", "geqrf", "lu", "cholesky", "triangular_solve", "schur"}
_OPAQUE |= {"pure_callback", "io_callback", "ffi_call", "pallas_call"}


def flops(program: core.ClosedJaxpr) -> float | None:
    """None where that is not known: the count would miss some work, or there is no CPU backend."""
    if any(map(_is_uncounted, nested(program.eqns))):
        return None
    try:
        cpu = jax.devices("cpu")[0]
    except RuntimeError:
        return None
    with jax.default_device(cpu):
        return _counted(program) + _further_turns(program.jaxpr)


def _is_uncounted(equation: Equation) -> bool:
    """Nothing says how many turns a `while` takes. Without a product, those hardly matter."""
    name = equation.primitive.name
    return name in _OPAQUE or (name == "while" and bool(_PRODUCTS & {*operations([equation])}))


def _counted(program: core.ClosedJaxpr) -> float:
    shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in program.in_avals]
    analysis: Tree = jax.jit(core.jaxpr_as_fun(program)).lower(*shapes).cost_analysis()
    return analysis.get("flops", 0.0)


def _further_turns(jaxpr: core.Jaxpr) -> float:
    """The compiler counts a loop's body once. That matters where the body has a product."""
    total = 0.0
    for equation in jaxpr.eqns:
        turns = equation.params["length"] if equation.primitive.name == "scan" else 1
        total += turns * sum(map(_further_turns, core.jaxprs_in_params(equation.params)))
        if turns > 1 and _PRODUCTS & {*operations([equation])}:
            total += (turns - 1) * _counted(equation.params["jaxpr"])
    return total
