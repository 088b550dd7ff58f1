"""The standard methods that are tricks. Each is written as a user's would be, with public names."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import jaxdrop as jd


def input_noise(recipe: jd.Recipe, *, sd: Any = jd.between(0.005, 1, scale="log")) -> jd.Recipe:
    """`x <- x + sd * n` in training, for a fresh standard normal `n`."""
    if recipe.model.integer_inputs:
        raise jd.NoMeaning("input_noise cannot work here: the model takes ids. Leave it out.")

    def transform(key: jax.Array, batch: tuple) -> tuple:
        x, targets = batch
        return x + sd * jax.random.normal(key, x.shape), targets

    return dataclasses.replace(recipe, transform=transform)


class Average(NamedTuple):
    moving: optax.OptState
    averaged: optax.Params


def weight_averaging(
    recipe: jd.Recipe, *, average_decay: Any = jd.between(0.5, 0.999, scale="log1m")
) -> jd.Recipe:
    """`a <- d * a + (1 - d) * w` after each step, from zero. `a / (1 - d**t)` is what is scored.

    That is `optax.ema`, on the weights in place of the updates.
    """
    ema = optax.ema(average_decay)

    def update(updates: optax.Updates, state: Average, params: optax.Params) -> tuple:
        averaged, moving = ema.update(optax.apply_updates(params, updates), state.moving)
        return updates, Average(moving, averaged)

    averaging = optax.GradientTransformation(lambda w: Average(ema.init(w), w), update)
    return dataclasses.replace(
        recipe,
        optimizer=optax.chain(recipe.optimizer, averaging),
        scored_params=lambda state: optax.tree.get(state.opt_state, "averaged"),
    )


def sam(recipe: jd.Recipe, *, radius: Any = jd.between(0.005, 0.5, scale="log")) -> jd.Recipe:
    """Sharpness-aware minimisation (Foret et al. 2021): the gradient at `w + radius * g / |g|`.

    As in the authors' code, BatchNorm keeps the statistics of the pass at `w`.
    """

    def gradient(grad: Callable, params: optax.Params) -> tuple:
        uphill, aux = recipe.gradient(grad, params)
        step = radius / (optax.tree.norm(uphill) + 1e-12)
        grads, _ = recipe.gradient(grad, optax.tree.add_scale(params, step, uphill))
        return grads, aux

    return dataclasses.replace(recipe, gradient=gradient)


def rdrop(recipe: jd.Recipe, *, consistency: Any = jd.between(0.02, 20, scale="log")) -> jd.Recipe:
    """R-Drop (Liang et al. 2021): two passes' mean loss, plus `consistency` times their mean KL.

    For outputs `a` and `b` with probabilities `p` and `q`, the two divergences add up to
    `(p - q) @ (a - b)`. The loss's slope is `p` less the target, so its slopes give `p - q` on
    every task. For numbers, the penalty is `(a - b)**2 / 2`.
    """

    def objective(forward: Any, loss: Callable, batch: tuple) -> tuple:
        seen = []  # The last outputs that the inner objective scored are those of its pass.

        def noting(outputs: jax.Array, targets: Any) -> jax.Array:
            seen.append(outputs)
            return loss(outputs, targets)

        (first, buffers), a = recipe.objective(forward, noting, batch), seen[-1]
        (second, _), b = recipe.objective(forward, noting, batch), seen[-1]
        slope = jax.grad(lambda outputs: loss(outputs, batch[1]).mean())
        return (first + second + consistency * jnp.vdot(slope(a) - slope(b), a - b)) / 2, buffers

    return dataclasses.replace(recipe, objective=objective)


def muon(
    recipe: jd.Recipe,
    *,
    data: jd.Dataset,
    rate_at: Callable,
    max_norm: Any,
    learning_rate: Any = jd.between(0.0005, 0.5, scale="log"),
    weight_decay: Any = jd.between(0.0001, 3, scale="log"),
) -> jd.Recipe:
    """Muon (Jordan et al. 2024): each hidden kernel steps by its orthogonalised momentum.

    As its authors advise, the output layer, embeddings and biases get AdamW, here at the same rate.
    A convolution's kernel, or attention's, counts as a matrix from its incoming axes to its units.
    """
    matrices = jd.hidden_kernels(recipe.model, data.train.x)

    def as_matrices(params: optax.Params) -> Any:
        def numbers(path: tuple, _: Any) -> Any:
            axes = matrices.get(jax.tree_util.keystr(path, simple=True, separator="/"))
            return axes and optax.contrib.MuonDimensionNumbers(*axes)

        return jax.tree.map_with_path(numbers, params)

    rule = optax.contrib.muon(
        rate_at,
        weight_decay=weight_decay,
        adam_weight_decay=weight_decay,
        muon_weight_dimension_numbers=as_matrices,
    )
    if max_norm is not None:
        rule = optax.chain(rule, jd.max_norm(max_norm))
    return dataclasses.replace(recipe, optimizer=rule)
