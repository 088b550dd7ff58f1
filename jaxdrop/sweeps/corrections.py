"""Recipes that version 0.1 trained or scored wrongly. Those runs are never pooled with new."""

import contextlib
from typing import Any

import jax
import optax

from jaxdrop.core import trees
from jaxdrop.data.dataset import Dataset
from jaxdrop.flax.adapter import FlaxForward
from jaxdrop.store.points import Point
from jaxdrop.sweeps.family import Family
from jaxdrop.sweeps.signature import signature
from jaxdrop.training.step import Recipe


def corrected_since_format_1(family: Family) -> list[str]:
    causes: dict[str, Any] = {}

    def look(data: Dataset, traced: Point) -> None:
        recipe = family.recipe(data, traced)
        passes = recipe.model.forward, getattr(recipe.model.apply, "__self__", None)
        flax = next((own for own in passes if isinstance(own, FlaxForward)), None)
        causes["the model's own Dropout was switched off"] = flax and flax.drops
        causes["a Mask within a scan or jit was shared or ignored"] = flax and flax.nests_sites
        causes["ids were rounded"] = recipe.model.integer_inputs and (
            recipe.precision == "bfloat16" or data.preprocessing.center
        )
        causes["each epoch was scored with the next step's noise"] = callable(recipe.noise)
        causes["a schedule-free rule was scored at its training weights"] = (
            family.scores_other_weights
        )
        causes["biases with two axes were decayed or bounded"] = _spares_biases(recipe, family)

    jax.eval_shape(look, family.data, family.traced)
    return [cause for cause, holds in causes.items() if holds]


def _spares_biases(recipe: Recipe, family: Family) -> bool:
    """Whether the rule would treat some leaves otherwise if they were not named bias or scale."""
    params = family.state.params
    if all(trees.is_kernel(name, w) or w.ndim < 2 for name, w in trees.flatten(params).items()):
        return False

    def renamed(tree: Any) -> Any:
        if not isinstance(tree, dict):
            return tree
        return {f"{k} " if k in ("bias", "scale") else k: renamed(v) for k, v in tree.items()}

    def update(params: Any) -> Any:
        rule = optax.with_extra_args_support(recipe.optimizer)
        return rule.update(params, rule.init(params), params, active=True)

    with contextlib.suppress(ValueError, KeyError):  # A rule that is tied to the tree's names.
        return signature(update, params) != signature(update, renamed(params))
    return True
