"""`jaxdrop run`, `report` and `predict`."""

import contextlib
import inspect
import os
import re
import signal
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import jax

from jaxdrop.analysis.report import report as write_report
from jaxdrop.analysis.study import check_options
from jaxdrop.cli import terminal
from jaxdrop.cli.flags import Options
from jaxdrop.core.metrics import BUILT_IN
from jaxdrop.core.tasks import TASKS
from jaxdrop.data.dataset import describe
from jaxdrop.data.sources import load_dataset
from jaxdrop.data.targets import is_number
from jaxdrop.errors import InputError
from jaxdrop.inference.ensemble import load_ensemble
from jaxdrop.settings import user_files
from jaxdrop.settings.arms import split_arm
from jaxdrop.settings.build import BUILD_VERSION, build, respell, static_settings, with_metric
from jaxdrop.settings.crossing import expand, fit_to_data
from jaxdrop.settings.declarations import SETTINGS, implied
from jaxdrop.settings.search import DEFAULT_RANGES
from jaxdrop.settings.values import is_file
from jaxdrop.store import tidy
from jaxdrop.store.files import replacing
from jaxdrop.store.folder import shards_in
from jaxdrop.store.formats import load_manifest, without_implied
from jaxdrop.store.manifest import MANIFEST, Choices, Manifest
from jaxdrop.store.points import Point, digest, identity
from jaxdrop.store.ranges import Range
from jaxdrop.store.results import Results, load_results
from jaxdrop.store.sources import copy_of
from jaxdrop.sweeps.devices import split_cpu
from jaxdrop.sweeps.plan import Plan
from jaxdrop.sweeps.points import clean_points, clean_seeds, default_seeds
from jaxdrop.sweeps.sweep import Command, sweep

# Flags that are arguments of the same name.
_DATA_FLAGS = list(inspect.signature(load_dataset).parameters)[1:]
_SWEEP_FLAGS = (
    "max_parallel",
    "eval_every",
    "precision",
    "deterministic",
    "save_weights",
    "save_predictions",
    "trials",
)


def run(options: Options) -> None:
    _cache_compilations()
    with _terminating_gently(), user_files.replaying(_copies(options)):
        root = None
        for command in (*options.earlier, options):
            root, results = _sweep(command, root)
        if not options.dry_run:
            print(f"\n{write_report(results, margin=options.margin, figures=options.figures)}")


def _sweep(options: Options, root: Path | None) -> tuple[Path, Results]:
    arguments = sweep_arguments(options)
    split_cpu(len(clean_seeds(arguments["seeds"], 1, arguments["shard"])) or 1)
    workdir = root or Path(options.workdir or _derived_workdir(options, arguments)).expanduser()
    ranges = DEFAULT_RANGES | _saved_ranges(workdir) if options.trials else {}
    if ranges not in ({}, DEFAULT_RANGES):  # The folder began with another version's.
        arguments = sweep_arguments(options, ranges)

    def show(plan: Plan) -> None:
        is_new = not (options.workdir or plan.manifest.chunks)
        terminal.show_study(plan, _shorter_study(workdir, plan) if is_new else None)
        if options.dry_run:
            terminal.show_needs(plan)

    flags = options.replay() or ["--dataset=digits"]
    specs = [options.metric, *(p[name] for p in arguments["points"] for name in ("model", "trick"))]
    files = {user_files.file_of(s): user_files.path_of(s) for s in set(specs) if is_file(s)}
    command = Command(
        files=files,
        respell=respell,
        flags=flags,
        implied=implied(),
        default_ranges=ranges,
        choices=_choices(options),
        show=show,
        dry_run=options.dry_run,
    )
    with user_files.explaining(files.values()):
        return workdir, sweep(**arguments, workdir=workdir, _command=command)


def _copies(options: Options) -> dict[str, Path]:
    """A replay runs the code that its folder kept, but for files that the command line names."""
    if not (options.replays and (options.replays / MANIFEST).exists()):
        return {}
    manifest, typed = load_manifest(options.replays), " ".join(options.typed)
    copies = {file: copy_of(options.replays, manifest, file) for file in manifest.sources}
    return {
        k: copy.resolve() for k, copy in copies.items() if copy and copy.exists() and k not in typed
    }


def report(options: Options) -> None:
    results = load_results(*options.positional)
    if not (results.workdir / MANIFEST).exists():  # A folder of shards has no table of its own.
        results.write_table()
    print(
        write_report(results, **_choices(options), output=options.output, figures=options.figures)
    )


def predict(options: Options) -> None:
    if not (options.positional and options.input and options.output):
        raise InputError("Give all three: jaxdrop predict WORKDIR --input=FILE --output=FILE.")
    source, output = (Path(name).expanduser() for name in (options.input, options.output))
    if output.suffix.lower() != ".csv" or output.resolve() == source.resolve():
        raise InputError(f"--output is {output}. Name a .csv file other than the input.")
    results = load_results(*options.positional)
    code = {"model": options.model, "trick": options.trick}
    with user_files.explaining([user_files.path_of(spec) for spec in code.values() if spec]):
        ensemble = load_ensemble(results, arm=options.arm, seed=options.seed, **code)
        found = ensemble.predict(
            source, samples=options.samples, header=options.header, decimal=options.decimal
        )
    table = found.to_dataframe()
    if found.labels.dtype.kind == "U":
        table["prediction"] = [v if is_number(v) else tidy.cell(v) for v in found.labels.tolist()]
    output.parent.mkdir(parents=True, exist_ok=True)
    with replacing(output) as file:
        table.to_csv(file, index=False)
    seeds = (
        f"seed {ensemble.runs[0].seed}"
        if len(ensemble.runs) == 1
        else f"{len(ensemble.runs)} seeds"
    )
    print(f"Wrote {len(table):,} predictions to {output}, from {seeds} of {ensemble.label}.")


def sweep_arguments(
    options: Options, ranges: Mapping[str, Range] = DEFAULT_RANGES
) -> dict[str, Any]:
    """Checks every flag, the cheap ones before the data is loaded."""
    texts = {name: text for name, text in options.given.items() if name in SETTINGS}
    points = expand(
        texts, dict(map(split_arm, options.arm)), options.task, ranges if options.trials else {}
    )
    seeds = clean_seeds(_seeds(options), len(points), None)
    check_options(points, _choices(options))
    data = load_dataset(options.dataset, **{name: getattr(options, name) for name in _DATA_FLAGS})
    points = clean_points([fit_to_data(point, data) for point in points], None)
    return {name: getattr(options, name) for name in _SWEEP_FLAGS} | {
        "build": with_metric(options.metric) if is_file(options.metric) else build,
        "build_version": BUILD_VERSION,
        "points": points,
        "static": static_settings(points),
        "data": data,
        "seeds": seeds,
        "shard": _shard(options.shard),
    }


def _choices(options: Options) -> Choices:
    """A metric from a file goes by its name, so a report needs no import."""
    given = {k: v for k, v in options.given.items() if k in Choices.__annotations__}
    named = {"metric": options.metric.rpartition(":")[2]} if is_file(options.metric) else {}
    return cast(Choices, given | named)


def _seeds(options: Options) -> int | list[int]:
    if options.seeds is None:
        if options.num_seeds is not None and options.num_seeds < 1:
            raise InputError(f"--num_seeds is {options.num_seeds}. Give a positive whole number.")
        return options.num_seeds or default_seeds(max(options.folds or 1, 1), options.trials) or 1
    if options.num_seeds is not None:
        raise InputError("Both --seeds and --num_seeds are set. Use one or the other.")
    if not re.fullmatch(r"\s*\d+\s*(,\s*\d+\s*)*", options.seeds):
        raise InputError(f"--seeds={options.seeds} is not valid. List whole numbers, as in 3,5,8.")
    return [int(seed) for seed in options.seeds.split(",")]


def _shard(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d+)/(\d+)", text)):
        raise InputError(f"--shard={text} is not valid. Give I/N, as in --shard=2/8.")
    return int(match[1]), int(match[2])


def _derived_workdir(options: Options, arguments: dict[str, Any]) -> Path:
    """The derived name leaves the seeds and trials out, so that more of them grow the same folder.

    It leaves out the ends of default ranges too, which another version may have moved.
    """
    data = arguments["data"]
    name = re.sub(r"\W+", "_", options.experiment or data.name)
    points = [without_implied(point, implied()) for point in arguments["points"]]
    points = [p | {k: "searched" for k in p if p[k] in DEFAULT_RANGES.values()} for p in points]
    study = [describe(data).checksum, options.precision, points]
    metric, best = options.metric or TASKS[data.task].metric, options.select == "best"
    if best or metric in BUILT_IN or is_file(metric):  # These change what the runs record.
        study += [metric, metric if best else None]
    return Path("runs", f"{name}-{digest(study)[:8]}")


def _saved_ranges(root: Path) -> dict[str, Range]:
    folders = [f for f in (root, *shards_in(root).values()) if (f / MANIFEST).exists()]
    return load_manifest(folders[0]).default_ranges if folders else {}


def _shorter_study(root: Path, plan: Plan) -> Path | None:
    """A folder beside `root` that holds these points with fewer epochs."""

    def recipe(point: Point) -> str:
        return identity(without_implied(point, implied()) | {"epochs": None})

    def conditions(manifest: Manifest) -> tuple:
        return manifest.data.checksum, manifest.precision, manifest.best_by

    asked, found = {recipe(point): point["epochs"] for point in plan.spec.points}, {}
    for folder in sorted(root.parent.glob(f"{root.name.rpartition('-')[0]}-*")):
        with contextlib.suppress(InputError, OSError):  # Any other folder may be there.
            old = load_manifest(next(iter(shards_in(folder).values()), folder))
            shorter = [p["epochs"] for p in old.settings if p["epochs"] < asked.get(recipe(p), 0)]
            if shorter and conditions(old) == conditions(plan.manifest):
                found[folder] = max(shorter)
    return max(found, key=found.__getitem__, default=None)


def _cache_compilations() -> None:
    jax.config.update("jax_traceback_in_locations_limit", 1)  # Lowering them all is slow.
    if not jax.config.values["jax_compilation_cache_dir"]:
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        jax.config.update("jax_compilation_cache_dir", str(home / "jaxdrop" / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@contextlib.contextmanager
def _terminating_gently() -> Iterator[None]:
    """Makes SIGTERM unwind as Ctrl-C does, so that the table is written and the lock released."""

    def stop(number: int, _: object) -> None:
        raise KeyboardInterrupt(number)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, stop))
        yield
