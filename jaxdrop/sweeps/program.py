"""A run's three functions, vectorised over a chunk and compiled.

A chunk is a rectangle of runs. Each row has one seed, and each column one point.
"""

import enum
import functools
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

from jaxdrop.core.model import Tree
from jaxdrop.store.chunk import Chunk
from jaxdrop.sweeps import devices
from jaxdrop.sweeps.family import Family
from jaxdrop.sweeps.one_run import Given, Span
from jaxdrop.sweeps.spec import Spec

FUNCTIONS = ("advance", "score", "start")
_SMALL_MODEL = 256 << 10  # Bytes of weights.
# A small model's time goes largely to compiling. These halve that, and train it no slower.
_QUICK_TO_COMPILE = {
    "xla_backend_optimization_level": 1,
    "xla_cpu_opt_preset": "CPU_OPT_PRESET_FAST_COMPILE",
    "xla_cpu_parallel_codegen_split_count": 1,
    "xla_cpu_prefer_vector_width": 512,
}


class Per(enum.IntEnum):
    """Whether an argument is shared, per seed or per run. The number counts its leading axes."""

    CHUNK = 0
    SEED = 1  # [seeds, ...]
    RUN = 2  # [seeds, points, ...]


def vectorised(
    function: Callable, arguments: tuple, points: int, mesh: Mesh, **options: Any
) -> Any:
    """One run's function, for a whole chunk. `arguments` says `Per` what each is given."""
    by_point = jax.tree.map(lambda per: 0 if per is Per.RUN else None, arguments)
    by_seed = jax.tree.map(lambda per: None if per is Per.CHUNK else 0, arguments)
    over_chunk = jax.vmap(jax.vmap(function, by_point, axis_size=points), by_seed)
    if mesh.size > 1:  # Each device takes some of the seeds.
        in_specs, out_specs = jax.tree.map(_partition, (arguments, Per.RUN))
        over_chunk = jax.shard_map(
            over_chunk, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )
    return jax.jit(over_chunk, **options)


class Program:
    """A family's functions, for chunks of one shape. Each is compiled once.

    Attributes:
        given_per, span_per: A `Per` for each field of `Given` and of `Span`.
    """

    def __init__(self, family: Family, chunk: Chunk, spec: Spec, mesh: Mesh | None = None) -> None:
        self.family, self.chunk, self.spec = family, chunk, spec
        self.mesh = mesh or devices.mesh_for(chunk.height)
        # A setting that is equal along each row is given once a seed, so `vmap` shares its work.
        values = {name: Per.RUN if name in chunk.varying else Per.SEED for name in family.traced}
        data = Per.SEED if spec.splits.by_seed else Per.CHUNK
        self.given_per = Given(root=Per.SEED, values=values, data=data)
        self.span_per = Span(step=Per.CHUNK, key=Per.SEED, stop=Per.CHUNK, ceiling=Per.RUN)
        self._compiled: dict[str, Future] = {}

    def compile_in(self, pool: Executor) -> None:
        """Starts to compile in other threads. Tracing needs Python, and so stays in this one."""
        for name in (name for name in FUNCTIONS if name not in self._compiled):
            self._compiled[name] = pool.submit(self.lowered(name).compile, self._options())

    def compiled(self, name: str) -> jax.stages.Compiled:
        if name not in self._compiled:
            with devices.partitioner_for(self.mesh):
                compiled = self.lowered(name).compile(self._options())
            self._compiled[name] = Future()
            self._compiled[name].set_result(compiled)
        return self._compiled[name].result()

    def lowered(self, name: str) -> jax.stages.Lowered:
        function, shapes = self.jitted(name)
        return function.lower(*shapes)

    def jitted(self, name: str) -> tuple[Any, tuple]:
        """One of the functions for a whole chunk, and the shapes of its arguments."""
        family = self.family
        given, carry = (family.given, self.given_per), (family.carry, Per.RUN)
        arguments: list[tuple] = {  # type: ignore[assignment]
            "start": [given],
            "advance": [carry, given, (family.span, self.span_per)],
            "score": [carry, given],
        }[name]
        shapes, pers = zip(*arguments, strict=True)
        donated = (0,) if name == "advance" else ()  # The new state takes the old one's memory.
        function = vectorised(
            family.functions[name], pers, self.chunk.width, self.mesh, donate_argnums=donated
        )
        return function, jax.tree.map(self._stacked, pers, shapes)

    @functools.cached_property
    def memory(self) -> int:
        """The most bytes that one device needs at a time, by the compiler's own account."""
        return max(memory_needed(self.compiled(name)) for name in FUNCTIONS)

    def place(self, tree: Tree, per: Per) -> Tree:
        return jax.device_put(tree, self._sharding(per))

    def _stacked(self, per: Per, shapes: Tree) -> Tree:
        """One run's shapes, with the chunk's axes in front."""
        axes, sharding = (self.chunk.height, self.chunk.width)[:per], self._sharding(per)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((*axes, *np.shape(x)), x.dtype, sharding=sharding),
            shapes,
        )

    def _sharding(self, per: Per) -> jax.sharding.Sharding:
        if self.mesh.size == 1:
            return make_single_device_sharding(self.mesh.devices.item())
        return NamedSharding(self.mesh, _partition(per))

    def _options(self) -> dict[str, Any]:
        options = {"xla_gpu_deterministic_ops": True} if self.spec.deterministic else {}
        is_small = self.family.bytes.weights <= _SMALL_MODEL
        is_open = not jax.config.values["jax_disable_most_optimizations"]
        if not (is_small and is_open and self.mesh.devices.flat[0].platform == "cpu"):
            return options
        return options | dict(filter(_is_known, _QUICK_TO_COMPILE.items()))


def memory_needed(compiled: jax.stages.Compiled) -> int:
    needs: Tree = compiled.memory_analysis()
    held = needs.argument_size_in_bytes + needs.output_size_in_bytes + needs.temp_size_in_bytes
    return held - needs.alias_size_in_bytes


def _partition(per: Per) -> PartitionSpec:
    return PartitionSpec() if per is Per.CHUNK else PartitionSpec(devices.AXIS)


@functools.cache
def _is_known(option: tuple[str, Any]) -> bool:
    """XLA's options come and go with its versions."""
    try:
        jax.jit(lambda: 0).lower().compile(dict([option]))
    except jax.errors.JaxRuntimeError:
        return False
    return True
