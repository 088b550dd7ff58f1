"""What the command prints."""

import sys
from collections.abc import Collection, Sequence
from pathlib import Path

import jax
import psutil
from tqdm import tqdm

from jaxdrop import record
from jaxdrop.analysis import profile
from jaxdrop.analysis.study import Study
from jaxdrop.core.tasks import TASKS
from jaxdrop.errors import listed, size
from jaxdrop.settings import user_files
from jaxdrop.settings.build import KEEPS
from jaxdrop.settings.crossing import equal_arms
from jaxdrop.settings.declarations import SETTINGS
from jaxdrop.store.points import Point, describe, identity, spell, varying
from jaxdrop.store.ranges import without_trial
from jaxdrop.store.stored import StoredRuns
from jaxdrop.sweeps import memory
from jaxdrop.sweeps.capacity import disk
from jaxdrop.sweeps.devices import device_kind, unused_gpu
from jaxdrop.sweeps.plan import Plan
from jaxdrop.sweeps.spec import Spec

# An arm's line has these, and any other setting that is not at its default.
_ALWAYS_SHOWN = ("model", "hidden", "epochs", *KEEPS)


def show_warning(message: str) -> None:
    tqdm.write(f"warning: {message}", file=sys.stderr)


def _field(name: str, text: str) -> None:
    print(f"{name + ':':<10}{text}", flush=True)


def show_study(plan: Plan, shorter: Path | None = None) -> None:
    if plan.name:
        print(f"\n{plan.name}")
    _show_data(plan)
    _show_arms(plan.spec)
    longer = sum(len(job.saved) for jobs in plan.jobs.values() for job in jobs if job.lengthens)
    continued = f", {longer:,} of them on from shorter runs" if longer else ""
    asked, left = plan.spec.runs, sum(plan.runs_left.values())
    _field("runs", f"{asked:,}, with {left:,} left to train{continued}, {_on_device(plan.spec)}")
    _field("workdir", str(plan.folder))
    if shorter:
        _field("note", f"A shorter study exists. To continue its runs, add --workdir={shorter}")


def show_data_sets(names: Collection[str]) -> None:
    _field("suite", f"{len(names)} data sets: {listed(names)}")


def show_suite(plans: Sequence[Plan], workdir: Path) -> None:
    """`--dry_run` shows each data set in full."""
    first = plans[0].spec
    if arms := dict.fromkeys(point["arm"] for plan in plans for point in plan.spec.points):
        _field("arms", listed(arms))
    _warn_of_equal_arms(first)
    if first.sources:
        _field("source", listed(user_files.path_of(f"{file}:") for file in first.sources))
    if runs := sum(plan.spec.runs for plan in plans):
        left = sum(sum(plan.runs_left.values()) for plan in plans)
        _field("runs", f"{runs:,}, with {left:,} left to train, {_on_device(first)}")
    _field("workdir", str(workdir))


def note_unused_record(plans: Sequence[Plan]) -> None:
    """For the data sets that the record has under some settings."""
    if unused := [p.name for p in plans if p.name in record.index() and not p.spec.recorded]:
        where = "" if len(unused) == len(plans) else f" on {listed(unused)}"
        _field(
            "note", f"The standard methods' record is for other settings, so it is not used{where}."
        )


def show_verdicts(plan: Plan, plans: Sequence[Plan]) -> None:
    """Those of one of a profile's data sets, as it ends. No later data set can undo them."""
    stored = StoredRuns(plan.folder, {plan.folder: plan.manifest}, plan.name)
    if not stored.runs:
        return
    studies = {plan.name: Study(stored, "baseline")}
    # Another data set may have more cells, if an arm has no meaning on this one.
    here, others = len(studies[plan.name].pairs), [p for p in plans if p.name != plan.name]
    more = sum(max(here, _count_rivals(other)) for other in others)
    for cell in (cell for cell in profile.cells(studies, more=more) if cell.is_trained):
        c = cell.comparison
        line = f"{plan.name + ':':<12}{c.label} {profile.interval(cell)}, {c.verdict}"
        if sys.stderr.isatty():
            tqdm.write(line)  # Above the bar.
        else:
            print(line, flush=True)


def _count_rivals(plan: Plan) -> int:
    rivals = (point for point in plan.manifest.settings if point["arm"] != plan.spec.baseline)
    return len({identity(without_trial(point)) for point in rivals})


def _on_device(spec: Spec) -> str:
    if gpu := unused_gpu():
        show_warning(
            f"THE GPU IS NOT BEING USED ({gpu}). Install jaxdrop's cuda12 or cuda13 extra, as "
            "./launch.sh setup does, and check JAX_PLATFORMS and CUDA_VISIBLE_DEVICES."
        )
    return f"on {jax.local_device_count()} x {device_kind()} in {spec.precision}"


def _show_data(plan: Plan) -> None:
    spec, data = plan.spec, plan.manifest.data
    sizes = ", ".join(f"{count:,} {split}" for split, count in data.sizes.items())
    classes = data.classes if TASKS[data.task].stratified else ()
    task = TASKS[data.task].about(spec.splits.data.num_classes)
    shape = f"{spec.splits.data.features:,} features, {task}"
    folds = f"all rows in {data.folds} folds, each about " if data.folds else ""
    _field("data", f"{data.name}: {folds}{sizes}; {shape}")
    if (examples := spec.splits.data.examples) and examples.account:
        for name, line in (dict(examples.account) | {"classes": listed(classes)}).items():
            if line:
                _field(name, line)


def _show_arm(points: list[Point]) -> None:
    axes, first = varying(points), points[0]
    usual = {name: s.parse(s.default) for name, s in SETTINGS.items() if name not in _ALWAYS_SHOWN}
    usual |= {"arm": first["arm"], "trial": 1, "scaling": "test"}
    fixed = {k: v for k, v in first.items() if k not in axes and v not in (None, usual.get(k))}
    _field("arm", f"{first['arm']}: {describe(fixed)}")
    for name in axes:
        _field("  axis", f"{name} = {', '.join(dict.fromkeys(spell(p.get(name)) for p in points))}")


def _first_trials(spec: Spec) -> list[Point]:
    return [point | {"trial": 1} for point in spec.points if point.get("trial", 1) == 1]


def _warn_of_equal_arms(spec: Spec) -> None:
    for a, b in equal_arms(_first_trials(spec)):
        show_warning(
            f"Arms {a!r} and {b!r} have the same settings. "
            "Say what differs, as in --arm=NAME:keep=0.5."
        )


def _show_arms(spec: Spec) -> None:
    points = _first_trials(spec)
    for arm in dict.fromkeys(point["arm"] for point in points):
        _show_arm([point for point in points if point["arm"] == arm])
    _warn_of_equal_arms(spec)
    _field(
        "seeds", listed(spec.seeds) + (f", each with {spec.trials} trials" if spec.trials else "")
    )
    if spec.recorded:
        _field("recorded", listed(method["point"]["arm"] for method in spec.recorded["methods"]))
    if spec.sources:
        _field("source", listed(user_files.path_of(f"{file}:") for file in spec.sources))


def show_needs(plan: Plan) -> None:
    """Compiles each program, for the compiler's own account of its memory."""
    _field("programs", str(len(plan.jobs)))
    total = on_device = host = 0
    for number, (family, runs) in enumerate(plan.runs_left.items(), start=1):
        programs = memory.Programs(family, plan.spec)
        jobs = memory.cut_to_fit(programs, plan.jobs[family])
        largest = max(jobs, key=lambda job: job.chunk.slots)
        needed = programs.of(largest.chunk).memory
        shape = f"{largest.chunk.height} seeds x {largest.chunk.width} points"
        _field(f"  {number}", f"{runs:,} runs in {len(jobs):,} chunks of {shape}, {size(needed)}")
        total, on_device = total + len(jobs), max(on_device, needed)
        host = max(host, memory.host_needs(programs.of(largest.chunk)))
    kept, meanwhile = disk(plan.spec, plan.runs_left)
    _field("chunks", f"{total:,}")
    host += psutil.Process().memory_info().rss
    _field("memory", f"{size(on_device)} a device, and about {size(host)} of the host's")
    _field("disk", f"about {size(kept)}, and {size(meanwhile)} for checkpoints meanwhile")
