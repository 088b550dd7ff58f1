"""What a traced program shows about its inputs and outputs, and running one with changes."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var, jaxprs_in_params

Equation = Any  # Of a jaxpr. JAX's own annotation gives its variables no shapes.
_REARRANGING = {"reshape", "slice", "squeeze", "transpose", "broadcast_in_dim", "split"}
_ELEMENTWISE = {"add", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "clamp", "round"}
_ELEMENTWISE |= {"exp", "log", "log1p", "sqrt", "square", "integer_pow", "tanh", "erf_inv"}
_ELEMENTWISE |= {"lt", "le", "gt", "ge", "eq", "ne", "and", "or", "not", "select_n"}
_ELEMENTWISE |= {"convert_element_type", "bitcast_convert_type", "shift_right_logical"}
_ELEMENTWISE |= {"broadcast_in_dim", "random_bits", "jit"}


def nested(equations: Sequence[Equation]) -> Iterator[Equation]:
    """Each of them, followed by those of the programs nested in it."""
    for equation in equations:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from nested(inner.eqns)


def operations(equations: Sequence[Equation]) -> Iterator[str]:
    return (equation.primitive.name for equation in nested(equations))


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


def treats_rows_alone(few: ClosedJaxpr, many: ClosedJaxpr) -> bool:
    """Whether a function, traced on two numbers of rows, surely gives the first rows the same.

    It must do the same in both, and work elementwise on whatever has rows. Random draws count as
    elementwise, since their generator numbers the elements row by row.
    """
    if list(_outline(few)) != list(_outline(many)):
        return False
    rows = few.in_avals[-1].shape[0], many.in_avals[-1].shape[0]

    def has_rows(a: Any, b: Any) -> bool:
        return a.shape[1:] == b.shape[1:] and (*a.shape[:1], *b.shape[:1]) == rows

    for short, long in zip(nested(few.eqns), nested(many.eqns), strict=True):
        pairs = zip([*short.invars, *short.outvars], [*long.invars, *long.outvars], strict=True)
        sized = [has_rows(a.aval, b.aval) for a, b in pairs if a.aval.shape != b.aval.shape]
        if sized and not (all(sized) and short.primitive.name in _ELEMENTWISE):
            return False
    return all(map(has_rows, few.out_avals, many.out_avals))


def _outline(program: Any) -> Iterator[object]:
    """All that a program does, but for its shapes. A constant equals only itself."""
    jaxpr, numbers = getattr(program, "jaxpr", program), dict[Var, int]()

    def named(variable: Any) -> object:
        if isinstance(variable, Literal):
            return np.asarray(variable.val).tobytes()
        return numbers.setdefault(variable, len(numbers)), variable.aval.dtype

    yield from map(id, getattr(program, "consts", ()))
    yield from map(named, [*jaxpr.constvars, *jaxpr.invars])
    for equation in jaxpr.eqns:
        yield equation.primitive, *map(named, [*equation.invars, *equation.outvars])
        for value in (value for name, value in equation.params.items() if name != "shape"):
            yield from _outline(value) if hasattr(value, "eqns") else [value]
    yield from map(named, jaxpr.outvars)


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
