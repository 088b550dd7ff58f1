"""Catching a loss or metric that compares each example's output with every example's target.

`outputs - targets`, for shapes `[n, 1]` and `[n]`, is `[n, n]`. Its mean looks like a loss, and
trains a model to answer with a constant. The shape may be gone by the time that the function
returns, so it is sought in the traced program.
"""

import contextlib
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxdrop.core.jaxprs import operations
from jaxdrop.core.model import Tree
from jaxdrop.errors import InputError

Sources = frozenset[str]  # Which of "outputs" and "targets" a value is computed from.


def refuse_crossed_examples(
    function: Callable, outputs: jax.Array, targets: Tree, name: str
) -> None:
    if (examples := len(outputs)) < 2:
        return
    leaves = jax.tree.leaves(targets)
    sources = [frozenset({"outputs"}), *[frozenset({"targets"})] * len(leaves)]
    with contextlib.suppress(jax.errors.JAXTypeError, jax.errors.JAXIndexError):  # Not traceable.
        if _crosses(jax.make_jaxpr(function)(outputs, targets).jaxpr, sources, examples):
            raise InputError(
                f"{name} broadcasts to [{examples}, {examples}], so each example's output meets "
                f"every example's target. The targets have shape {jnp.shape(leaves[0])}, and one "
                "column of outputs is [batch, 1]. Use outputs[:, 0]."
            )


def _crosses(jaxpr: Tree, given: Sequence[Sources], examples: int) -> bool:
    sources = dict(zip(jaxpr.invars, given, strict=True))

    def example_axes(variable: Tree) -> int:
        return getattr(variable.aval, "shape", ()).count(examples)

    for equation in jaxpr.eqns:
        operands = [
            sources.get(v, frozenset()) if isinstance(v, core.Var) else frozenset()
            for v in equation.invars
        ]
        sources.update(dict.fromkeys(equation.outvars, frozenset().union(*operands)))
        inner = list(core.jaxprs_in_params(equation.params))
        if any(len(j.invars) == len(operands) and _crosses(j, operands, examples) for j in inner):
            return True
        meets = {"outputs"} in operands and {"targets"} in operands
        # A matrix product of outputs and targets, as in a contrastive loss, is no slip.
        if meets and "dot_general" not in operations([equation]):
            before = max(map(example_axes, equation.invars))
            if max(map(example_axes, equation.outvars), default=0) > max(before, 1):
                return True
    return False
