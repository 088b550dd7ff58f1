"""Between a chunk's runs, one row each on the host, and its padded rectangle on the devices."""

import dataclasses

import jax
import numpy as np

from jaxdrop.store.chunk import Chunk


@dataclasses.dataclass(frozen=True)
class Slots:
    """Which run each slot of the rectangle computes. Padding repeats a neighbour.

    Attributes:
        runs: `[height, width]`, the position of each slot's run.
        index: Each run's row and column.
    """

    runs: np.ndarray
    index: tuple[np.ndarray, ...]

    def spread(self, rows: np.ndarray) -> np.ndarray:
        """`[runs, ...]` as `[height, width, ...]`, with no copy unless there is padding."""
        if len(rows) < self.runs.size:
            return rows[self.runs]
        return rows.reshape(*self.runs.shape, *rows.shape[1:])

    def gather(self, array: jax.Array | np.ndarray) -> np.ndarray:
        """The inverse, for small arrays."""
        return np.asarray(array)[self.index]

    def views(self, array: jax.Array) -> list[np.ndarray]:
        """The inverse, as views of the one copy that the host gets."""
        array = jax.random.key_data(array) if is_key(array) else array
        rows = [row for shard in _shards(array) for row in shard]
        return [rows[i][j] for i, j in zip(*self.index, strict=True)]


def slots_of(chunk: Chunk) -> Slots:
    lengths = np.array([len(points) for _, points in chunk.rows])
    starts = np.cumsum(lengths) - lengths
    row = np.minimum(np.arange(chunk.height), len(lengths) - 1)[:, None]
    runs = starts[row] + np.minimum(np.arange(chunk.width), lengths[row] - 1)
    _, first_slots = np.unique(runs, return_index=True)
    return Slots(runs, np.unravel_index(first_slots, runs.shape))


def _shards(array: jax.Array) -> list[np.ndarray]:
    if array.sharding.num_devices == 1:
        return [np.asarray(array)]
    ordered = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start or 0)
    return [np.asarray(shard.data) for shard in ordered]


def is_key(array: jax.Array | jax.ShapeDtypeStruct) -> bool:
    """Some update rules, such as `optax.add_noise`, keep a key in their state."""
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
