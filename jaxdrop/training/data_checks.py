"""Whether a recipe fits its data. All is known from shapes, before any training."""

import dataclasses

import jax
from jax.extend.core import ClosedJaxpr

from jaxdrop.core.jaxprs import final_squashing, rows_looked_up
from jaxdrop.core.model import Model, Tree
from jaxdrop.core.tasks import CLASSES, TASKS, check_outputs, default_loss
from jaxdrop.data.dataset import Dataset
from jaxdrop.errors import InputError
from jaxdrop.training.step import Recipe, TrainState


def with_task(recipe: Recipe, data: Dataset) -> Recipe:
    if recipe.task not in (None, data.task):
        raise InputError(
            f"The recipe has task={recipe.task!r}, and the data task={data.task!r}. Leave the "
            "recipe's out, or load the data for that task."
        )
    return dataclasses.replace(recipe, task=data.task)


def check_forward(recipe: Recipe, forward: ClosedJaxpr, data: Dataset) -> None:
    """`forward` is the model's pass over a batch, which is its last argument."""
    task, outputs = TASKS[data.task], forward.out_avals[0].shape[1:]
    # A loss of one's own says what its outputs for one class mean, as logistic regression's does.
    if not (task is CLASSES and recipe.model.loss is not default_loss and len(outputs) != 1):
        check_outputs(task, outputs, data.target_shape, data.num_classes)
    # A regression's output may well be a share.
    takes_logits = recipe.model.loss is default_loss and not task.standardised
    if takes_logits and (squashing := final_squashing(forward.jaxpr)):
        raise InputError(
            f"The model ends in a {squashing}, but its outputs are taken for logits, which the "
            f"loss squashes itself. Remove the {squashing}."
        )
    fitted = data.preprocessing
    if recipe.model.integer_inputs and (fitted.center or fitted.scale in ("unit", "standard")):
        raise InputError(
            "The model takes integer ids, but the data is centred or scaled, which changes them. "
            'Load it with center=False and scale="none" (--nocenter --scale=none).'
        )
    rows = rows_looked_up(forward.jaxpr)
    if rows is not None and rows < data.vocabulary:
        raise InputError(
            f"The inputs have ids up to {data.vocabulary - 1:,}, but the model's embedding has "
            f"{rows:,} rows. Size it with data.vocabulary."
        )


def trace_forward(model: Model, state: TrainState, data: Dataset) -> ClosedJaxpr:
    """Evaluation's pass over one example."""

    def forward(params: Tree, buffers: Tree, x: jax.Array) -> jax.Array:
        return model.forward(params, buffers, x, masks=None, key=jax.random.key(0), train=False)[0]

    return jax.make_jaxpr(forward)(state.params, state.buffers, data.train.x[:1])
