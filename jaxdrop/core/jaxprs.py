"""What a traced program shows about its inputs and outputs."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Jaxpr, Literal, Var, jaxprs_in_params

Equation = Any  # Of a jaxpr. JAX's own annotation gives its variables no shapes.
_REARRANGING = {"reshape", "slice", "squeeze", "transpose", "broadcast_in_dim", "split"}
PRODUCTS = frozenset({"dot_general", "conv_general_dilated"})


def nested(equations: Sequence[Equation]) -> Iterator[Equation]:
    """Each of them, followed by those of the programs nested in it."""
    for equation in equations:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from nested(inner.eqns)


def operations(equations: Sequence[Equation]) -> Iterator[str]:
    return (equation.primitive.name for equation in nested(equations))


def used_inputs(jaxpr: Jaxpr) -> list[bool]:
    """For each of a program's inputs, whether its results can depend on that."""
    needed = set(map(id, jaxpr.outvars))
    for equation in reversed(jaxpr.eqns):
        if not needed.isdisjoint(map(id, equation.outvars)):
            needed.update(map(id, equation.invars))
    return [id(variable) in needed for variable in jaxpr.invars]


def product_bytes(program: Any, turns: int = 1) -> Iterator[int]:
    """The size of the result of each product and convolution in a program."""
    for equation in program.eqns:
        if equation.primitive.name in PRODUCTS:
            result = equation.outvars[0].aval
            yield turns * result.size * result.dtype.itemsize
        for inner in jaxprs_in_params(equation.params):
            yield from product_bytes(inner, turns * equation.params.get("length", 1))


def reads_ids(jaxpr: Any, lookups: Collection[str] = ()) -> bool:
    """Whether it makes integers of its input, or gives that to one of these operations."""
    inputs = {jaxpr.invars[-2]}  # The batch, and what only rearranges it.
    for equation in jaxpr.eqns:
        if any(isinstance(operand, Var) and operand in inputs for operand in equation.invars):
            names, dtype = set(operations([equation])), equation.outvars[0].aval.dtype
            if names.intersection(lookups) or jnp.issubdtype(dtype, jnp.integer):
                return True
            if names <= _REARRANGING:
                inputs.update(equation.outvars)
    return False


def rows_looked_up(jaxpr: Any) -> int | None:
    """The size of the table in which it looks its last argument up unchanged, as `Embed` does."""
    ids = {jaxpr.invars[-1]}
    for equation in jaxpr.eqns:
        if any(isinstance(operand, Var) and operand in ids for operand in equation.invars):
            table, names = equation.invars[0], set(operations([equation]))
            if "gather" in names and "dot_general" not in names and table not in ids:
                return table.aval.shape[0]
            if names <= {"reshape", "round", "convert_element_type", "jit"}:
                ids.update(equation.outvars)
    return None


def is_random(jaxpr: Jaxpr) -> bool:
    return "random_bits" in operations(jaxpr.eqns)


def final_squashing(jaxpr: Jaxpr) -> str | None:
    """The "softmax" or "sigmoid" that makes its first result, if one does."""
    last = _maker(jaxpr, jaxpr.outvars[0])
    if last is None:
        return None
    scope, equation = last
    if equation.primitive.name == "div":
        parts = [_maker(scope, operand) for operand in equation.invars]
        if [part and part[1].primitive.name for part in parts] == ["exp", "reduce_sum"]:
            return "softmax"
    return "sigmoid" if equation.primitive.name == "logistic" else None


def _maker(jaxpr: Jaxpr, variable: Var | Literal) -> tuple[Jaxpr, Equation] | None:
    """The arithmetic that makes a variable, past casts and calls, and the program that has it."""
    for equation in reversed(jaxpr.eqns):
        if not any(variable is result for result in equation.outvars):
            continue
        bodies = list(jaxprs_in_params(equation.params))
        if len(bodies) == 1 and len(bodies[0].outvars) == len(equation.outvars):
            position = [variable is result for result in equation.outvars].index(True)
            return _maker(bodies[0], bodies[0].outvars[position])
        if equation.primitive.name not in (*_REARRANGING, "convert_element_type"):
            return jaxpr, equation
        variable = equation.invars[0]
    return None
