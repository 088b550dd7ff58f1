"""The compiled program of a chunk: seeds outside, points inside, rows shared among devices."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdrop.core.model import Tree
from jaxdrop.store.chunk import Chunk
from jaxdrop.store.points import Point
from jaxdrop.sweeps import devices
from jaxdrop.sweeps.divergence import until_suspect
from jaxdrop.sweeps.spec import Spec
from jaxdrop.sweeps.trace import DRAWING, Carry, Family, Inputs

ROWS, EVERYWHERE = PartitionSpec(devices.AXIS), PartitionSpec()
_SMALL_MODEL = 256 << 10  # Bytes of weights.
_LIGHT_CHUNK = 1 << 30  # Bytes in all.
_QUICK = {"xla_cpu_opt_preset": "CPU_OPT_PRESET_FAST_COMPILE", "xla_cpu_prefer_vector_width": 512}
_QUICKER = _QUICK | {"xla_backend_optimization_level": 1, "xla_cpu_use_fusion_emitters": False}
MOST_PROGRAMS = 16  # That stay compiled, so that memory does not grow with their number.
_KEPT = 5 * MOST_PROGRAMS  # Their functions.
# By all that they depend on, so that new data of the same shape compiles nothing.
_COMPILED: dict[tuple, Future] = {}
# Functions of one name compile in turn, so that the second of two equal ones hits JAX's cache.
_COMPILERS: dict[str, ThreadPoolExecutor] = collections.defaultdict(lambda: ThreadPoolExecutor(1))


@dataclasses.dataclass(frozen=True)
class Program:
    """A family's functions, vectorised over chunks of one shape.

    The carry and the traced values are `[height, width, ...]`. Seeds and draws are
    `[height, ...]`, and so is the data if each seed has its own.
    """

    family: Family
    chunk: Chunk
    spec: Spec
    mesh: Mesh
    _ready: dict[str, jax.stages.Compiled] = dataclasses.field(default_factory=dict)

    @property
    def data_spec(self) -> PartitionSpec:
        return ROWS if self.spec.splits.by_seed else EVERYWHERE

    def place(self, tree: Tree, spec: PartitionSpec) -> Tree:
        return jax.device_put(tree, NamedSharding(self.mesh, spec))

    def compiled(self, name: str) -> jax.stages.Compiled:
        if name not in self._ready:
            try:
                with devices.partitioner_for(self.mesh):
                    self._ready[name] = self._compiling(name).result()
            except Exception:
                _COMPILED.pop(self._identity(name), None)
                raise
        return self._ready[name]

    def compile_meanwhile(self) -> list[Future]:
        """Compiles in other threads, while this one goes on tracing.

        Not for a large chunk on a GPU, whose autotuner needs the memory as it compiles.
        """
        is_light = self.chunk.slots * sum(self.family.bytes) <= _LIGHT_CHUNK
        if not (devices.on_cpu() or is_light) or devices.needs_gspmd(self.mesh):
            return []
        return [self._compiling(name) for name in ("train", "evaluate", "start", *DRAWING)]

    def memory(self) -> int:
        """The most bytes that one device needs at a time, by the compiler's own account."""
        return max(memory_needed(self.compiled(name)) for name in self.family.functions)

    def vectorised(self, name: str) -> tuple[Tree, tuple[Carry | None, Inputs]]:
        """The jitted function, and the shapes of its arguments."""
        function, chunk = self.family.functions[name], self.chunk
        carry, inputs = function.arguments
        specs = Inputs(
            seed=ROWS,
            values=ROWS,
            data=self.data_spec,
            key=ROWS,
            step=EVERYWHERE,
            count=EVERYWHERE,
            examples=EVERYWHERE,
            draws=ROWS,
            ceiling=ROWS,
        )

        def over_points(carry: Carry | None, inputs: Inputs) -> Tree:
            """One seed's runs. What they share is left unbatched, and so computed once."""
            if name in DRAWING:  # They share all their draws.
                return function(None, inputs)
            if carry and name == "train":
                inputs = inputs._replace(key=carry.state.key[0])
            shared = jax.tree.map(lambda values: values[0], inputs.values)

            def one_run(carry: Carry | None, varying: Point) -> Tree:
                return function(carry, inputs._replace(values=shared | varying))

            return _map(one_run, chunk.width, carry, {k: inputs.values[k] for k in chunk.varying})

        def over_seeds(carry: Carry | None, inputs: Inputs) -> Tree:
            by_seed = {k: v for k, v in inputs._asdict().items() if getattr(specs, k) == ROWS}

            def one_seed(carry: Carry | None, fields: dict[str, Tree]) -> Tree:
                return over_points(carry, inputs._replace(**fields))

            return _map(one_seed, len(inputs.seed), carry, by_seed)

        shapes = Inputs(*map(self._stacked, inputs, specs))
        shapes = shapes._replace(values=self._stacked(inputs.values, ROWS, chunk.width))
        whole: Callable = over_seeds
        if name == "train":
            whole = until_suspect(over_seeds, self.family.steps_per_epoch)
            shapes = shapes._replace(
                key=None, ceiling=self._stacked(np.float32(0), ROWS, chunk.width)
            )
        whole.__name__ = f"{name}_runs"  # For profiles and JAX's compilation log.
        sharded = jax.shard_map(
            whole, mesh=self.mesh, in_specs=(ROWS, specs), out_specs=ROWS, check_vma=False
        )
        jitted = jax.jit(sharded, donate_argnums=(0,) if name == "train" else ())
        return jitted, (self._stacked(carry, ROWS, chunk.width), shapes)

    def _stacked(self, shapes: Tree, spec: PartitionSpec, *width: int) -> Tree:
        leading = (self.chunk.height, *width) if spec == ROWS else ()
        sharding = NamedSharding(self.mesh, spec)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((*leading, *x.shape), x.dtype, sharding=sharding), shapes
        )

    def _identity(self, name: str) -> tuple:
        layout = self.chunk.height, self.chunk.width, *self.chunk.varying, self.data_spec, self.mesh
        settings = {k: v for k, v in jax.config.values.items() if "partitioner" not in k}
        return (
            name,
            self.family.functions[name].identity,
            layout,
            repr(self._options(name)),
            repr(settings),
        )

    def _compiling(self, name: str) -> Future:
        identity = self._identity(name)
        future = _COMPILED.pop(identity, None) or self._submit(name)
        _COMPILED[identity] = future
        if len(_COMPILED) > _KEPT:
            del _COMPILED[next(iter(_COMPILED))]
        return future

    def _submit(self, name: str) -> Future:
        function, shapes = self.vectorised(name)
        return _COMPILERS[name].submit(function.lower(*shapes).compile, self._options(name))

    def _options(self, name: str) -> dict[str, Any]:
        options = {"xla_gpu_deterministic_ops": True} if self.spec.deterministic else {}
        is_small = self.family.bytes.weights <= _SMALL_MODEL
        is_open = not jax.config.values["jax_disable_most_optimizations"]
        if not (is_small and is_open and self.mesh.devices.flat[0].platform == "cpu"):
            return options
        # A small model's time goes largely to compiling, and only `train` would repay that.
        return options | dict(filter(_is_known, (_QUICK if name == "train" else _QUICKER).items()))


@functools.cache
def _is_known(option: tuple[str, Any]) -> bool:
    """XLA's options come and go with its versions."""
    try:
        jax.jit(lambda: 0).lower().compile(dict([option]))
    except jax.errors.JaxRuntimeError:
        return False
    return True


@functools.lru_cache(_KEPT)
def memory_needed(compiled: jax.stages.Compiled) -> int:
    needs: Tree = compiled.memory_analysis()
    held = needs.argument_size_in_bytes + needs.output_size_in_bytes + needs.temp_size_in_bytes
    return held - needs.alias_size_in_bytes


def _map(function: Callable, size: int, *arguments: Tree) -> Tree:
    """`vmap`, except over a single element: XLA leaves costly transposes around axes of size 1."""
    if size > 1:
        return jax.vmap(function, axis_size=size)(*arguments)
    return jax.tree.map(lambda y: y[None], function(*jax.tree.map(lambda x: x[0], arguments)))
