"""A family: the points that share a compiled program, and all that tracing `build` shows of them.

Tracing allocates no array. JAX remembers each trace, so `program.py` does not run `build` again.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdrop import limits
from jaxdrop.choices import FIXED_SHAPES
from jaxdrop.core import jaxprs, trees
from jaxdrop.core.metrics import BUILT_IN, as_metrics
from jaxdrop.core.model import Metrics, Tree
from jaxdrop.core.tasks import TASKS, task_of
from jaxdrop.data.dataset import Dataset, reported_targets
from jaxdrop.errors import InputError, NoMeaning, check_choice
from jaxdrop.store.manifest import ERROR, LOSS, MetricInfo
from jaxdrop.store.points import Point, digest
from jaxdrop.store.ranges import ranges_in
from jaxdrop.store.tidy import metric_columns
from jaxdrop.sweeps import cost, devices, recipe_checks, signature
from jaxdrop.sweeps.asked import check_names, traced_values
from jaxdrop.sweeps.one_run import Carry, Given, OneRun, Span
from jaxdrop.sweeps.spec import Spec, settings_for
from jaxdrop.training import evaluation, loop
from jaxdrop.training.data_checks import trace_forward, with_task
from jaxdrop.training.step import Recipe, TrainState, state_from_root, train_step

RecipeFor = Callable[[Dataset, Point], Recipe]


class Bytes(NamedTuple):
    """What one run takes."""

    weights: int
    state: int
    predictions: int
    scores: int
    scored_weights: int
    activations: int
    data: int


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Facts:
    """Plain facts about a recipe, which itself exists only under a trace.

    Attributes:
        outputs: The shape of the model's outputs for one example.
        products: The bytes of each matrix product's result, for one example.
        metrics: Those that the recipe names. `user_metrics` are the ones that are not built in.
        signature: A digest of each part that scores the model.
    """

    batch_size: int
    outputs: jax.ShapeDtypeStruct
    products: list[int]
    metrics: dict[str, MetricInfo]
    user_metrics: list[str]
    probes: list[str]
    signature: dict[str, str]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Family:
    """The points that differ only in traced values.

    Attributes:
        point, static, traced: One of its points, with its compiled-in floats and traced values.
        functions: `start`, `advance` and `score` of `OneRun`, each under `jit`.
        given, carry, span: The shapes of their arguments.
        metrics: Those that are evaluated. With the step's and the probes, they make the `columns`.
        ignored: The traced settings that have no effect.
        step_flops: The arithmetic of one step, if that is known.
        signature: A digest of each part of the recipe.
    """

    key: str
    point: Point
    static: list[str]
    traced: Point
    recipe_for: RecipeFor
    facts: Facts
    functions: Mapping[str, Callable]
    given: Given
    carry: Carry
    span: Span
    metrics: dict[str, MetricInfo]
    step_metrics: list[str]
    ignored: set[str]
    step_flops: float | None
    signature: dict[str, str]
    bytes: Bytes

    @property
    def epochs(self) -> int:
        return self.point["epochs"]

    @property
    def steps_per_epoch(self) -> int:
        return loop.steps_per_epoch(len(self.given.data.train.x), self.facts.batch_size)

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    @property
    def columns(self) -> list[str]:
        return metric_columns(self.metrics, [*self.step_metrics, *self.facts.probes])

    def blank_recipe(self) -> Recipe:
        """For data of ones. Call it under a trace."""
        blank = jax.tree.map(lambda leaf: jnp.ones(leaf.shape, leaf.dtype), self.given.data)
        return self.recipe_for(blank, jax.tree.map(jnp.float32, self.traced))


def family_key(spec: Spec, point: Point, static: Collection[str]) -> str:
    point = spec.representative(point)
    blanks = jax.tree.map(lambda _: "traced", traced_values(point, static))
    arm = settings_for(spec.build, {"arm": point["arm"]}).get("arm")
    return digest(point | blanks | {"arm": arm})


def trace_family(
    spec: Spec, point: Point, static: Collection[str], recorded: Collection[str], checked: set
) -> Family:
    """Traces a point's recipe, and checks it.

    Args:
        recorded: The metrics that the folder has. Built-in ones among them go on.
        checked: The recipes whose randomness has been checked on other data. This adds to it.
    """
    searched, point = ranges_in(point), spec.representative(point)
    recipe_for = _recipe_for(spec, point, recorded)
    kind = spec.build, digest(point | {"epochs": None}), spec.splits.data.task
    try:
        family = _traced(spec, point, sorted(static), recipe_for, is_new=kind not in checked)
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
    checked.add(kind)
    limits.check(family.steps, limits.STEPS, "steps in a run", "Train for fewer epochs.")
    check_names(point, family.columns)
    if twice := set(family.facts.probes) & set(family.step_metrics):
        raise InputError(f"{min(twice)!r} names both a probe and a step's metric. Rename one.")
    available = [*family.metrics, *(() if "rmse" in family.metrics else BUILT_IN)]
    check_choice("metric", spec.metric, dict.fromkeys(available))
    return family


def _recipe_for(spec: Spec, point: Point, recorded: Collection[str]) -> RecipeFor:
    """The user's `build` at this point, with what holds for the whole sweep filled in."""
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
        recipe = with_task(recipe, data)
        return dataclasses.replace(recipe, precision=spec.precision, metrics=metrics)

    return recipe_for


def _traced(
    spec: Spec, point: Point, static: list[str], recipe_for: RecipeFor, is_new: bool
) -> Family:
    traced, data = traced_values(point, static), spec.splits.shapes(point.get("train_size"))
    given = _shapes(Given(np.zeros(2, np.uint32), jax.tree.map(np.float32, traced), data))
    state, facts = jax.eval_shape(functools.partial(_inspect, recipe_for, is_new), given)
    state = _shapes(state)

    def one_step(state: TrainState, given: Given) -> tuple[TrainState, Metrics]:
        recipe = recipe_for(given.data, given.values)
        return train_step(state, recipe, loop.first_batch(recipe, given.data))

    step = jax.jit(one_step).trace(state, given)
    step_metrics = loop.summed_metrics(step.out_info[1])
    run = OneRun(
        recipe_for=recipe_for,
        step_metrics=step_metrics,
        in_blocks=not devices.on_cpu(),
        save_weights=spec.save_weights,
        save_predictions=spec.save_predictions,
    )
    functions = {name: jax.jit(getattr(run, name)) for name in ("start", "advance", "score")}
    start = functions["start"].trace(given)
    carry = _shapes(start.out_info[0])
    span = _shapes(Span(np.int32(0), state.key, np.int32(0), np.float32(0)))
    score = functions["score"].trace(carry, given)
    functions["advance"].trace(carry, given, span)  # So that any fault shows before training.

    metrics, outcome = score.out_info
    training = [signature.of_program(start.jaxpr), signature.of_program(step.jaxpr)]
    return Family(
        key=family_key(spec, point, static),
        point=point,
        static=static,
        traced=traced,
        recipe_for=recipe_for,
        facts=facts,
        functions=functions,
        given=given,
        carry=carry,
        span=span,
        metrics=_described(facts, metrics, data),
        step_metrics=[name for name in step_metrics if name != "loss"],
        ignored=set(traced) - _settings_used(given, [start, step, score]),
        step_flops=cost.flops(step),
        signature=facts.signature | {"model or training": digest(training)},
        bytes=_bytes(facts, state, outcome, data),
    )


def _shapes(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def _inspect(recipe_for: RecipeFor, is_new: bool, given: Given) -> tuple[TrainState, Facts]:
    """Builds a recipe and its first state, and checks them."""
    data, recipe = given.data, recipe_for(given.data, given.values)
    state = state_from_root(given.root, recipe)
    forward = trace_forward(recipe.model, state, data)
    recipe_checks.check_outputs(recipe, forward, data)
    if is_new:
        recipe_checks.refuse_fixed_noise(state, recipe, loop.first_batch(recipe, data))
    outputs, metrics = _shapes(forward.out_avals[0]), as_metrics(recipe.metrics)
    return state, Facts(
        batch_size=loop.batch_size_of(recipe, len(data.train.x)),
        outputs=outputs,
        products=list(jaxprs.product_bytes(forward)),
        metrics={
            name: MetricInfo(higher_is_better=metric.higher_is_better, unit=metric.unit)
            for name, metric in metrics.items()
        },
        user_metrics=[k for k, metric in recipe.metrics.items() if metric is not BUILT_IN.get(k)],
        probes=list(recipe.probes),
        signature=signature.of_scoring(recipe, state, forward, data),
    )


def _settings_used(given: Given, traces: list[jax.stages.Traced]) -> set[str]:
    """In each trace, `given` is the last argument."""
    structure, names = jax.tree.structure(given), set[str]()
    for trace in traces:
        is_used = jaxprs.used_inputs(trace.jaxpr.jaxpr)[-len(jax.tree.leaves(given)) :]
        of_settings = jax.tree.unflatten(structure, is_used).values
        names |= {name for name, flags in of_settings.items() if any(jax.tree.leaves(flags))}
    return names


def _bytes(facts: Facts, state: TrainState, outcome: Tree, data: Dataset) -> Bytes:
    # A step keeps every layer's activations and their gradients, and the loss a copy of the
    # outputs. Evaluation keeps about two layers' at a time, but of a larger block.
    in_training = facts.batch_size * (3 * sum(facts.products) + trees.nbytes(facts.outputs))
    block = min(len(data.train.x), evaluation.block_size(facts.outputs.size))
    in_evaluation = 2 * block * max(facts.products, default=0)
    predicted = jax.eval_shape(task_of(facts.outputs, data.task).predictions, facts.outputs)
    return Bytes(
        weights=trees.nbytes((state.params, state.buffers)),
        state=trees.nbytes(state),
        predictions=trees.nbytes(predicted) * (len(data.test.x) if data.test else 0),
        scores=trees.nbytes(outcome["scores"]),
        scored_weights=trees.nbytes(outcome.get("params")),
        activations=max(in_training, in_evaluation),
        data=trees.nbytes(data),
    )


def _described(facts: Facts, evaluated: Metrics, data: Dataset) -> dict[str, MetricInfo]:
    loss = LOSS | {"unit": ""} if TASKS[data.task].standardised else LOSS
    plain = MetricInfo(higher_is_better=False, unit="")
    described = {"loss": loss, "error": ERROR, "rmse": plain, "perplexity": plain}
    described |= dict.fromkeys(reported_targets(data), described[TASKS[data.task].metric])
    described |= facts.metrics
    return {name: info for name, info in described.items() if f"train_{name}" in evaluated}
