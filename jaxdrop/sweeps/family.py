"""A family: the points that differ only in traced values, and so share a compiled program."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Collection
from typing import Any

import jax

from jaxdrop import limits
from jaxdrop.data.dataset import Dataset, with_train_size
from jaxdrop.errors import InputError
from jaxdrop.noise import checked
from jaxdrop.results.manifest import Point, identity
from jaxdrop.sweeps.points import RESERVED, traced_values
from jaxdrop.training.dense import draw_masks
from jaxdrop.training.recipe import Recipe, init_state, steps_per_epoch

Build = Callable[..., Recipe]


def ignored_by(build: Build) -> set[str]:
    """The reserved settings that `build` does not name, and so does not get."""
    return set(RESERVED) - set(inspect.signature(build).parameters)


def family_key(point: Point, static: Collection[str], ignored: Collection[str]) -> str:
    blanks = jax.tree.map(lambda _: "traced", traced_values(point, static))
    return identity({**point, **blanks, **({"arm": None} if "arm" in ignored else {})})


def nbytes(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


class Family:
    """Traces `build` once, with no arrays allocated, to check it and to learn a run's size."""

    def __init__(
        self, build: Build, point: Point, static: Collection[str], data: Dataset, precision: str
    ) -> None:
        self.epochs: int = point["epochs"]
        self.static = sorted(static)
        self.traced = traced_values(point, static)
        self.data = with_train_size(data, point.get("train_size"))
        self._build, self._precision = build, precision
        self._settings = {k: v for k, v in point.items() if k not in ignored_by(build)}
        try:
            inspect.signature(build).bind(data, **self._settings)
        except TypeError as error:
            raise InputError(
                f"build cannot take the point {self._settings}: {error}. Give it one argument "
                "for the data, and one for each setting."
            ) from error

        def start(data: Dataset, traced: Point) -> Any:
            recipe = self.recipe(data, traced)
            examples, size = len(data.train.x), recipe.batch_size
            self.steps_per_epoch = steps_per_epoch(examples, size)
            state = init_state(jax.random.key(0), recipe)
            noise = recipe.noise_at(state.step)
            masks = noise and checked(noise.mean(recipe.model.sites), recipe.model.sites, 1)
            draw_masks(state, recipe, examples if size == "full" else min(size, examples))
            return state, recipe.model.apply(state.params, data.train.x[:1], masks)

        try:
            self.state, logits = jax.eval_shape(start, self.data, self.traced)
        except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
            raise InputError(
                f"build needs a plain number where it got a traced one ({', '.join(self.traced)} "
                "are traced). Name that setting in sweep(..., static=[...])."
            ) from error
        if logits.ndim == 2 and logits.shape[1] < data.num_classes:
            raise InputError(
                f"The model has {logits.shape[1]} outputs for {data.num_classes} classes. "
                "Size it with data.num_classes."
            )
        self.steps = self.epochs * self.steps_per_epoch
        limits.check(self.steps, limits.STEPS, "steps in a run", "Train for fewer epochs.")
        self.weight_bytes = nbytes(self.state.params)
        self.prediction_bytes = nbytes(logits) * (len(data.test.x) if data.test else 0)

    def recipe(self, data: Dataset, traced: Point) -> Recipe:
        recipe = self._build(data, **(self._settings | traced))
        if not isinstance(recipe, Recipe):
            raise InputError(f"build returned a {type(recipe).__name__}. Return a jaxdrop.Recipe.")
        if recipe.precision not in ("float32", self._precision):
            raise InputError(
                f"build asks for {recipe.precision}, but the precision holds for a whole sweep. "
                f'Pass it as sweep(..., precision="{recipe.precision}").'
            )
        return dataclasses.replace(recipe, precision=self._precision)

    @property
    def epoch_cost(self) -> float:
        """A run's work in an epoch, roughly and in no unit: it weights the progress bar."""
        examples = len(self.data.train.x) + 30 * self.steps_per_epoch
        return float(examples * (self.weight_bytes + 40_000))
