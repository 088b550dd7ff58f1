"""A first guess at chunks that fit in memory and run fast, and whether results fit on the disk."""

import dataclasses
import math
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax

from jaxdrop.errors import InputError, size
from jaxdrop.store.chunk import Chunk, RunId
from jaxdrop.store.points import Point, varying
from jaxdrop.sweeps import devices
from jaxdrop.sweeps.family import Family
from jaxdrop.sweeps.spec import Spec

SAFE_SHARE = 0.8  # Of the free memory; the rest is for fragmentation and small things.
_CPU_CACHE = 2 << 20  # A CPU is fastest while a chunk's weights stay in its cache.
_CPU_RUNS = 64
_WORTH_SHARING = 10**10  # Examples times bytes of weights. Less takes under a second.
_CPU_DATA = 64 << 20  # More folds at once than fit in this would gain no speed.
_ACCELERATOR_RUNS = 4096
_ROW_BYTES = 300  # Of results.csv.


def first_guess(spec: Spec, family: Family, runs: int) -> int:
    """Runs a chunk, from shapes alone. Refuses a run that cannot fit by itself."""
    sizes, shared, free = family.bytes, shared_bytes(spec, family), devices.free_memory()
    least = sizes.state + sizes.weights + sizes.predictions + sizes.data - shared
    room = SAFE_SHARE * free - shared
    if least > room:
        raise too_large(least + shared, free)
    fast, jobs = _ACCELERATOR_RUNS, at_once(spec, family, least)
    if devices.on_cpu():
        most = min(max(_CPU_CACHE // max(sizes.weights, 1), 1), _CPU_RUNS)
        fast = _in_equal_shares(spec, runs, most, jobs)
        if spec.splits.by_seed:  # Each row then has its data, so only width is free.
            fast = min(fast, len(spec.points) * max(_CPU_DATA // sizes.data, 1))
    each = min(fast, max(int(room // jobs // (least + sizes.activations)), 1))
    savable = devices.host_memory() // saving_bytes(spec, family)
    if spec.max_parallel:
        return spec.max_parallel // jobs
    return min(each * jax.local_device_count(), max(savable, 1))


def at_once(spec: Spec, family: Family, needed: int, runs: int = 1) -> int:
    """How many jobs train side by side, if each has so many bytes and runs."""
    examples = len(spec.points) * len(spec.seeds) * family.steps * family.facts.batch_size
    if examples * family.bytes.weights < _WORTH_SHARING:
        return 1
    fitting = int(SAFE_SHARE * devices.free_memory() // max(needed, 1))
    allowed = spec.max_parallel // runs if spec.max_parallel else devices.cores()
    return max(min(devices.cores(), allowed, fitting), 1)


def _in_equal_shares(spec: Spec, runs: int, most: int, jobs: int) -> int:
    """At most `most` runs a device, so that `jobs` cores get equally many chunks.

    A search's chunks all get the same whole number of seeds. Otherwise the last would be filled up
    with copies of a seed, and each copy trains all that seed's trials for nothing.
    """
    width = math.ceil(runs / len(spec.seeds))
    if not (spec.trials and 0 < width <= most):
        return most if jobs == 1 else math.ceil(runs / jobs / math.ceil(runs / jobs / most))
    rows = math.ceil(len(spec.seeds) / jax.local_device_count())
    return width * max(n for n in range(1, most // width + 1) if n == 1 or rows % (n * jobs) == 0)


def cut(like: Chunk, runs: Mapping[RunId, Point], most: int) -> list[Chunk]:
    """Chunks of at most `most` runs and of one shape. `runs` has each one's traced values."""
    by_seed: dict[int, list[int]] = {}
    for point, seed in sorted(runs):
        by_seed.setdefault(seed, []).append(point)
    count = min(jax.local_device_count(), most, len(runs))

    # Rows are as wide as can be, since a row shares its batches, but every device gets one.
    width = _even(max(map(len, by_seed.values())), min(most, len(runs)) // count)
    rows = [
        (seed, points[start : start + width])
        for seed, points in sorted(by_seed.items())
        for start in range(0, len(points), width)
    ]
    height = count * _even(math.ceil(len(rows) / count), most // (count * width))
    names = sorted(varying(list(runs.values()))) if width > 1 else []
    shape = dataclasses.replace(like, height=height, width=width, varying=names)
    return [
        dataclasses.replace(shape, rows=rows[i : i + height]) for i in range(0, len(rows), height)
    ]


def disk(spec: Spec, runs: Mapping[Family, int]) -> tuple[int, int]:
    """The bytes that so many runs will add, and those that checkpoints need meanwhile."""
    kept = meanwhile = 0
    epochs_saved = 2 if spec.best_by else 1
    for family, count in runs.items():
        sizes = family.bytes
        each = epochs_saved * (sizes.scores + (sizes.predictions if spec.save_predictions else 0))
        each += _ROW_BYTES * family.epochs // spec.epochs_between_evaluations(family.epochs)
        kept += count * each
        if spec.save_weights:
            best = sizes.weights if spec.best_by else 0
            winners = min(count, max(count // (spec.trials or 1), len(spec.seeds)))
            kept += winners * (sizes.state + sizes.scored_weights + best)
        # A checkpoint stands beside the one that it replaces. If weights are kept, one is counted.
        checkpoints = (1 if spec.save_weights and not spec.trials else 2) * min(
            count, first_guess(spec, family, count)
        )
        meanwhile = max(meanwhile, checkpoints * sizes.state)
    return kept, meanwhile


def check_disk(runs: Sequence[tuple[Spec, Mapping[Family, int]]], folder: Path) -> None:
    """`runs` has those of each data set."""

    def needs(*unsaved: str) -> int:
        flags: dict = {f"save_{name}": False for name in unsaved}
        each = [disk(dataclasses.replace(spec, **flags), left) for spec, left in runs]
        return sum(kept for kept, _ in each) + max(meanwhile for _, meanwhile in each)

    free = shutil.disk_usage(
        next(f for f in (folder, *folder.absolute().parents) if f.exists())
    ).free
    if needs() > free:
        ways = [("predictions",), ("weights",), ("predictions", "weights")]
        way = next((way for way in ways if needs(*way) <= free), ways[-1])
        more = "; use fewer runs, a smaller --max_parallel or another disk too"
        raise InputError(
            f"The sweep needs about {size(needs())} on the disk of {folder}, and {size(free)} is "
            f"free. With {' '.join(f'--nosave_{name}' for name in way)} it needs "
            f"{size(needs(*way))}{more if needs(*way) > free else ''}."
        )


def shared_bytes(spec: Spec, family: Family) -> int:
    """Of the data, if a device holds one copy for all its runs."""
    return 0 if spec.splits.by_seed else family.bytes.data


def saving_bytes(spec: Spec, family: Family) -> int:
    """What the host needs to save one run."""
    sizes = family.bytes
    best = sizes.weights + sizes.predictions if spec.best_by else 0
    return math.ceil(1.5 * sizes.state) + sizes.predictions + best


def too_large(needed: int, free: int) -> InputError:
    return InputError(
        f"One run needs at least {size(needed)} of memory, and {size(free)} is free. "
        "Use a smaller model, batch or data set."
    )


def _even(total: int, most: int) -> int:
    """The size of the fewest equal pieces, none above `most`, that hold `total`."""
    return math.ceil(total / math.ceil(total / most))
