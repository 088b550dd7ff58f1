"""A family: the points that differ only in traced values, and so share a compiled program."""

import dataclasses
import inspect
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import jax

from jaxdrop import limits
from jaxdrop.core import metrics, streams, trees
from jaxdrop.core.model import Model, is_regression
from jaxdrop.data.dataset import Dataset
from jaxdrop.errors import InputError, check_choice, warn
from jaxdrop.store.manifest import ERROR, LOSS
from jaxdrop.store.points import Point, digest, without
from jaxdrop.store.tidy import metric_columns
from jaxdrop.sweeps.points import RESERVED, check_names, traced_values
from jaxdrop.sweeps.request import Build, Request, versions
from jaxdrop.sweeps.signature import product_bytes, signature
from jaxdrop.training import evaluation, loop
from jaxdrop.training import masks as masking
from jaxdrop.training import optimizer as rules
from jaxdrop.training.state import TrainState
from jaxdrop.training.step import Recipe, state_from_root, train_step


class Bytes(NamedTuple):
    """What one run takes. `shared` is the data, of which a device holds one copy for all."""

    weights: int
    state: int
    predictions: int
    scores: int
    activations: int
    run: int  # On its device, at the least.
    saving: int  # On the host, while it is saved.
    shared: int


def settings_for(build: Build, point: Point) -> Point:
    """The point, less the reserved settings that `build` does not name."""
    ignored = set(RESERVED) - set(inspect.signature(build).parameters)
    return {name: value for name, value in point.items() if name not in ignored}


def family_key(request: Request, point: Point, static: Collection[str]) -> str:
    blanks = jax.tree.map(lambda _: "traced", traced_values(point, static))
    arm = settings_for(request.build, {"arm": point["arm"]}).get("arm")
    return digest(without(request.implied, point | blanks | {"arm": arm}))


class Family:
    """Traces `build`, with no arrays allocated, to check it and to learn what a run is like.

    Attributes:
        point, traced: One of its points, and that point's traced values.
        state, draws: The shapes of a run's state, and of an epoch's `epoch_draws`.
        sums: The names of the step's metrics.
        metrics: Each evaluated metric's direction and unit.
        columns: The names of the series in a run's history.
        signature: A digest of each part of the recipe.
    """

    def __init__(
        self, request: Request, point: Point, static: Collection[str], also: Collection[str] = ()
    ) -> None:
        """`also` names the metrics that its folder has, of which the built-in ones go on."""
        self.request, self.point, self.static = request, point, sorted(static)
        self.key = family_key(request, point, static)
        self.epochs: int = point["epochs"]
        self.traced = traced_values(point, static)
        self.data = request.data_for(point, seed=1)
        self._built_in = {k: v for k, v in metrics.BUILT_IN.items() if k in (request.metric, *also)}
        self._settings = settings_for(request.build, point)
        try:
            inspect.signature(request.build).bind(self.data, **self._settings)
        except TypeError as error:
            raise InputError(
                f"build cannot take the point {self._settings}: {error}. Give it one argument "
                "for the data, and one for each setting."
            ) from error
        try:
            self._study()
        except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
            if not self.traced:
                raise
            raise InputError(
                f"build needs a plain number where it got a traced one ({', '.join(self.traced)} "
                "are traced). Name that setting in sweep(..., static=[...])."
            ) from error
        self.steps = self.epochs * self.steps_per_epoch
        limits.check(self.steps, limits.STEPS, "steps in a run", "Train for fewer epochs.")
        self.columns = metric_columns(self.metrics, self.sums[1:])
        check_names(point, self.columns)
        check_choice("metric", request.metric, self.metrics)

    def recipe(self, data: Dataset, traced: Point) -> Recipe:
        recipe = self.request.build(data, **self._settings | traced)
        precision = self.request.precision
        if not isinstance(recipe, Recipe):
            raise InputError(f"build returned a {type(recipe).__name__}. Return a jaxdrop.Recipe.")
        if recipe.precision not in ("float32", precision):
            raise InputError(
                f"build asks for {recipe.precision}, but the precision holds for a whole sweep. "
                f'Pass it as sweep(..., precision="{recipe.precision}").'
            )
        wanted = self._built_in | dict(recipe.metrics)
        return dataclasses.replace(recipe, precision=precision, metrics=wanted)

    def changed(self, part: str) -> InputError:
        """The refusal of a folder whose runs of this family were made by another `build`."""
        remedy = "Use another workdir, or for a changed model file, another name and arm."
        if self.request.command is None:
            remedy = (
                "Use another workdir. Changing build_version whenever build changes has that "
                "noticed across upgrades too."
            )
        return InputError(
            f"The folder's runs of arm {self.point['arm']!r} had another {part} than these would "
            f"have, so they cannot be compared. {remedy}"
        )

    @property
    def step_cost(self) -> float:
        """A run's work in a step, roughly and in no unit: it weights the progress bar."""
        examples = len(self.data.train.x) / self.steps_per_epoch + 30
        return examples * (self.bytes.weights + 40_000)

    @property
    def scores_other_weights(self) -> bool:
        return rules.is_schedule_free(self.state.opt_state)

    def _study(self) -> None:
        def start(data: Dataset, traced: Point) -> tuple[Recipe, TrainState]:
            recipe = self.recipe(data, traced)
            return recipe, state_from_root(streams.root(jax.random.key(0)), recipe)

        def facts(data: Dataset, traced: Point) -> tuple:
            """What is plain about the recipe leaves the trace as a `_Static`."""
            recipe, state = start(data, traced)
            loop.warn_of_altered_ids(recipe, data)
            one_pass, outputs = jax.make_jaxpr(
                lambda: _one_pass(recipe.model, state, data.train.x[:1]), return_shape=True
            )()
            _check_outputs(outputs, data)
            result = evaluation.evaluate_splits(state, recipe, data)
            known = {
                "batch_size": recipe.batch_size,
                "sums": loop.step_metrics(state, recipe, data.train),
                "products": list(product_bytes(one_pass.jaxpr)),
                "signatures": signatures(recipe, state, data),
                "metrics": _described(recipe, "train_error" in result.metrics, data),
            }
            return state, result, loop.epoch_draws(state, recipe, len(data.train.x)), _Static(known)

        def one_step(data: Dataset, traced: Point) -> Any:
            recipe, state = start(data, traced)
            state = train_step(state, recipe, jax.tree.map(lambda a: a[:size], data.train))[0]
            return state, masking.mean(recipe.model, recipe.noise_at(state.step), state.params)

        self.state, result, self.draws, static = jax.eval_shape(facts, self.data, self.traced)
        known, examples = static.value, len(self.data.train.x)
        self.sums, self.metrics = known["sums"], known["metrics"]
        self.steps_per_epoch = loop.steps_per_epoch(examples, known["batch_size"])
        size = examples if self.steps_per_epoch == 1 else known["batch_size"]
        self.signature = {"libraries": libraries(), **known["signatures"]}
        self.signature["model or training"] = signature(one_step, self.data, self.traced)

        # A step keeps every layer's activations and their gradients. Evaluation keeps about two
        # layers' at a time, but of a larger block.
        products, block = known["products"], min(examples, evaluation.BLOCK)
        activations = max(3 * size * sum(products), 2 * block * max(products, default=0))
        weights = trees.nbytes((self.state.params, self.state.buffers))
        state = trees.nbytes(self.state)
        predictions, data = trees.nbytes(result.predictions), trees.nbytes(self.data)
        best = bool(self.request.best_by) * (weights + predictions)
        self.bytes = Bytes(
            weights=weights,
            state=state,
            predictions=predictions,
            scores=trees.nbytes(result.scores),
            activations=activations,
            run=state + weights + predictions + data * bool(self.data.folds),
            saving=math.ceil(1.5 * state) + predictions + best,
            shared=data * (not self.data.folds),
        )


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Static:
    value: dict[str, Any]


def libraries() -> str:
    """Other versions trace the same code differently."""
    return digest({name: versions()[name] for name in ("jaxdrop", "jax", "flax", "optax")})


def signatures(recipe: Recipe, state: TrainState, data: Dataset) -> dict[str, str]:
    """Of the parts that evaluation uses."""
    x, targets = data.train.x[:2], data.train.labels[:2]
    outputs = jax.eval_shape(lambda x: _one_pass(recipe.model, state, x), x)
    found = {
        "model": signature(lambda *a: _one_pass(recipe.model, *a), state.replace(opt_state=()), x)
    }
    for name, metric in metrics.as_metrics(recipe.metrics).items():
        found[f"metric {name}"] = signature(metric.__call__, outputs, targets)
    return found


def _one_pass(model: Model, state: TrainState, x: jax.Array) -> jax.Array:
    key = jax.random.key(0)
    return model.forward(state.params, state.buffers, x, masks=None, key=key, train=False)[0]


def _check_outputs(outputs: Any, data: Dataset) -> None:
    too_few = outputs.ndim == 2 and outputs.shape[1] < data.num_classes
    if too_few or not (data.classes or is_regression(outputs)):
        task = f"{data.num_classes} classes" if data.classes else "a regression"
        raise InputError(
            f"The model has {math.prod(outputs.shape)} outputs for {task}. Size it with "
            "data.num_classes, and return [batch, outputs]."
        )
    if outputs.ndim == 2 and outputs.shape[1] > data.num_classes:
        warn(
            f"The model has {outputs.shape[1]} outputs for {data.num_classes} classes. Size it "
            "with data.num_classes."
        )


def _described(recipe: Recipe, has_error: bool, data: Dataset) -> dict[str, dict[str, Any]]:
    own = ({} if has_error else {"rmse": metrics.RMSE}) | metrics.as_metrics(recipe.metrics)
    found = {"loss": LOSS if data.classes else LOSS | {"unit": ""}}
    found |= {"error": ERROR} if has_error else {}
    return found | {name: {k: getattr(metric, k) for k in LOSS} for name, metric in own.items()}
