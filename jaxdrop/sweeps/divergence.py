"""Watching for divergence on the device, so that one call can train many epochs."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdrop.core.model import Tree
from jaxdrop.sweeps.trace import Carry, Inputs

DIVERGED_RATIO = 1000


class Reached(NamedTuple):
    """Where a chunk stopped. Each array is `[height, width]`.

    Attributes:
        finite: Whether the sum of a run's weights is finite.
        suspect: Whether it may have diverged, by its weights or by its epoch's mean loss.
    """

    step: Tree
    finite: Tree
    suspect: Tree


def ceiling_for(initial_loss: np.ndarray) -> np.ndarray:
    """The finite loss above which a run has diverged. A user's loss may start at or below zero."""
    with np.errstate(over="ignore"):
        ceiling = DIVERGED_RATIO * np.where(initial_loss > 0, initial_loss, 1 - initial_loss)
    return np.nan_to_num(ceiling.astype(np.float32), nan=-np.inf)


def until_suspect(
    within_epoch: Callable[[Carry, Inputs], Carry], steps_per_epoch: int
) -> Callable[[Carry, Inputs], tuple[Carry, Reached]]:
    """Makes a chunk's training go on over epochs, until one ends with a suspect run.

    `inputs.ceiling` is each run's limit on the loss, or infinity if it is no longer watched.
    """

    def train(carry: Carry, inputs: Inputs) -> tuple[Carry, Reached]:
        stop, nowhere = inputs.step + inputs.count, jnp.zeros(inputs.ceiling.shape, bool)

        def goes_on(so_far: tuple[Carry, Reached]) -> jax.Array:
            return (so_far[1].step < stop) & ~so_far[1].suspect.any()

        def epoch(so_far: tuple[Carry, Reached]) -> tuple[Carry, Reached]:
            carry, (step, _, _) = so_far
            count = jnp.minimum(stop - step, steps_per_epoch - step % steps_per_epoch)
            carry = within_epoch(carry, inputs._replace(step=step, count=count, ceiling=None))
            weights = jax.tree.leaves(carry.state.params)
            sums = (w.sum(tuple(range(2, w.ndim)), jnp.float32) for w in weights)
            finite = jnp.isfinite(sum(sums, jnp.zeros(nowhere.shape, jnp.float32)))
            healthy = finite & (carry.sums["loss"] / steps_per_epoch <= inputs.ceiling)
            return carry, Reached(step + count, finite, ~healthy & (inputs.ceiling < jnp.inf))

        first = Reached(inputs.step, nowhere, nowhere)
        carry, reached = jax.lax.while_loop(goes_on, epoch, (carry, first))
        return carry, reached._replace(step=jnp.full(nowhere.shape, reached.step))

    return train
