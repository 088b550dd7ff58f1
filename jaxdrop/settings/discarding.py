"""Refusing a trick that throws away what its arm's settings, or an earlier trick, had made."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any

import jax

from jaxdrop.core.model import Model
from jaxdrop.data.dataset import Dataset
from jaxdrop.errors import InputError, NoMeaning, listed
from jaxdrop.settings import tricks
from jaxdrop.settings.build import KEEPS, before_tricks
from jaxdrop.settings.declarations import SETTINGS
from jaxdrop.settings.methods import stack_of
from jaxdrop.store.points import Point, is_range, spell
from jaxdrop.store.ranges import at_share
from jaxdrop.training.step import Recipe, init_state, scored, train_step

# Each part of a recipe, and the settings that make it.
_MADE_BY = {
    "model": ("model", "hidden", "activation", "batch_norm"),
    "noise": (*KEEPS, "noise", "noise_window", "mask_per"),
    "optimizer": (
        *("optimizer", "learning_rate", "schedule", "momentum", "final_momentum", "momentum_form"),
        *("weight_decay", "max_norm", "update"),
    ),
    "objective": ("label_smoothing", "adversarial", "virtual_adversarial"),
    "transform": ("mixup", "shift"),
    "batch_size": ("batch_size",),
    "gradient": (),
    "scored_params": (),
    "step": (),
}
# An argument that stands for several settings.
_COVERS = {"keep": KEEPS, "rate_at": ("learning_rate", "schedule")}


def check(point: Point, given: Collection[str], data: Dataset) -> None:
    """`given` are the settings that were typed. Any other counts only if it is not the default."""
    makers = {
        part: [n for n in names if _is_set(point, n, given)] for part, names in _MADE_BY.items()
    }
    fixed = {k: v for k, v in at_share(point, 0.5).items() if k != "arm"}

    def look(data: Dataset) -> None:
        recipe, available = before_tricks(data, **fixed)
        for spec in stack_of(point["trick"]):
            taken = {n for name in tricks.arguments_of(spec) for n in _COVERS.get(name, [name])}
            changed = tricks.apply_one(spec, recipe, available)
            replaced = [k for k in _MADE_BY if getattr(changed, k) is not getattr(recipe, k)]
            # A step of one's own may pass any part by. Transforms are composed, unless removed.
            at_risk = {*(_MADE_BY if "step" in replaced else replaced)}
            at_risk -= {"transform"} if changed.transform else set()
            lost = {k: [n for n in makers[k] if n not in taken] for k in _MADE_BY if k in at_risk}
            if lost := {part: names for part, names in lost.items() if names}:
                for part in _uncalled(spec, recipe, available, lost, data):
                    raise _discards(point, spec, part, lost[part])
            for part in replaced:
                makers[part].append(spec)
            recipe = changed

    try:
        jax.eval_shape(look, data)
    except NoMeaning:  # The sweep says so, or skips the arm.
        return


def _is_set(point: Point, name: str, given: Collection[str]) -> bool:
    value = point[name]
    if name in KEEPS:
        return value is not None and any(keep != 1 for keep in jax.tree.leaves(value))
    if name in ("learning_rate", "momentum", "batch_size", "hidden") and name in given:
        return True
    if name in ("learning_rate", "model") or value is None:
        return is_range(value) or (name == "model" and name in given)
    return value != SETTINGS[name].parse(SETTINGS[name].default)


def _uncalled(
    spec: str, recipe: Recipe, available: dict, parts: Collection[str], data: Dataset
) -> list[str]:
    """Those of `recipe`'s parts that no step or evaluation calls once the trick has changed it."""
    called = set()

    def noted(part: str, function: Callable) -> Callable:
        def call(*arguments: Any, **options: Any) -> Any:
            called.add(part)
            return function(*arguments, **options)

        return call

    called_parts = [part for part in parts if part != "batch_size"]
    spies = {k: _spied(getattr(recipe, k), functools.partial(noted, k)) for k in called_parts}
    changed = tricks.apply_one(spec, dataclasses.replace(recipe, **spies), available)
    size = None if changed.batch_size == "full" else changed.batch_size
    state = init_state(jax.random.key(0), changed)
    state, _ = train_step(state, changed, jax.tree.map(lambda x: x[:size], data.train))
    scored(state, changed)
    called |= {"batch_size"} if changed.batch_size == recipe.batch_size else set()
    return [part for part in parts if part not in called]


def _spied(part: Any, noted: Callable[[Callable], Callable]) -> Any:
    """The part, with the function that does its work `noted`."""
    if isinstance(part, Model):
        if getattr(part.forward, "apply", None) is part.apply:  # Then `forward` is made from it.
            return dataclasses.replace(part, apply=noted(part.apply))
        return dataclasses.replace(part, forward=noted(part.forward))
    if hasattr(part, "sample"):
        return dataclasses.replace(part, sample=noted(part.sample))
    if hasattr(part, "update"):
        return part._replace(update=noted(part.update))
    return part and noted(part)


def _discards(point: Point, spec: str, part: str, lost: list[str]) -> InputError:
    settings = ["keep" if name in KEEPS else name for name in lost if name in SETTINGS]
    taken = dict.fromkeys("rate_at" if name == "schedule" else name for name in settings)
    remedy = f", let it take {' and '.join(taken)} with no default," if taken else ""
    lost = [f"{name}={spell(point[name])}" if name in SETTINGS else name for name in lost]
    return InputError(
        f"In arm {point['arm']!r}, {spec} replaces the recipe's {part}, which would discard "
        f"{listed(lost)}. Let it call recipe.{part}{remedy} or take that out of the arm."
    )
