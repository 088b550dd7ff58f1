"""The state of one run."""

import dataclasses
from typing import Any

import jax
from flax import serialization, struct

from jaxdrop.core.model import Buffers, Params

Batch = tuple[Any, Any]  # x [batch, features], targets [batch]
Metrics = dict[str, jax.Array]


class TrainState(struct.PyTreeNode, kw_only=True):
    """All that changes in training, as plain arrays that `flax.serialization` can save.

    Attributes:
        params: The model's weights.
        opt_state: The update rule's state, such as velocities.
        step: The number of steps taken.
        key: The raw words from which every random stream of the run is derived.
        buffers: The model's state that is not trained, such as BatchNorm's statistics.
        lead: Under a schedule-free rule, how far that left `params` from its own iterate. It tells
            its training weights from evaluation weights that were put in their place.
    """

    params: Params
    opt_state: Any
    step: jax.Array
    key: jax.Array
    buffers: Buffers = dataclasses.field(default_factory=dict)
    lead: Any = None


def _restore(like: TrainState, saved: dict[str, Any]) -> TrainState:
    """A state that was saved before a field existed has its default."""
    return like.replace(
        **serialization.from_state_dict(vars(like), {"buffers": {}, "lead": None} | saved)
    )


serialization.register_serialization_state(
    TrainState, lambda state: serialization.to_state_dict(vars(state)), _restore, override=True
)
