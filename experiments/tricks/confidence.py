"""The confidence penalty (Pereyra et al. 2017): a penalty on the outputs."""

import dataclasses
from collections.abc import Callable

import jax

import jaxdrop as jd


def confidence_penalty(recipe: jd.Recipe, *, beta: float = 0.1) -> jd.Recipe:
    """`loss - beta * H(p)`, for the entropy `H` of each example's prediction."""

    def objective(forward: Callable, loss: Callable, batch: tuple) -> tuple:
        def penalised(logits: jax.Array, targets: jax.Array) -> jax.Array:
            entropy = -(jax.nn.softmax(logits) * jax.nn.log_softmax(logits)).sum(axis=-1)
            return loss(logits, targets) - beta * entropy

        return recipe.objective(forward, penalised, batch)  # type: ignore[arg-type]

    return dataclasses.replace(recipe, objective=objective)
