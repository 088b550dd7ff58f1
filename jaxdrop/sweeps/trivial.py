"""What a model scores that ignores its inputs. A diverged seed counts for that much.

Trying the study's metric so also shows whether it has a value, which AUC lacks on a single class.
"""

import functools
from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp
import numpy as np

from jaxdrop.core.metrics import as_metrics
from jaxdrop.core.tasks import PADDING, TASKS
from jaxdrop.data.dataset import Dataset, reported_targets
from jaxdrop.errors import InputError
from jaxdrop.sweeps.family import Family
from jaxdrop.sweeps.spec import Spec
from jaxdrop.training.evaluation import metric_arguments

_MOST_OUTPUTS = 10**7


def trivial_scores(spec: Spec, families: Collection[Family]) -> dict[str, dict[str, float]]:
    """As `Manifest.trivial`. A loss or an error that a model defines itself has none."""
    part, found = f"metric {spec.metric}", {}
    own = {k for k in ("loss", "error") if any(f.signature[k] != "default" for f in families)}
    # The metric is tried once for each meaning. Of ours, only AUC may lack a value.
    meanings = {(f.signature.get(part), f.signature["error"]): f for f in families}.values()
    tried = [
        f for f in meanings if part in f.signature and spec.metric in ("auc", *f.facts.user_metrics)
    ]
    metrics = {family: _metric_of(family, spec.metric) for family in tried}
    for seed in spec.seeds if spec.splits.by_seed else [1]:
        data, whose = spec.splits.for_seed(seed), f"seed {seed}'s" if spec.splits.by_seed else "the"
        found[str(seed)] = scores = _built_in_scores(data, own)
        for family, metric in metrics.items():
            scores |= _tried(metric, family, data, spec.metric, whose)
    return found


def _built_in_scores(data: Dataset, own: Collection[str]) -> dict[str, float]:
    task = TASKS[data.task]
    scores: dict[str, float] = {}
    seen = data.preprocessing.own_units(np.asarray(data.train.labels))
    for split in data.splits.keys() - {"train"}:
        tested = data.preprocessing.own_units(np.asarray(data.splits[split].labels))
        guessed = task.guess(seen, tested)
        for name, i in reported_targets(data).items():
            one = TASKS["regression" if task.standardised else "classification"]
            guessed[name] = one.guess(seen[:, i], tested[:, i])[task.metric]
        scores |= {f"{split}_{k}": float(v) for k, v in guessed.items() if k not in own}
    return dict(sorted(scores.items()))


def _metric_of(family: Family, name: str) -> Callable:
    """As a function of a stack of outputs."""

    @jax.jit
    def values(outputs: jax.Array, targets: jax.Array, data: Dataset) -> jax.Array:
        recipe = family.blank_recipe()
        metric = as_metrics(recipe.metrics)[name]
        pair = functools.partial(metric_arguments, metric, recipe.model, targets=targets, data=data)
        return jax.lax.map(lambda outputs: metric(*pair(outputs)), outputs)

    return values


def _tried(
    metric: Callable, family: Family, data: Dataset, name: str, whose: str
) -> dict[str, float]:
    """A guess's value on each held-out split. If random outputs have none either, it is refused."""
    rng, found = np.random.default_rng(0), {}
    units = data.replace(train=None, validation=None, test=None, test_groups=None, columns=())
    fitted = data.preprocessing.replace(encoding=(), origins=(), usual=())
    units = units.replace(preprocessing=fitted)
    for split, (_, targets) in data.splits.items():
        if split == "train" or len(targets) * family.facts.outputs.size > _MOST_OUTPUTS:
            continue
        random = rng.normal(size=(len(targets), *family.facts.outputs.shape[1:]))
        guess = np.broadcast_to(_guessed_outputs(data, random.shape), random.shape)
        of_guess, of_random = metric(jnp.stack([guess, random]), targets, units).tolist()
        if np.isfinite(of_guess):
            found[f"{split}_{name}"] = of_guess
        elif not np.isfinite(of_random):
            alike = ", which all have one class" if np.ptp(targets) == 0 and data.classes else ""
            raise InputError(
                f"{name} is undefined on {whose} {split} split, of {len(targets):,} examples"
                f"{alike}. Use another metric, such as loss, or give that split more examples of "
                "each class."
            )
    return found


def _guessed_outputs(data: Dataset, shape: tuple[int, ...]) -> np.ndarray:
    """The logits of the training rows' frequencies. A standardised mean is 0."""
    labels = np.asarray(data.train.labels)
    if TASKS[data.task].standardised or len(shape) == 1:
        return np.zeros(())
    if len(shape) == labels.ndim:  # Each label has a logit of its own.
        share = np.clip(labels.mean(axis=0), 1e-6, 1 - 1e-6)
        return np.log(share / (1 - share))
    return np.log(np.bincount(labels[labels != PADDING], minlength=shape[-1]).clip(1) / labels.size)
