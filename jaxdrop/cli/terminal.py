"""What the command prints."""

import sys
from pathlib import Path
from typing import Any

import jax
from tqdm import tqdm

from jaxdrop.data.examples import examples_of
from jaxdrop.errors import listed, size
from jaxdrop.settings.build import KEEPS
from jaxdrop.settings.crossing import equal_arms
from jaxdrop.store.points import spell, varying, without
from jaxdrop.sweeps.devices import device_kind, unused_gpu
from jaxdrop.sweeps.plan import Plan
from jaxdrop.sweeps.runner import Runner


def show_warning(message: Any, *_: Any, **__: Any) -> None:
    tqdm.write(f"warning: {message}", file=sys.stderr)


def _field(name: str, text: str) -> None:
    print(f"{name + ':':<10}{text}", flush=True)


def show_study(plan: Plan, shorter: Path | None = None) -> None:
    request, data = plan.request, plan.manifest.data
    _field("device", f"{jax.local_device_count()} x {device_kind()}, {request.precision}")
    if gpu := unused_gpu():
        show_warning(
            f"THE GPU IS NOT BEING USED ({gpu}). Install jaxdrop's cuda12 or cuda13 extra, as "
            "./launch.sh does, and check JAX_PLATFORMS and CUDA_VISIBLE_DEVICES."
        )
    sizes = ", ".join(f"{count:,} {split}" for split, count in data["sizes"].items())
    classes = request.data.classes
    task = f"{len(classes)} classes" if classes else "regression"
    shape = f"{request.data.features:,} features, {task}"
    folds = f"all rows in {data['folds']} folds, each about " if data.get("folds") else ""
    _field("data", f"{data['name']}: {folds}{sizes}; {shape}")
    if (examples := examples_of(request.data)) and examples.account:
        for name, line in (dict(examples.account) | {"classes": listed(classes)}).items():
            if line:
                _field(name, line)
    for arm in dict.fromkeys(point["arm"] for point in request.points):
        points = [point for point in request.points if point["arm"] == arm]
        own = varying(points)
        always = ("model", "hidden", "positive_class", "train_size", *KEEPS)
        tricks = [name for name in without(request.implied, points[0]) if name in request.implied]
        names = dict.fromkeys([*own, *varying(request.points), *always, *tricks])
        fixed = [
            f"{name}={spell(points[0][name])}"
            for name in names
            if name not in (*own, "arm") and points[0][name] is not None
        ]
        _field("arm", f"{arm}: {' '.join(fixed)}")
        for name in own:
            _field("  axis", f"{name} = {', '.join(dict.fromkeys(spell(p[name]) for p in points))}")
    for a, b in equal_arms(request.points):
        show_warning(
            f"Arms {a!r} and {b!r} have the same settings, since a name alone changes nothing. "
            "Say what differs, as in --arm=plain:keep=1."
        )
    _field("seeds", listed(request.seeds))
    continued = f", {len(plan.shorter):,} of them on from shorter runs" if plan.shorter else ""
    _field("runs", f"{len(plan.wanted):,}, with {plan.runs_left:,} left to train{continued}")
    _field("workdir", str(plan.folder))
    if shorter:
        _field("note", f"A shorter study exists. To continue its runs, add --workdir={shorter}")


def show_needs(plan: Plan) -> None:
    """Compiles each program, for the compiler's own account of its memory."""
    _field("programs", str(len(plan.families)))
    runner, total, memory = Runner(plan), 0, 0
    for number, family in enumerate(plan.families, start=1):
        chunks = plan.unfinished.get(family, []) + runner.new_chunks(family)
        largest = max(chunks, key=lambda chunk: chunk.slots)
        needed, runs = runner.program(family, largest).memory(), len(plan.steps_left[family])
        shape = f"{largest.height} seeds x {largest.width} points"
        _field(f"  {number}", f"{runs:,} runs in {len(chunks):,} chunks of {shape}, {size(needed)}")
        total, memory = total + len(chunks), max(memory, needed)
    request = plan.request
    kept, meanwhile = plan.disk(weights=request.save_weights, predictions=request.save_predictions)
    _field("chunks", f"{total:,}")
    _field("memory", f"{size(memory)} a device")
    _field("disk", f"about {size(kept)}, and {size(meanwhile)} for checkpoints meanwhile")
