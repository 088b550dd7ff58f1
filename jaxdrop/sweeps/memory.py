"""Whether chunks fit in memory, by the compiler's account. `capacity.py` makes the first guess."""

import contextlib
import itertools
from collections.abc import Iterator

from jaxdrop.errors import InputError, size
from jaxdrop.store.chunk import Chunk
from jaxdrop.sweeps import capacity, devices
from jaxdrop.sweeps.family import Family
from jaxdrop.sweeps.jobs import Job, recut
from jaxdrop.sweeps.program import Program
from jaxdrop.sweeps.spec import Spec

_LIGHT_CHUNK = 1 << 30  # Bytes in all.


class Programs:
    """A family's: one for each shape that its chunks have."""

    def __init__(self, family: Family, spec: Spec) -> None:
        self.family, self.spec = family, spec
        self._by_shape: dict[tuple, Program] = {}

    def of(self, chunk: Chunk) -> Program:
        shape = chunk.height, chunk.width, *chunk.varying
        if shape not in self._by_shape:
            self._by_shape[shape] = Program(self.family, chunk, self.spec)
        return self._by_shape[shape]


def may_compile_meanwhile(program: Program) -> bool:
    """A GPU's compiler tries kernels on real buffers, so a large chunk needs the card to itself."""
    is_light = program.chunk.slots * sum(program.family.bytes) <= _LIGHT_CHUNK
    return (devices.on_cpu() or is_light) and not devices.needs_gspmd(program.mesh)


def cut_to_fit(programs: Programs, jobs: list[Job]) -> list[Job]:
    """A family's jobs, with new ones cut smaller until they fit, unless `max_parallel` is set."""
    fitting = [job for job in jobs if job.entered or programs.spec.max_parallel]
    for _, group in itertools.groupby(jobs[len(fitting) :], key=lambda job: job.step):
        alike, free = list(group), devices.free_memory()
        while (most := _fewer_runs(programs.of(alike[0].chunk), free)) is not None:
            alike = recut(alike, most)
        fitting += alike
    return fitting


def _fewer_runs(program: Program, free: int) -> int | None:
    """How many runs to try in a chunk, if this one does not fit."""
    count = program.mesh.size
    on_each = program.chunk.slots // count
    try:
        needed = program.memory
    except Exception as error:
        if not devices.may_be_out_of_memory(error):
            raise
        if on_each == 1:
            raise InputError(
                f"Even one run fails to compile, perhaps for lack of memory: {error}"
            ) from error
        return on_each // 2 * count
    if needed <= capacity.SAFE_SHARE * free:
        return None
    if on_each == 1:
        raise capacity.too_large(needed, free)
    shared = capacity.shared_bytes(program.spec, program.family)
    share = (capacity.SAFE_SHARE * free - shared) / (needed - shared)
    return max(int(on_each * share), 1) * count


def check_host(spec: Spec, family: Family, chunk: Chunk) -> None:
    """Before training, since a job that dies at its first checkpoint would die at each retry."""
    each, free = capacity.saving_bytes(spec, family), devices.host_memory()
    if chunk.slots * each > free:
        remedy = f"Use --max_parallel={free // each}" if free >= each else "Use a smaller model"
        raise InputError(
            f"Saving a chunk of {chunk.slots} runs needs {size(chunk.slots * each)} of host "
            f"memory, and {size(free)} is free. {remedy}, or ask for more memory."
        )


def host_needs(program: Program) -> int:
    """The bytes that training a chunk adds to this process, beside the data that it has loaded."""
    spec, family, chunk = program.spec, program.family, program.chunk
    on_devices = program.memory * program.mesh.size if devices.on_cpu() else 0
    # A seed's own data is prepared, and then copied into a stack with its neighbours'.
    stacking = family.bytes.data * (1 + chunk.height) if spec.splits.by_seed else 0
    return max(stacking, on_devices + chunk.slots * capacity.saving_bytes(spec, family))


@contextlib.contextmanager
def explained(runs: int) -> Iterator[None]:
    """Turns running out of memory into an error that says what to do."""
    try:
        yield
    except Exception as error:
        if not devices.is_out_of_memory(error):
            raise
        remedy = f"Run again with --max_parallel={runs // 2}" if runs > 1 else "Use a smaller model"
        raise InputError(
            f"A chunk of {runs} runs ran out of memory. {remedy}; finished runs and checkpoints "
            f"are kept. The error was: {error}"
        ) from error
