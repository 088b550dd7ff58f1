"""The compiled program of a chunk: seeds outside, points inside, rows shared among devices."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxdrop.core import streams
from jaxdrop.data.dataset import Dataset
from jaxdrop.store.chunk import Chunk
from jaxdrop.store.points import Point
from jaxdrop.sweeps import devices
from jaxdrop.sweeps.family import Family
from jaxdrop.training.evaluation import evaluate_splits
from jaxdrop.training.loop import EpochDraws, epoch_draws, take_steps
from jaxdrop.training.optimizer import scored_params
from jaxdrop.training.state import Metrics, TrainState
from jaxdrop.training.step import state_from_root

Carry = tuple[TrainState, Metrics]  # A run's state, and its sums over the current epoch.
ROWS, EVERYWHERE = PartitionSpec("run"), PartitionSpec()
# Functions of one name compile in turn, so that the second of two equal ones hits the cache.
_TURNS: dict[str, threading.Lock] = {}


class Program:
    """Functions of `(carry, seeds, values, data, drawn, span)`, compiled once for one layout.

    All but `train` are often the same for other families, which then find them in the cache.

    Carries and traced values are `[height, width, ...]`, and seeds are `[height]`, as is the data
    if each seed has its fold. The key and the step are not batched along a row, so its runs
    gather one batch and draw one set of bits.
    """

    def __init__(self, family: Family, layout: Chunk, mesh: Any = None) -> None:
        self.family, self._layout = family, layout
        self.mesh = mesh or devices.mesh_for(layout.height)
        self.data_spec = ROWS if family.data.folds else EVERYWHERE
        self._options = (
            {"xla_gpu_deterministic_ops": True} if family.request.deterministic else None
        )
        self._compiled: dict[str, Future] = {}
        zeros = dict.fromkeys(family.sums, np.float32(0))

        def start_runs(_: None, key: jax.Array, values: Point, data: Dataset, *__: None) -> Any:
            # Without their names, so that a rule that only nests them otherwise hits the cache.
            return jax.tree.leaves((state_from_root(key, family.recipe(data, values)), zeros))

        def draw_runs(
            carry: Carry, key: Any, values: Point, data: Dataset, _: Any, span: Any
        ) -> Any:
            state = carry[0].replace(key=key, step=span[0] - span[0] % family.steps_per_epoch)
            return epoch_draws(state, family.recipe(data, values), len(data.train.x))

        def train_runs(
            carry: Carry, key: Any, values: Point, data: Dataset, drawn: EpochDraws, span: Any
        ) -> Carry:
            step, count = span
            start, state = step % family.steps_per_epoch, carry[0].replace(key=key, step=step)
            sums = jax.tree.map(lambda total: jnp.where(start == 0, 0, total), carry[1])
            recipe = family.recipe(data, values)
            return take_steps(state, sums, recipe, data.train, drawn, start, start + count)

        def evaluate_runs(carry: Carry, _: Any, values: Point, data: Dataset, *__: None) -> Any:
            found = evaluate_splits(carry[0], family.recipe(data, values), data)
            outcome: dict[str, Any] = {"scores": found.scores}
            if family.request.save_predictions:
                outcome["predictions"] = found.predictions
            if family.request.save_weights and family.scores_other_weights:
                outcome["params"] = scored_params(carry[0])
            return found.metrics, outcome

        shape = (layout.height, layout.width)
        self.carry = self._specs((family.state, zeros), shape, ROWS)
        inputs = (
            self._specs(np.uint32(0), shape[:1], ROWS),
            self._specs(jax.tree.map(np.float32, family.traced), shape, ROWS),
            self._specs(family.data, shape[:1] if family.data.folds else (), self.data_spec),
        )
        span = self._specs((np.int32(0), np.int32(0)), (), EVERYWHERE)
        drawn = self._specs(family.draws, shape[:1], ROWS)
        self.functions = {
            "train": (self._spread(train_runs, donate=True), (self.carry, *inputs, drawn, span)),
            "start": (self._spread(start_runs), (None, *inputs, None, None)),
            "evaluate": (self._spread(evaluate_runs), (self.carry, *inputs, None, None)),
            "draw": (self._spread(draw_runs, per_row=True), (self.carry, *inputs, None, span)),
        }

    def compiled(self, name: str) -> Any:
        if name not in self._compiled:
            with devices.partitioner_for(self.mesh):
                result = self._lowered(name).compile(self._options)
            self._compiled[name] = Future()
            self._compiled[name].set_result(result)
        return self._compiled[name].result()

    def compile_meanwhile(self) -> None:
        """Compiles in other threads, while this one goes on tracing.

        Not for a GPU, whose autotuner times kernels and allocates memory as it compiles.
        """
        if self._compiled or not devices.on_cpu() or devices.needs_gspmd(self.mesh):
            return

        def compile_in_turn(name: str, lowered: Any) -> Any:
            with _TURNS.setdefault(name, threading.Lock()):
                return lowered.compile(self._options)

        threads = ThreadPoolExecutor()
        for name in self.functions:
            self._compiled[name] = threads.submit(compile_in_turn, name, self._lowered(name))
        threads.shutdown(wait=False)

    def memory(self) -> int:
        """The most bytes that one device needs at a time, by the compiler's own account."""
        return max(memory_needed(self.compiled(name)) for name in self.functions)

    def place(self, tree: Any, spec: PartitionSpec) -> Any:
        return jax.device_put(tree, NamedSharding(self.mesh, spec))

    def _lowered(self, name: str) -> Any:
        function, specs = self.functions[name]
        return function.lower(*specs)

    def _specs(self, tree: Any, leading: tuple[int, ...], spec: PartitionSpec) -> Any:
        sharding = NamedSharding(self.mesh, spec)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((*leading, *x.shape), x.dtype, sharding=sharding), tree
        )

    def _spread(self, one_run: Callable, *, donate: bool = False, per_row: bool = False) -> Any:
        def row(
            carry: Any, seed: Any, values: Point, fold: Any, drawn: Any, data: Any, span: Any
        ) -> Any:
            own = {name: values[name] for name in self._layout.varying}
            shared = jax.tree.map(lambda v: v[0], values)
            key = streams.seed_root(seed) if carry is None else carry[0].key[0]

            def run(carry: Any, own: Point) -> Any:
                return one_run(carry, key, shared | own, fold or data, drawn, span)

            if per_row:
                return run(jax.tree.map(lambda v: v[0], carry), {})
            return _map(run, self._layout.width, (carry, own))

        def rows(
            carry: Any, seeds: Any, values: Point, data: Dataset, drawn: Any, span: Any
        ) -> Any:
            own = carry, seeds, values, data if data.folds else None, drawn
            return _map(functools.partial(row, data=data, span=span), len(seeds), own)

        rows.__name__ = one_run.__name__  # For profiles and JAX's compilation log.
        sharded = jax.shard_map(
            rows,
            mesh=self.mesh,
            in_specs=(ROWS, ROWS, ROWS, self.data_spec, ROWS, EVERYWHERE),
            out_specs=ROWS,
            check_vma=False,
        )
        return jax.jit(sharded, donate_argnums=(0,) * donate)


def memory_needed(compiled: Any) -> int:
    needs = compiled.memory_analysis()
    held = needs.argument_size_in_bytes + needs.output_size_in_bytes + needs.temp_size_in_bytes
    return held - needs.alias_size_in_bytes


def _map(function: Callable, size: int, arguments: tuple) -> Any:
    """`vmap`, except over a single element: XLA leaves costly transposes around axes of size 1."""
    if size > 1:
        return jax.vmap(function, axis_size=size)(*arguments)
    return jax.tree.map(lambda y: y[None], function(*jax.tree.map(lambda x: x[0], arguments)))
