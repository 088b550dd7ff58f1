"""Which kernels are a model's hidden ones. Names cannot tell, so its forward pass is read."""

from typing import NamedTuple

import jax
from jax.extend.core import Literal, jaxprs_in_params

from jaxdrop.core import trees
from jaxdrop.core.jaxprs import PRODUCTS, operations
from jaxdrop.core.model import Model, Tree

Axes = tuple[int, ...]


class _Origin(NamedTuple):
    """Of one array in the pass.

    Attributes:
        weights: The kernels that it is made of, if it does not depend on the examples.
        last: Otherwise, the kernels that the examples were last multiplied by.
    """

    weights: frozenset[str] = frozenset()
    last: frozenset[str] | None = None


def hidden_kernels(model: Model, x: Tree) -> dict[str, tuple[Axes, Axes]]:
    """By path, each kernel that multiplies activations, but for the output layer's.

    Each has its incoming axes and its units' axes. Embeddings are looked up or added, so they are
    not among them. `x` is a batch of examples, of which only the shape matters.

    >>> import jaxdrop as jd
    >>> hidden_kernels(jd.mlp((4, 8, 8, 3)), jax.numpy.ones((2, 4)))
    {'layer_0/kernel': ((0,), (1,)), 'layer_1/kernel': ((0,), (1,))}
    """
    key = jax.random.key(0)
    params, buffers = jax.eval_shape(lambda: (model.init(key), model.init_buffers(key)))

    def outputs(params: Tree, x: Tree, buffers: Tree) -> jax.Array:
        return model.forward(params, buffers, x, masks=None, key=key, train=False)[0]

    jaxpr = jax.make_jaxpr(outputs)(params, x[:1], buffers).jaxpr
    incoming, weights = trees.incoming_axes(params), trees.flatten(params)
    given = [_Origin(frozenset({name} & incoming.keys())) for name in weights]
    given += [_Origin(last=frozenset()), *[_Origin()] * len(jax.tree.leaves(buffers))]
    multiplying: set[str] = set()
    (of_outputs,) = _follow(jaxpr, given, multiplying)
    hidden = multiplying - (of_outputs.last or set())
    return {
        name: (axes, tuple(range(axes[-1] + 1, weights[name].ndim)))
        for name, axes in incoming.items()
        if name in hidden and "embedding" not in trees.layer_and_leaf(name)[1]
    }


def _follow(jaxpr: Tree, given: list[_Origin], multiplying: set[str]) -> list[_Origin]:
    """The origins of a program's results. It adds each kernel in a product to `multiplying`."""
    origins = dict(zip(jaxpr.invars, given, strict=True))

    def of(variable: Tree) -> _Origin:
        return _Origin() if isinstance(variable, Literal) else origins.get(variable, _Origin())

    for equation in jaxpr.eqns:
        operands, bodies = list(map(of, equation.invars)), list(jaxprs_in_params(equation.params))
        shape = len(operands), len(equation.outvars)
        if len(bodies) == 1 and (len(bodies[0].invars), len(bodies[0].outvars)) == shape:
            results = _follow(bodies[0], operands, multiplying)
        else:
            weights = frozenset().union(*(operand.weights for operand in operands))
            lasts = [operand.last for operand in operands if operand.last is not None]
            result = _Origin(last=frozenset().union(*lasts)) if lasts else _Origin(weights)
            if lasts and weights and PRODUCTS & set(operations([equation])):
                multiplying |= weights
                result = _Origin(last=weights)
            results = [result] * len(equation.outvars)
        origins.update(zip(equation.outvars, results, strict=True))
    return list(map(of, jaxpr.outvars))
