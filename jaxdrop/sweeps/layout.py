"""Cutting a family's runs into chunks that fit in memory and run fast."""

import math

import jax

from jaxdrop.errors import InputError, size
from jaxdrop.store.chunk import Chunk, RunId
from jaxdrop.store.points import Point, varying
from jaxdrop.sweeps import devices
from jaxdrop.sweeps.family import Family

SAFE_SHARE = 0.8  # Of the free memory; the rest is for fragmentation and small things.
_CPU_CACHE = 2 << 20  # A CPU is fastest while a chunk's weights stay in its cache.
_CPU_RUNS = 64
_ACCELERATOR_RUNS = 4096


def first_capacity(family: Family) -> int:
    """Runs a chunk, from shapes alone. Refuses a run that cannot fit by itself."""
    sizes, free = family.bytes, devices.free_memory()
    room, least = SAFE_SHARE * free - sizes.shared, sizes.run
    if least > room:
        raise too_large(least + sizes.shared, free)
    fast = _ACCELERATOR_RUNS
    if devices.on_cpu():
        fast = min(max(_CPU_CACHE // max(sizes.weights, 1), 1), _CPU_RUNS)
    each = min(fast, max(int(room // (least + sizes.activations)), 1))
    return min(each * jax.local_device_count(), max(_runs_the_host_can_save(family), 1))


def smaller_capacity(family: Family, chunk: Chunk, needed: int | None, free: int) -> int:
    """After a chunk `needed` too much, by the compiler's account, or failed to compile."""
    count = devices.mesh_for(chunk.height).size
    each, shared = chunk.slots // count, family.bytes.shared
    if each == 1:
        raise too_large(needed or free, free)
    share = 0.5 if needed is None else (SAFE_SHARE * free - shared) / (needed - shared)
    return max(int(each * share), 1) * count


def check_host_memory(family: Family, chunk: Chunk) -> None:
    """Before training, since a job that dies at its first checkpoint would die at each retry."""
    if chunk.slots > (most := _runs_the_host_can_save(family)):
        remedy = f"Use --max_parallel={most}" if most else "Use a smaller model"
        raise InputError(
            f"Saving a chunk of {chunk.slots} runs needs {size(chunk.slots * family.bytes.saving)} "
            f"of host memory, and {size(devices.host_memory())} is free. {remedy}, or ask for "
            "more memory."
        )


def too_large(needed: int, free: int) -> InputError:
    return InputError(
        f"One run needs at least {size(needed)} of memory, and {size(free)} is free. "
        "Use a smaller model, batch or data set."
    )


def _runs_the_host_can_save(family: Family) -> int:
    return devices.host_memory() // family.bytes.saving


def cut(
    family: Family, runs: list[RunId], points: list[Point], capacity: int, after: int
) -> list[Chunk]:
    """Chunks of at most `capacity` runs and of one shape, so that they share one compilation."""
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
            after=after,
        )
        for start in range(0, len(rows), height)
    ]


def _even(total: int, most: int) -> int:
    """The size of the fewest equal pieces, none above `most`, that hold `total`."""
    return math.ceil(total / math.ceil(total / most))
