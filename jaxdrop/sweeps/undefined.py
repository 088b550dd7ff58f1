"""Refusing a metric that has no value on a split, as AUC has none where there is one class."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np

from jaxdrop.core.metrics import as_metrics
from jaxdrop.errors import InputError
from jaxdrop.sweeps.spec import Spec
from jaxdrop.sweeps.trace import Family
from jaxdrop.training.evaluation import metric_arguments

_MOST_OUTPUTS = 10**7


def check_metric(spec: Spec, families: Iterable[Family]) -> None:
    """The loss, error and RMSE always have one. Others are tried once for each meaning."""
    part = f"metric {spec.metric}"
    meanings = {
        (f.signature[part], f.signature["error"]): f for f in families if part in f.signature
    }
    for family in meanings.values():
        _try_metric(spec, family)


def _try_metric(spec: Spec, family: Family) -> None:
    """Tries the study's metric on each held-out split's targets.

    One that is undefined for some outputs is not refused: both random outputs and constant ones
    must fail.
    """
    data, shapes = spec.splits.data, spec.splits.shapes(family.point.get("train_size"))

    @jax.jit
    def has_value(outputs: jax.Array, targets: jax.Array) -> jax.Array:
        blank = jax.tree.map(lambda leaf: jnp.ones(leaf.shape, leaf.dtype), shapes)
        recipe = family.recipe(blank, jax.tree.map(jnp.float32, family.traced))
        metric = as_metrics(recipe.metrics)[spec.metric]

        def value(outputs: jax.Array) -> jax.Array:
            return metric(*metric_arguments(metric, recipe.model, outputs, targets, data))

        return jnp.isfinite(jax.lax.map(value, jnp.stack([outputs, 0 * outputs]))).any()

    rng, shape = np.random.default_rng(0), family.outputs.shape[1:]
    for seed in spec.seeds if spec.splits.by_seed else [1]:
        for split, (_, targets) in spec.splits.for_seed(seed).splits.items():
            small = split != "train" and len(targets) * family.outputs.size <= _MOST_OUTPUTS
            if small and not has_value(rng.normal(size=(len(targets), *shape)), targets):
                where = f"seed {seed}'s {split}" if spec.splits.by_seed else f"the {split}"
                alike = (
                    ", which all have one class" if np.ptp(targets) == 0 and data.classes else ""
                )
                raise InputError(
                    f"{spec.metric} is undefined on {where} split, of {len(targets):,} examples"
                    f"{alike}. Use another metric, such as loss, or give that split more examples "
                    "of each class."
                )
