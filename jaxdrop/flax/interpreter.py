"""Running a module's traced pass with some operations replaced. That puts masks at its sites."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import Literal, Var

from jaxdrop.core.jaxprs import Equation


def interpret(
    program: Any, arguments: Sequence, rule: Callable[[Equation, list], Sequence]
) -> list:
    """Runs a program, with `rule(equation, operands)` giving each equation's results."""
    jaxpr = getattr(program, "jaxpr", program)
    inputs = [*getattr(program, "consts", ()), *arguments]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(variable: Var | Literal) -> Any:
        return variable.val if isinstance(variable, Literal) else values[variable]

    for equation in jaxpr.eqns:
        results = rule(equation, list(map(read, equation.invars)))
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def as_traced(equation: Equation, operands: Sequence) -> list:
    """The rule that changes nothing."""
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]
