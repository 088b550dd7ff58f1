"""Which uses of randomness in a program get the same key, and so the same draw.

Two values are the same if the same operations made them of the same inputs. That can be read off
the program, without running it.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import Jaxpr, Literal, Var, jaxprs_in_params

from jaxdrop.core.jaxprs import Equation
from jaxdrop.flax import markers

STEP = -1


class Origin(NamedTuple):
    number: int  # Equal for values that are the same.
    changes_with: frozenset[int]  # STEP, and the depths of the scans whose turns change it.


class KeyUse(NamedTuple):
    equation: Equation  # A marker, or a draw.
    origin: Origin | None  # Of its key. A `Mask` has none.


def key_uses(program: Jaxpr) -> list[KeyUse]:
    """In the order in which they run."""
    uses: list[KeyUse] = []
    numbers: dict[Hashable, int] = {}

    def origin(recipe: Hashable, operands: Sequence[Origin] = (), *changes_with: int) -> Origin:
        number = numbers.setdefault((recipe, *(other.number for other in operands)), len(numbers))
        return Origin(number, frozenset(changes_with).union(*(o.changes_with for o in operands)))

    def follow(jaxpr: Jaxpr, inputs: Sequence[Origin], depth: int) -> list[Origin]:
        known = {variable: origin(variable) for variable in jaxpr.constvars}
        known.update(zip(jaxpr.invars, inputs, strict=True))

        def read(variable: Var | Literal) -> Origin:
            if not isinstance(variable, Literal):
                return known[variable]
            return origin((variable.aval, np.asarray(variable.val).tobytes()))

        for equation in jaxpr.eqns:
            results = follow_one(equation, list(map(read, equation.invars)), depth)
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def follow_one(equation: Equation, operands: list[Origin], depth: int) -> list[Origin]:
        kind, bodies = equation.primitive.name, list(jaxprs_in_params(equation.params))
        if equation.primitive is markers.SITE:
            uses.append(KeyUse(equation, operands[1] if operands[1:] else None))
        elif kind == "random_bits":
            uses.append(KeyUse(equation, operands[0]))
        elif kind in (*markers.CALLS, *markers.REMATS):
            return follow(bodies[0], operands, depth)
        elif kind == "scan":
            follow(bodies[0], scan_inputs(equation, bodies[0], operands, depth), depth + 1)
        else:
            for body in bodies:
                follow(body, [origin(object(), operands) for _ in body.invars], depth)
        if equation.effects:  # Such as reading a mutable array, which may hold anything.
            return [origin(object(), (), STEP, *range(depth)) for _ in equation.outvars]
        operation = object() if bodies else (kind, *equation.params.items())
        return [origin((operation, i), operands) for i in range(len(equation.outvars))]

    def scan_inputs(
        scan: Equation, body: Jaxpr, operands: list[Origin], depth: int
    ) -> list[Origin]:
        constant, carried = markers.scan_counts(scan)
        inputs = operands[:constant]
        for i, operand in enumerate(operands[constant:]):
            if i >= carried:
                inputs.append(origin(("scanned", depth), [operand], depth))
            elif body.outvars[i] is body.invars[constant + i]:  # It is only passed along.
                inputs.append(operand)
            else:
                inputs.append(origin(object(), operands, depth))
        return inputs

    follow(program, [origin(variable, (), STEP) for variable in program.invars], 0)
    return uses
