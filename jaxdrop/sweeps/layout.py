"""Cutting a family's runs into chunks that fit in memory and run fast."""

import math
from collections.abc import Callable

import jax

from jaxdrop.errors import InputError
from jaxdrop.results.manifest import Chunk, Point
from jaxdrop.results.table import varying
from jaxdrop.sweeps import devices
from jaxdrop.sweeps.family import Family, nbytes
from jaxdrop.sweeps.program import Program

_SAFE_SHARE = 0.8  # Of the free memory; the rest is for checkpoints and fragmentation.
_CPU_CACHE = 2 << 20  # A CPU is fastest while a chunk's weights stay in its cache.
_CPU_RUNS = 64
_ACCELERATOR_RUNS = 4096  # Bounds the host memory that saving a chunk needs.


def size(count: float) -> str:
    power = min(int(math.log10(max(count, 1)) // 3), 4)
    return f"{count / 1000**power:.3g} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]}"


def runs_that_fit(family: Family) -> int:
    """On one device, by a lower bound on their memory. Refuses a run that cannot fit alone."""
    free = devices.free_memory()
    run = nbytes(family.state) + family.weight_bytes + family.prediction_bytes
    fitting = int((_SAFE_SHARE * free - nbytes(family.data)) // run)
    if fitting < 1:
        raise _too_large(run + nbytes(family.data), free)
    return fitting


def plan_chunks(
    family: Family,
    runs: list[tuple[int, int]],
    points: list[Point],
    max_parallel: int | None,
    program_for: Callable[[Chunk], Program],
) -> list[Chunk]:
    """Chunks of one shape, so that they share one compilation."""
    if max_parallel:
        return _cut(family, runs, points, max_parallel)
    fast = _ACCELERATOR_RUNS
    if jax.default_backend() == "cpu":
        fast = min(max(_CPU_CACHE // family.weight_bytes, 1), _CPU_RUNS)
    each = min(fast, runs_that_fit(family))
    free = devices.free_memory()
    while True:
        chunks = _cut(family, runs, points, each * jax.local_device_count())
        program = program_for(chunks[0])
        if (needed := program.memory()) <= _SAFE_SHARE * free:
            return chunks
        each = chunks[0].height * chunks[0].width // program.mesh.size
        if each == 1:
            raise _too_large(needed, free)
        data = nbytes(family.data)
        each = max(int(each * (_SAFE_SHARE * free - data) / (needed - data)), 1)


def _too_large(needed: int, free: int) -> InputError:
    return InputError(
        f"One run needs at least {size(needed)} of memory, and {size(free)} is free. "
        "Use a smaller model, batch or data set."
    )


def _cut(
    family: Family, runs: list[tuple[int, int]], points: list[Point], capacity: int
) -> list[Chunk]:
    by_seed: dict[int, list[int]] = {}
    for point, seed in runs:
        by_seed.setdefault(seed, []).append(point)
    count = min(jax.local_device_count(), capacity, len(runs))

    # Rows are as wide as can be, since a row shares its batches, but every device gets one.
    longest = max(map(len, by_seed.values()))
    width = _even(longest, min(capacity, len(runs)) // count)
    rows = [
        (seed, own[start : start + width])
        for seed, own in sorted(by_seed.items())
        for start in range(0, len(own), width)
    ]
    height = count * _even(math.ceil(len(rows) / count), capacity // (count * width))
    differing = varying([points[index] for index in {point for point, _ in runs}])
    names = sorted(set(differing) & set(family.traced)) if width > 1 else []
    return [
        Chunk(
            rows=rows[start : start + height],
            height=height,
            width=width,
            static=family.static,
            varying=names,
        )
        for start in range(0, len(rows), height)
    ]


def _even(total: int, most: int) -> int:
    """The size of the fewest equal pieces, none above `most`, that hold `total`."""
    return math.ceil(total / math.ceil(total / most))
