"""What a traced program computes, as a digest. It tells when a `build` has changed meaning."""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core

_COSMETIC = ("name", "precision", "inline", "keep_unused", "donated_invars")


def signature(function: Callable, *arguments: Any) -> str:
    """Equal for the same operations on the same constants, whatever the functions are called."""
    digest = hashlib.sha256()
    for part in _parts(jax.make_jaxpr(function)(*arguments)):
        digest.update(part if isinstance(part, bytes) else part.encode())
    return digest.hexdigest()[:12]


def product_bytes(program: Any, turns: int = 1) -> Iterator[int]:
    """The size of the result of each product and convolution in a program."""
    for equation in program.eqns:
        if equation.primitive.name in ("dot_general", "conv_general_dilated"):
            result = equation.outvars[0].aval
            yield turns * result.size * result.dtype.itemsize
        for inner in core.jaxprs_in_params(equation.params):
            yield from product_bytes(inner, turns * equation.params.get("length", 1))


def _parts(program: Any) -> Iterator[str | bytes]:
    jaxpr, numbers = getattr(program, "jaxpr", program), {}  # type: ignore[var-annotated]
    yield from map(_value, getattr(program, "consts", ()))

    def named(variable: Any) -> str | bytes:
        if isinstance(variable, core.Literal):
            return _value(variable.val)
        return f"{numbers.setdefault(variable, len(numbers))}{getattr(variable.aval, 'shape', '')}"

    for equation in jaxpr.eqns:
        yield equation.primitive.name
        yield from map(named, [*equation.invars, *equation.outvars])
        for name, value in sorted(equation.params.items()):
            for leaf in () if name in _COSMETIC else jax.tree.leaves(value, is_leaf=_is_opaque):
                if hasattr(leaf, "eqns"):
                    yield from _parts(leaf)
                elif isinstance(leaf, int | float | str | np.dtype):
                    yield f"{name}={leaf}"
    yield from map(named, jaxpr.outvars)


def _is_opaque(value: Any) -> bool:
    return not isinstance(value, tuple | list)


def _value(constant: Any) -> bytes:
    if isinstance(constant, jax.core.Tracer):
        return b"traced"
    if jax.dtypes.issubdtype(getattr(constant, "dtype", float), jax.dtypes.prng_key):
        constant = jax.random.key_data(constant)
    return np.asarray(constant).tobytes()
