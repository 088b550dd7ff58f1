"""Recipes that an earlier version trained or scored wrongly. Those runs never meet new ones."""

import contextlib

import jax
import jax.numpy as jnp
import optax

from jaxdrop.core import trees
from jaxdrop.core.checks import is_traced
from jaxdrop.core.metrics import as_metrics, auc, calibration
from jaxdrop.core.model import Params
from jaxdrop.core.updates import max_norm_changed_since_0_2
from jaxdrop.data.dataset import Dataset
from jaxdrop.flax.adapter import FlaxForward
from jaxdrop.flax.jaxprs import with_nested
from jaxdrop.store.manifest import FORMAT_VERSION
from jaxdrop.store.points import Point
from jaxdrop.sweeps.signature import Traced, trace
from jaxdrop.sweeps.spec import Spec
from jaxdrop.sweeps.trace import Family
from jaxdrop.training.optimizer import is_schedule_free
from jaxdrop.training.step import Recipe, TrainState

Causes = dict[str, object]  # Each fault, and whether it holds.


def corrected_since(format_version: int, spec: Spec, family: Family) -> list[str]:
    """What was wrong with the family's runs in a folder of that format."""
    causes: Causes = {}

    def look(data: Dataset, traced: Point) -> None:
        recipe, state = family.recipe(data, traced), family.carry.state
        if format_version < 2:
            causes.update(_since_format_1(recipe, state, data))
        causes.update(_since_format_2(recipe, family, data))

    if format_version < FORMAT_VERSION:
        jax.eval_shape(look, spec.splits.shapes(family.point.get("train_size")), family.traced)
    return [cause for cause, holds in causes.items() if holds]


def _since_format_1(recipe: Recipe, state: TrainState, data: Dataset) -> Causes:
    flax, inexact = _flax_of(recipe), recipe.precision == "bfloat16" or data.preprocessing.center
    schedule_free = is_schedule_free(state.opt_state)
    return {
        "the model's own Dropout was switched off": flax and flax.drops,
        "a Mask within a scan or jit was shared or ignored": flax and flax.nests_sites,
        "ids were rounded": recipe.model.integer_inputs and inexact,
        "each epoch was scored with the next step's noise": callable(recipe.noise),
        "a schedule-free rule was scored at its training weights": schedule_free,
        "biases with two axes were decayed or bounded": _spares_biases(recipe, state.params),
    }


def _since_format_2(recipe: Recipe, family: Family, data: Dataset) -> Causes:
    flax, params = _flax_of(recipe), family.carry.state.params
    of_flax = flax.corrected_since_0_2 if flax else ()
    causes: Causes = {why: recipe.noise or not why.startswith("a keep") for why in of_flax}
    if max_norm_changed_since_0_2(params):
        causes["max-norm or decay took other weights for a unit's"] = _uses_kernels(recipe, params)
    if family.outputs.ndim == 1:
        with jax.ensure_compile_time_eval():
            positive = recipe.model.is_positive(jnp.arange(data.num_classes))
        flags = [] if is_traced(positive) else positive.tolist()
        wrong: dict[object, bool] = {auc: flags[1:2] != [True], calibration: flags != [False, True]}
        scored = any(wrong.get(metric) for metric in as_metrics(recipe.metrics).values())
        causes["AUC and calibration took label 1 for the positive class"] = scored
    return causes


def _flax_of(recipe: Recipe) -> FlaxForward | None:
    passes = recipe.model.forward, getattr(recipe.model.apply, "__self__", None)
    return next((found for found in passes if isinstance(found, FlaxForward)), None)


def _update(recipe: Recipe, params: Params) -> Traced:
    def update(params: Params) -> object:
        rule = optax.with_extra_args_support(recipe.optimizer)
        return rule.update(params, rule.init(params), params, active=True)

    return trace(update, params)


def _uses_kernels(recipe: Recipe, params: Params) -> bool:
    """Whether it sums over some of a weight's axes, as max-norm does, or meets a boxed bias."""
    with contextlib.suppress(TypeError, ValueError):
        sums = [
            e
            for e in with_nested(_update(recipe, params).jaxpr.eqns)
            if e.primitive.name == "reduce_sum"
        ]
        return trees.has_boxed_biases(params) or any(e.outvars[0].aval.ndim for e in sums)
    return True


def _spares_biases(recipe: Recipe, params: Params) -> bool:
    """Whether the rule would treat some leaves otherwise if they were not named bias or scale."""
    if all(trees.is_kernel(name, w) or w.ndim < 2 for name, w in trees.flatten(params).items()):
        return False

    def renamed(tree: Params) -> Params:
        if not isinstance(tree, dict):
            return tree
        return {f"{k} " if k in ("bias", "scale") else k: renamed(v) for k, v in tree.items()}

    with contextlib.suppress(ValueError, KeyError):  # A rule that is tied to the tree's names.
        return _update(recipe, params).signature != _update(recipe, renamed(params)).signature
    return True
