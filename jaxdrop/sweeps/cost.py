"""The arithmetic of a traced program, by the compiler's own count."""

import jax
from jax.extend import core

from jaxdrop.core.jaxprs import operations
from jaxdrop.core.model import Tree


def flops(program: core.ClosedJaxpr) -> float | None:
    """None where there is no CPU backend, which alone counts without compiling."""
    try:
        cpu = jax.devices("cpu")[0]
    except RuntimeError:
        return None
    with jax.default_device(cpu):
        return _counted(program) + _further_turns(program.jaxpr)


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
        if turns > 1 and {"dot_general", "conv_general_dilated"} & {*operations([equation])}:
            total += (turns - 1) * _counted(equation.params["jaxpr"])
    return total
