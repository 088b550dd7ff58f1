"""What the command prints."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from tqdm import tqdm

from jaxdrop.results.table import spell, varying
from jaxdrop.settings.build import KEEPS
from jaxdrop.settings.crossing import twin_arms
from jaxdrop.sweeps.devices import device_kind, unused_gpu
from jaxdrop.sweeps.family import nbytes
from jaxdrop.sweeps.layout import size
from jaxdrop.sweeps.plan import Plan

_LINE_SECONDS = 10  # Between progress lines, when they go to a file.


def show_warning(message: Any, *_: Any, **__: Any) -> None:
    tqdm.write(f"warning: {message}", file=sys.stderr)


def _field(name: str, text: str) -> None:
    print(f"{name + ':':<10}{text}", flush=True)


def _listed(items: Sequence[str]) -> str:
    return ", ".join(items if len(items) <= 12 else [*items[:5], "...", items[-1]])


def show_study(plan: Plan) -> None:
    request, data = plan.request, plan.manifest.data
    _field("device", f"{jax.local_device_count()} x {device_kind()}, {request.precision}")
    if gpu := unused_gpu():
        show_warning(
            f"THE GPU IS NOT BEING USED ({gpu}). Install jaxdrop's cuda12 extra, as ./launch.sh "
            "does, and check JAX_PLATFORMS and CUDA_VISIBLE_DEVICES."
        )
    sizes = ", ".join(f"{count:,} {split}" for split, count in data["sizes"].items())
    shape = f"{request.data.features:,} features, {request.data.num_classes} classes"
    _field("data", f"{data['name']}: {sizes}; {shape}")
    if request.data.columns:
        _field("features", _listed(request.data.columns))
    for arm in dict.fromkeys(point["arm"] for point in request.points):
        points = [point for point in request.points if point["arm"] == arm]
        own = varying(points)
        always = ("model", "hidden", "positive_class", *KEEPS)
        names = dict.fromkeys([*own, *varying(request.points), *always])
        fixed = [
            f"{name}={spell(points[0][name])}"
            for name in names
            if name not in (*own, "arm") and points[0][name] is not None
        ]
        _field("arm", f"{arm}: {' '.join(fixed)}")
        for name in own:
            _field("  axis", f"{name} = {', '.join(dict.fromkeys(spell(p[name]) for p in points))}")
    for a, b in twin_arms(request.points):
        show_warning(
            f"Arms {a!r} and {b!r} have the same settings, since a name alone changes nothing. "
            "Say what differs, as in --arm=plain:keep=1."
        )
    _field("seeds", _listed([str(seed) for seed in request.seeds]))
    left = sum(job.runs for job in plan.jobs)
    _field("runs", f"{len(plan.wanted):,}, with {left:,} left to train")
    _field("workdir", str(plan.folder))


def show_needs(plan: Plan) -> None:
    """Compiles each program, for the compiler's own account of its memory."""
    _field("programs", str(len(plan.jobs)))
    total = memory = disk = checkpoint = 0
    for number, job in enumerate(plan.jobs, start=1):
        family, chunks = job.family, job.recorded + plan.cut(job.family, job.loose)
        largest = max(chunks, key=lambda chunk: chunk.height * chunk.width)
        needed = plan.program(family, largest).memory()
        shape = f"{largest.height} seeds x {largest.width} points"
        _field(
            f"  {number}", f"{job.runs:,} runs in {len(chunks):,} chunks of {shape}, {size(needed)}"
        )
        evaluations = family.epochs // plan.request.eval_every if plan.request.eval_every else 10
        kept = family.prediction_bytes + plan.request.save_weights * family.weight_bytes
        disk += job.runs * (kept + 250 * evaluations)
        checkpoint = max(checkpoint, 2 * len(largest.runs) * nbytes(family.state))
        total, memory = total + len(chunks), max(memory, needed)
    _field("chunks", f"{total:,}")
    _field("memory", f"{size(memory)} a device")
    _field("disk", f"about {size(disk)}, and {size(checkpoint)} for checkpoints meanwhile")


@contextlib.contextmanager
def progress(total: float) -> Iterator[Callable[[float], None]]:
    """A bar with the time left on a terminal, and plain lines anywhere else."""
    form = "training {percentage:3.0f}%{bar} {elapsed} so far, {remaining} left"
    if sys.stderr.isatty():
        with tqdm(total=1000, bar_format=form.replace("{bar}", " |{bar}|"), smoothing=0) as bar:
            yield lambda work: bar.update(min(1000 * work / total, 1000 - bar.n))
        return

    began = shown = time.monotonic()
    done = 0.0

    def report(work: float, *, always: bool = False) -> None:
        nonlocal done, shown
        done, now = min(done + work, total), time.monotonic()
        if always or now - shown >= _LINE_SECONDS:
            shown, plain = now, form.replace("{bar}", ",")
            print(tqdm.format_meter(done, total, now - began, bar_format=plain), file=sys.stderr)

    yield report
    report(total, always=True)
