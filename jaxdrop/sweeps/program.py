"""The compiled program of a chunk: seeds outside, points inside, rows shared among devices."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxdrop import draws
from jaxdrop.data.dataset import Dataset
from jaxdrop.results.manifest import Chunk, Point
from jaxdrop.sweeps.devices import mesh_for, partitioner_for
from jaxdrop.sweeps.family import Family
from jaxdrop.training.evaluation import evaluate_splits
from jaxdrop.training.loop import no_sums, take_steps
from jaxdrop.training.recipe import state_from_root
from jaxdrop.training.state import Metrics, TrainState

Carry = tuple[TrainState, Metrics]  # A run's state, and its sums over the current epoch.
ROWS, EVERYWHERE = PartitionSpec("run"), PartitionSpec()


class Program:
    """Three functions of `(carry, seeds, values, common)`, each compiled once for one layout.

    Carries and traced values are `[height, width, ...]`, and seeds are `[height]`. The key and
    the step are not batched along a row, so its runs gather one batch and draw one set of bits.
    """

    def __init__(self, family: Family, layout: Chunk, *, deterministic: bool = False) -> None:
        self.family, self._layout = family, layout
        self.mesh = mesh_for(layout.height)
        self._options = {"xla_gpu_deterministic_ops": True} if deterministic else None
        self._compiled: dict[str, Any] = {}

        def start_runs(_: None, key: jax.Array, values: Point, data: Dataset) -> Carry:
            return state_from_root(key, family.recipe(data, values)), no_sums()

        def train_runs(carry: Carry, key: jax.Array, values: Point, common: tuple) -> Any:
            data, step, count = common
            start = step % family.steps_per_epoch
            state = carry[0].replace(key=key, step=step)
            sums = jax.tree.map(lambda total: jnp.where(start == 0, 0, total), carry[1])
            recipe = family.recipe(data, values)
            state, sums = take_steps(state, sums, recipe, data.train, start, start + count)
            finite = jnp.stack([jnp.isfinite(w).all() for w in jax.tree.leaves(state.params)])
            return (state, sums), finite.all()

        def evaluate_runs(carry: Carry, _: jax.Array, values: Point, data: Dataset) -> Any:
            return evaluate_splits(carry[0], family.recipe(data, values), data)

        shape = (layout.height, layout.width)
        carry = self._specs((family.state, jax.eval_shape(no_sums)), shape, ROWS)
        seeds = self._specs(np.uint32(0), shape[:1], ROWS)
        values = self._specs(jax.tree.map(np.float32, family.traced), shape, ROWS)
        data, count = (self._specs(x, (), EVERYWHERE) for x in (family.data, np.int32(0)))
        self.functions = {
            "start": (self._spread(start_runs), (None, seeds, values, data)),
            "train": (self._spread(train_runs, 0), (carry, seeds, values, (data, count, count))),
            "evaluate": (self._spread(evaluate_runs), (carry, seeds, values, data)),
        }

    def __call__(self, name: str, *arguments: Any) -> Any:
        return self._compile(name)(*arguments)

    def memory(self) -> int:
        """The most bytes that one device needs at a time, by the compiler's own account."""
        needs = [self._compile(name).memory_analysis() for name in ("train", "evaluate")]
        return max(
            n.argument_size_in_bytes
            + n.output_size_in_bytes
            + n.temp_size_in_bytes
            - n.alias_size_in_bytes
            for n in needs
        )

    def place(self, tree: Any, spec: PartitionSpec) -> Any:
        return jax.device_put(tree, NamedSharding(self.mesh, spec))

    def _compile(self, name: str) -> Any:
        if name not in self._compiled:
            function, specs = self.functions[name]
            with partitioner_for(self.mesh):
                self._compiled[name] = function.lower(*specs).compile(self._options)
        return self._compiled[name]

    def _specs(self, tree: Any, leading: tuple[int, ...], spec: PartitionSpec) -> Any:
        sharding = NamedSharding(self.mesh, spec)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((*leading, *x.shape), x.dtype, sharding=sharding), tree
        )

    def _spread(self, one_run: Callable, *donated: int) -> Any:
        def row(carry: Any, seed: jax.Array, values: Point, common: Any) -> Any:
            own = {name: values[name] for name in self._layout.varying}
            shared = jax.tree.map(lambda v: v[0], values)
            key = draws.seed_root(seed) if carry is None else carry[0].key[0]
            return _map(
                lambda carry, own: one_run(carry, key, shared | own, common),
                self._layout.width,
                (carry, own),
            )

        def rows(carry: Any, seeds: jax.Array, values: Point, common: Any) -> Any:
            return _map(functools.partial(row, common=common), len(seeds), (carry, seeds, values))

        rows.__name__ = one_run.__name__  # For profiles and JAX's compilation log.
        sharded = jax.shard_map(
            rows,
            mesh=self.mesh,
            in_specs=(ROWS, ROWS, ROWS, EVERYWHERE),
            out_specs=ROWS,
            check_vma=False,
        )
        return jax.jit(sharded, donate_argnums=donated)


def _map(function: Callable, size: int, arguments: tuple) -> Any:
    """`vmap`, except over a single element: XLA leaves costly transposes around axes of size 1."""
    if size > 1:
        return jax.vmap(function, axis_size=size)(*arguments)
    return jax.tree.map(lambda y: y[None], function(*jax.tree.map(lambda x: x[0], arguments)))
