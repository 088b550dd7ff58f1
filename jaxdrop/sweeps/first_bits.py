"""The random bits of small initial weights, drawn by a program that all data sets can share.

Philox compiles slowly, and each data set's weights have shapes of their own. But Philox numbers a
draw's elements row by row, so a small draw of any shape is the start of one long draw by its key.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxdrop.core import streams
from jaxdrop.core.jaxprs import Equation, as_traced, interpret, is_random
from jaxdrop.core.model import Tree
from jaxdrop.sweeps.signature import Traced

_LENGTHS = (2**12, 2**14)  # Of the long draws: the first that serves all the short ones.
_UNKNOWN = object()  # Stands for a value that was not computed.

Rule = Callable[[Equation, list], list]


def long_draws(program: Traced, root: jax.Array) -> list[jax.Array | None]:
    """For each draw in a program, in order: the long one that it starts, or None if it has none.

    The program's first argument is the `root`. Only what makes keys of that alone is run, so a
    draw has no long one if its key needs any other argument.
    """
    keys, sizes = [], []

    def rule(equation: Equation, operands: list) -> list:
        is_known = not any(operand is _UNKNOWN for operand in operands)
        if equation.primitive.name == "random_bits":
            keys.append(operands[0] if is_known and _is_short(equation) else None)
            sizes.append(0 if keys[-1] is None else equation.outvars[0].aval.size)
        elif is_known and not equation.effects and all(map(_may_make_a_key, equation.outvars)):
            return as_traced(equation, operands)
        return [_UNKNOWN] * len(equation.outvars)

    others = [_UNKNOWN] * (len(program.jaxpr.in_avals) - 1)
    interpret(program.jaxpr, [root, *others], _through_calls(rule))
    if not (known := [key for key in keys if key is not None]):
        return keys
    length = next(length for length in _LENGTHS if length >= max(sizes))
    drawn = iter(
        jax.vmap(lambda key: jax.random.bits(key, (length,), jnp.uint32))(jnp.stack(known))
    )
    return [None if key is None else next(drawn) for key in keys]


def run_with(draws: list[jax.Array | None], program: Traced, *arguments: Tree) -> Tree:
    """`program(*arguments)`, with the bits that `long_draws` gave."""
    left = iter(draws)

    def rule(equation: Equation, operands: list) -> list:
        if equation.primitive.name != "random_bits" or (bits := next(left)) is None:
            return as_traced(equation, operands)
        result = equation.outvars[0].aval
        return [bits[: result.size].reshape(result.shape)]

    results = interpret(program.jaxpr, jax.tree.leaves(arguments), _through_calls(rule))
    return jax.tree.unflatten(jax.tree.structure(program.result), results)


def _through_calls(rule: Rule) -> Rule:
    """The rule, also inside the jitted functions that draw, such as `jax.random.normal`."""

    def descending(equation: Equation, operands: list) -> list:
        if equation.primitive.name == "jit" and is_random(equation.params["jaxpr"]):
            return interpret(equation.params["jaxpr"], operands, descending)
        return rule(equation, operands)

    return descending


def _is_short(draw: Equation) -> bool:
    key, bits = draw.invars[0].aval, draw.outvars[0].aval
    is_ours = key.shape == () and key.dtype == jax.random.key_dtype(streams.IMPL)
    is_plain = draw.params.get("num_streams", 1) == 1
    return is_ours and is_plain and bits.dtype == jnp.uint32 and bits.size <= max(_LENGTHS)


def _may_make_a_key(variable: Any) -> bool:
    """Other arrays are left out, since their shapes would tie the program to one data set."""
    value = variable.aval
    is_words = value.size <= 2 and jnp.issubdtype(value.dtype, jnp.integer)
    return is_words or jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
