"""The state of one run."""

from typing import Any

import jax
from flax import struct

from jaxdrop.models.model import Params

Batch = tuple[Any, Any]  # x [batch, features], labels [batch]
Metrics = dict[str, jax.Array]


class TrainState(struct.PyTreeNode, kw_only=True):
    """All that changes in training, as plain arrays that `flax.serialization` can save.

    Attributes:
        params: The model's weights.
        opt_state: The update rule's state, such as velocities.
        step: The number of steps taken.
        key: The raw words from which the batch order and the masks are derived.
    """

    params: Params
    opt_state: Any
    step: jax.Array
    key: jax.Array
