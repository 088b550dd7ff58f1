"""Tracing `build` into the functions of one run. No array is allocated."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdrop import limits
from jaxdrop.choices import FIXED_SHAPES
from jaxdrop.core import streams, trees
from jaxdrop.core.metrics import BUILT_IN, as_metrics
from jaxdrop.core.model import Metrics, Tree
from jaxdrop.core.tasks import TASKS, task_of
from jaxdrop.data.dataset import Dataset, reported_targets
from jaxdrop.errors import InputError, NoMeaning, check_choice, warn
from jaxdrop.store.manifest import ERROR, LOSS, MetricInfo
from jaxdrop.store.points import Point, digest
from jaxdrop.store.ranges import ranges_in
from jaxdrop.store.tidy import metric_columns
from jaxdrop.sweeps import first_bits, signature
from jaxdrop.sweeps.points import check_names, traced_values
from jaxdrop.sweeps.probe import probed_step
from jaxdrop.sweeps.signature import Traced
from jaxdrop.sweeps.spec import Spec, settings_for
from jaxdrop.training import evaluation, loop
from jaxdrop.training.draws import Drawer, Draws, drawer_for
from jaxdrop.training.fit import check_forward, trace_forward, with_task
from jaxdrop.training.probes import probed
from jaxdrop.training.step import Recipe, TrainState, dense_step, state_from_root

_STEPS_DRAWN, _ROWS_DRAWN = 128, 2**16  # At most, at a time.
DRAWING = ("draw_start", "draw")  # These take neither data nor settings, so data sets share them.


class Carry(NamedTuple):
    """What a run hands from one call to the next."""

    state: TrainState
    sums: Metrics  # Of the step's metrics, over the current epoch.


class Inputs(NamedTuple):
    """What a run's functions take beside the carry. Each needs only some of it.

    The key and the step are also in the state. Here they are the same for all runs of a seed, so
    that those gather one batch and draw one set of bits.
    """

    seed: Tree
    values: Tree  # The traced settings.
    data: Tree  # The leaves of the `Dataset`.
    key: Tree = None
    step: Tree = None
    count: Tree = None  # Of the steps to take.
    examples: Tree = None  # In the training split.
    draws: Tree = None  # Random numbers: from `draw_start` for `start`, from `draw` for `train`.
    ceiling: Tree = None  # See `divergence.until_suspect`.


class Bytes(NamedTuple):
    """What one run takes."""

    weights: int
    state: int
    predictions: int
    scores: int
    scored_weights: int
    activations: int
    data: int


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Family:
    """The points that differ only in traced values, and so share a compiled program.

    Attributes:
        point, static, traced: One of its points, with its compiled-in floats and traced values.
        values_of: From a run's settings to its traced values.
        recipe: `(data, traced values) -> Recipe`.
        functions: `draw_start`, `start`, `draw`, `train` and `evaluate`, of a `Carry` and `Inputs`.
        carry, data, outputs: The shapes of those, and of the model's outputs for one example.
        steps_drawn: The steps that one call of `draw` is for. It starts at a multiple of them.
        step: One training step, whose arithmetic is the family's cost.
        metrics: Those that are evaluated. With the step's and the probes, they make the `columns`.
        own_metrics: The names of those that the recipe brings.
        signature: A digest of each part of the recipe.
    """

    key: str
    point: Point
    static: list[str]
    traced: Point
    values_of: Callable[[Point], Point]
    recipe: Callable[[Dataset, Point], Recipe]
    functions: dict[str, Traced]
    carry: Carry
    outputs: jax.ShapeDtypeStruct
    steps_per_epoch: int
    steps_drawn: int
    batch_size: int
    metrics: dict[str, MetricInfo]
    own_metrics: list[str]
    step_metrics: list[str]
    probes: list[str]
    step: Traced
    data: Dataset
    signature: dict[str, str]
    bytes: Bytes

    @property
    def epochs(self) -> int:
        return self.point["epochs"]

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    @functools.cached_property
    def ignored(self) -> set[str]:
        """The traced settings that have no effect."""
        used = [f.used()[1].values for name, f in self.functions.items() if name not in DRAWING]
        return {name for name in self.traced if not any(jax.tree.leaves([u[name] for u in used]))}

    @property
    def columns(self) -> list[str]:
        return metric_columns(self.metrics, [*self.step_metrics, *self.probes])

    def blank_recipe(self) -> Recipe:
        """For data of ones. Call it under a trace."""
        blank = jax.tree.map(lambda leaf: jnp.ones(leaf.shape, leaf.dtype), self.data)
        return self.recipe(blank, jax.tree.map(jnp.float32, self.traced))


def family_key(spec: Spec, point: Point, static: Collection[str]) -> str:
    point = spec.representative(point)
    blanks = jax.tree.map(lambda _: "traced", traced_values(point, static))
    arm = settings_for(spec.build, {"arm": point["arm"]}).get("arm")
    return digest(point | blanks | {"arm": arm})


def trace(spec: Spec, point: Point, static: Collection[str], recorded: Collection[str]) -> Family:
    """Checks the recipe too. Built-in metrics that the folder has `recorded` go on."""
    searched, point = ranges_in(point), spec.representative(point)
    settings = settings_for(spec.build, point)
    try:
        inspect.signature(spec.build).bind(None, **settings)
    except TypeError as error:
        raise InputError(
            f"build cannot take the point {settings}: {error}. Give it one argument for the data, "
            "and one for each setting."
        ) from error
    built_in = {name: BUILT_IN[name] for name in BUILT_IN if name in (spec.metric, *recorded)}

    def recipe_for(data: Dataset, values: Point) -> Recipe:
        recipe = spec.build(data, **settings | values)
        if not isinstance(recipe, Recipe):
            raise InputError(f"build returned a {type(recipe).__name__}. Return a jaxdrop.Recipe.")
        if recipe.precision not in ("float32", spec.precision):
            raise InputError(
                f"build asks for {recipe.precision}, but the precision holds for a whole sweep. "
                f'Pass it as sweep(..., precision="{recipe.precision}").'
            )
        metrics = built_in | dict(recipe.metrics)
        return dataclasses.replace(
            with_task(recipe, data), precision=spec.precision, metrics=metrics
        )

    try:
        family = _trace(spec, point, sorted(static), recipe_for)
    except NoMeaning as error:
        raise NoMeaning(f"In arm {point['arm']!r}, {error}") from error
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        if not (traced := traced_values(point, static)):
            raise
        raise InputError(
            f"build needs a plain number where it got a traced one ({', '.join(traced)} are "
            "traced). Name that setting in sweep(..., static=[...])."
            + (f" {FIXED_SHAPES}" if searched else "")
        ) from error
    limits.check(family.steps, limits.STEPS, "steps in a run", "Train for fewer epochs.")
    check_names(point, family.columns)
    if twice := set(family.probes) & set(family.step_metrics):
        raise InputError(f"{min(twice)!r} names both a probe and a step's metric. Rename one.")
    available = [*family.metrics, *(() if "rmse" in family.metrics else BUILT_IN)]
    check_choice("metric", spec.metric, dict.fromkeys(available))
    return family


def _trace(spec: Spec, point: Point, static: list[str], recipe_for: Callable) -> Family:
    shapes, traced = spec.splits.shapes(point.get("train_size")), traced_values(point, static)
    examples = len(shapes.train.x)
    facts_from_start: list[_Facts] = []  # A recipe exists only under a trace.

    def recipe_and_data(inputs: Inputs) -> tuple[Recipe, Dataset]:
        data = jax.tree.unflatten(jax.tree.structure(shapes), inputs.data)
        return recipe_for(data, inputs.values), data

    def values_of(settings: Point) -> Point:
        spelt_otherwise = any(settings[name] is None for name in traced)  # As keep=1 may be.
        respelt = spec.respell(settings) if spec.respell and spelt_otherwise else settings
        return {name: respelt[name] for name in traced}

    def initialise(root: jax.Array, inputs: Inputs) -> Carry:
        """It is compiled in two parts, `draw_start` and `start`."""
        recipe, data = recipe_and_data(inputs)
        state = state_from_root(root, recipe)
        # A seed's runs share their initial weights.
        state = state.replace(params=jax.tree.map(streams.stored, state.params))
        facts_from_start.append(_inspect(recipe, state, data))
        return Carry(state, loop.zero_sums(state, recipe, data.train))

    inputs = Inputs(np.uint32(0), jax.tree.map(np.float32, traced), jax.tree.leaves(shapes))
    initial = signature.trace(initialise, jax.eval_shape(streams.seed_root, inputs.seed), inputs)
    carry, (facts,) = initial.result, facts_from_start

    def draw_start(_: None, inputs: Inputs) -> Tree:
        root = streams.seed_root(inputs.seed)
        return root, first_bits.long_draws(initial, root)

    def start(_: None, inputs: Inputs) -> Carry:
        root, bits = inputs.draws
        return first_bits.run_with(bits, initial, root, inputs._replace(draws=None))

    functions = {"draw_start": signature.trace(draw_start, None, Inputs(inputs.seed, {}, []))}
    of_start = inputs._replace(draws=functions["draw_start"].result)
    functions["start"] = signature.trace(start, None, of_start)
    steps_per_epoch = loop.steps_per_epoch(examples, facts.recipe.batch_size)

    steps_drawn = min(_STEPS_DRAWN, max(_ROWS_DRAWN // (facts.drawer.batch_size or 1), 1))
    if facts.recipe.step is not dense_step:  # It may change the key that the next epoch draws by.
        steps_drawn = steps_per_epoch

    def draw(_: None, inputs: Inputs) -> Draws:
        steps = inputs.step + jnp.arange(steps_drawn, dtype=jnp.int32)
        return facts.drawer(inputs.key, steps, inputs.examples)

    def train(carry: Carry, inputs: Inputs) -> Carry:
        """Within one epoch."""
        recipe, data = recipe_and_data(inputs)
        state = carry.state.replace(key=inputs.key, step=inputs.step)
        first = inputs.step % steps_per_epoch
        sums = jax.tree.map(lambda total: jnp.where(first == 0, 0, total), carry.sums)
        bounds = first, first + inputs.count, inputs.step % steps_drawn - first
        return Carry(*loop.take_steps(state, sums, recipe, data.train, inputs.draws, *bounds))

    def evaluate(carry: Carry, inputs: Inputs) -> tuple[Metrics, Tree]:
        """The metrics, and what a run that ends here saves beside its state."""
        state, (recipe, data) = carry.state, recipe_and_data(inputs)
        metrics, scores, predictions = evaluation.evaluate_splits(state, recipe, data)
        outcome = {"scores": scores, "predictions": predictions if spec.save_predictions else None}
        scored = evaluation.weights_to_score(state, recipe)
        if spec.save_weights and scored is not state.params:
            outcome["params"] = scored
        return metrics | probed(state, recipe, data), outcome

    batch_size = facts.drawer.batch_size or examples

    def step(carry: Carry, inputs: Inputs) -> Tree:
        recipe, data = recipe_and_data(inputs)
        return probed_step(carry.state, recipe, jax.tree.map(lambda x: x[:batch_size], data.train))

    one_step = signature.trace(step, carry, inputs)
    functions["evaluate"] = signature.trace(evaluate, carry, inputs)
    inputs = inputs._replace(key=carry.state.key, step=np.int32(0), count=np.int32(0))
    of_draws = inputs._replace(values={}, data=[], count=None, examples=np.int32(0))
    functions["draw"] = signature.trace(draw, None, of_draws)
    inputs = inputs._replace(draws=functions["draw"].result)
    functions["train"] = signature.trace(train, carry, inputs)

    metrics, outcome = functions["evaluate"].result
    # A step keeps every layer's activations and their gradients. Evaluation keeps about two
    # layers' at a time, but of a larger block.
    in_training = 3 * batch_size * sum(facts.products)
    block = min(examples, evaluation.block_size(facts.outputs.size))
    in_evaluation = 2 * block * max(facts.products, default=0)
    predicted = jax.eval_shape(task_of(facts.outputs, shapes.task).predictions, facts.outputs)
    training = [f.signature for f in (initial, functions["draw"], functions["train"])]
    return Family(
        key=family_key(spec, point, static),
        point=point,
        static=static,
        traced=traced,
        values_of=values_of,
        recipe=recipe_for,
        functions=functions,
        carry=carry,
        outputs=facts.outputs,
        steps_per_epoch=steps_per_epoch,
        steps_drawn=steps_drawn,
        batch_size=batch_size,
        metrics=_described(facts.recipe, metrics, shapes),
        own_metrics=[k for k, m in facts.recipe.metrics.items() if m is not BUILT_IN.get(k)],
        probes=list(facts.recipe.probes),
        step=one_step,
        data=shapes,
        step_metrics=sorted(set(carry.sums) - {"loss"}, key=lambda k: k != "frozen_fraction"),
        signature=facts.signature | {"model or training": digest(training)},
        bytes=Bytes(
            weights=trees.nbytes((carry.state.params, carry.state.buffers)),
            state=trees.nbytes(carry.state),
            predictions=trees.nbytes(predicted) * (len(shapes.test.x) if shapes.test else 0),
            scores=trees.nbytes(outcome["scores"]),
            scored_weights=trees.nbytes(outcome.get("params")),
            activations=max(in_training, in_evaluation),
            data=trees.nbytes(shapes),
        ),
    )


class _Facts(NamedTuple):
    """Of `recipe`, which was built under a trace, only the plain fields may be used."""

    recipe: Recipe
    signature: dict[str, str]
    products: list[int]  # The bytes of each product's result, for one example.
    outputs: jax.ShapeDtypeStruct
    drawer: Drawer


def _inspect(recipe: Recipe, state: TrainState, data: Dataset) -> _Facts:
    forward = trace_forward(recipe.model, state, data)
    outputs = jax.ShapeDtypeStruct(forward.out_avals[0].shape, forward.out_avals[0].dtype)
    check_forward(recipe, forward, data)
    if outputs.ndim > 1 and outputs.shape[-1] > data.num_classes:
        warn(
            f"The model has {outputs.shape[-1]} outputs for {data.num_classes} classes. Size it "
            "with data.num_classes."
        )
    parts = {"libraries": signature.libraries(), "model": signature.of_program(forward)}
    parts["evaluation"] = signature.of_evaluation(recipe, state)
    parts |= signature.of_scores(recipe, outputs, data)
    products = list(signature.product_bytes(forward))
    return _Facts(recipe, parts, products, outputs, drawer_for(state, recipe, len(data.train.x)))


def _described(recipe: Recipe, evaluated: Metrics, data: Dataset) -> dict[str, MetricInfo]:
    loss = LOSS | {"unit": ""} if TASKS[data.task].standardised else LOSS
    plain = MetricInfo(higher_is_better=False, unit="")
    described = {"loss": loss, "error": ERROR, "rmse": plain, "perplexity": plain}
    described |= dict.fromkeys(reported_targets(data), described[TASKS[data.task].metric])
    described |= {
        name: MetricInfo(higher_is_better=metric.higher_is_better, unit=metric.unit)
        for name, metric in as_metrics(recipe.metrics).items()
    }
    return {name: info for name, info in described.items() if f"train_{name}" in evaluated}
