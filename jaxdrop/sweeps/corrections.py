"""Recipes that an earlier version trained or scored wrongly. Those runs never meet new ones."""

import contextlib

import jax
import optax

from jaxdrop.core import trees
from jaxdrop.core.model import Params
from jaxdrop.data.dataset import Dataset
from jaxdrop.flax.adapter import FlaxForward
from jaxdrop.store.points import Point
from jaxdrop.sweeps.signature import trace
from jaxdrop.sweeps.spec import Spec
from jaxdrop.sweeps.trace import Family
from jaxdrop.training.optimizer import is_schedule_free
from jaxdrop.training.step import Recipe


def corrected_since(format_version: int, spec: Spec, family: Family) -> list[str]:
    """What was wrong with the family's runs in a folder of that format."""
    causes: dict[str, object] = {}

    def look(data: Dataset, traced: Point) -> None:
        recipe, state = family.recipe(data, traced), family.carry.state
        passes = recipe.model.forward, getattr(recipe.model.apply, "__self__", None)
        flax = next((found for found in passes if isinstance(found, FlaxForward)), None)
        inexact = recipe.precision == "bfloat16" or data.preprocessing.center
        causes.update(
            {
                "the model's own Dropout was switched off": flax and flax.drops,
                "a Mask within a scan or jit was shared or ignored": flax and flax.nests_sites,
                "ids were rounded": recipe.model.integer_inputs and inexact,
                "each epoch was scored with the next step's noise": callable(recipe.noise),
                "a schedule-free rule was scored at its training weights": is_schedule_free(
                    state.opt_state
                ),
                "biases with two axes were decayed or bounded": _spares_biases(
                    recipe, state.params
                ),
            }
        )

    if format_version == 1:
        jax.eval_shape(look, spec.splits.shapes(family.point.get("train_size")), family.traced)
    return [cause for cause, holds in causes.items() if holds]


def _spares_biases(recipe: Recipe, params: Params) -> bool:
    """Whether the rule would treat some leaves otherwise if they were not named bias or scale."""
    if all(trees.is_kernel(name, w) or w.ndim < 2 for name, w in trees.flatten(params).items()):
        return False

    def renamed(tree: Params) -> Params:
        if not isinstance(tree, dict):
            return tree
        return {f"{k} " if k in ("bias", "scale") else k: renamed(v) for k, v in tree.items()}

    def update(params: Params) -> object:
        rule = optax.with_extra_args_support(recipe.optimizer)
        return rule.update(params, rule.init(params), params, active=True)

    with contextlib.suppress(ValueError, KeyError):  # A rule that is tied to the tree's names.
        return trace(update, params).signature != trace(update, renamed(params)).signature
    return True
