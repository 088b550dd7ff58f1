"""`jaxdrop run`: from its flags to a sweep and its report."""

import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from jaxdrop.analysis.report import report as write_report
from jaxdrop.analysis.study import check_options
from jaxdrop.cli import terminal
from jaxdrop.cli.flags import Options
from jaxdrop.cli.workdir import derived_workdir, saved_ranges, shorter_study
from jaxdrop.data.sources import load_dataset
from jaxdrop.errors import InputError
from jaxdrop.settings import user_files
from jaxdrop.settings.arms import split_arm
from jaxdrop.settings.build import BUILD_VERSION, build, respell, static_settings, with_metric
from jaxdrop.settings.crossing import DEFAULT_RANGES, expand, fit_to_data
from jaxdrop.settings.declarations import SETTINGS, implied
from jaxdrop.settings.values import is_file
from jaxdrop.store.formats import load_manifest
from jaxdrop.store.manifest import MANIFEST, Choices
from jaxdrop.store.ranges import Range
from jaxdrop.store.results import Results
from jaxdrop.store.sources import copy_of
from jaxdrop.sweeps.devices import split_cpu
from jaxdrop.sweeps.plan import Plan
from jaxdrop.sweeps.points import clean_points, clean_seeds, default_seeds
from jaxdrop.sweeps.sweep import Command, sweep

# Flags that are arguments of the same name.
DATA_FLAGS = list(inspect.signature(load_dataset).parameters)[1:]
_SWEEP_FLAGS = (
    "max_parallel",
    "eval_every",
    "precision",
    "deterministic",
    "save_weights",
    "save_predictions",
    "trials",
)


def run_study(options: Options) -> None:
    root = None
    for command in (*options.earlier, options):
        with user_files.replaying(_copies(command)):
            root, results = _sweep(command, root)
    if not options.dry_run:
        print(f"\n{write_report(results, margin=options.margin, figures=options.figures)}")


def _sweep(options: Options, root: Path | None) -> tuple[Path, Results]:
    arguments = sweep_arguments(options)
    split_cpu(len(clean_seeds(arguments["seeds"], 1, arguments["shard"])) or 1)
    workdir = root or Path(options.workdir or derived_workdir(options, arguments)).expanduser()
    ranges = DEFAULT_RANGES | saved_ranges(workdir) if options.trials else {}
    if ranges not in ({}, DEFAULT_RANGES):  # The folder began with another version's.
        arguments = sweep_arguments(options, ranges)

    def show(plan: Plan) -> None:
        is_new = not (options.workdir or plan.manifest.chunks)
        terminal.show_study(plan, shorter_study(workdir, plan) if is_new else None)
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
        choices=choices_of(options),
        show=show,
        dry_run=options.dry_run,
    )
    with user_files.explaining(files.values()):
        return workdir, sweep(**arguments, workdir=workdir, _command=command)


def _copies(options: Options) -> dict[str, Path]:
    """A replay runs the code that its folder kept, but for files that the command line names."""
    if not (options.replays and (options.replays / MANIFEST).exists()):
        if options.source:
            raise InputError(
                "--source is for a run folder's flags.txt. Replay that, with --flagfile."
            )
        return {}
    manifest, typed = load_manifest(options.replays), " ".join(options.typed)
    manifest.sources |= dict(pin.rpartition("=")[::2] for pin in options.source)
    copies = {file: copy_of(options.replays, manifest, file) for file in manifest.sources}
    named = {file for file in copies if re.search(rf"[=, ]{re.escape(file)}:", typed)}
    return {k: c.resolve() for k, c in copies.items() if c and c.exists() and k not in named}


def sweep_arguments(
    options: Options, ranges: Mapping[str, Range] = DEFAULT_RANGES
) -> dict[str, Any]:
    """Checks every flag, the cheap ones before the data is loaded."""
    texts = {name: text for name, text in options.given.items() if name in SETTINGS}
    points = expand(
        texts, dict(map(split_arm, options.arm)), options.task, ranges if options.trials else {}
    )
    seeds = clean_seeds(_seeds(options), len(points), None)
    check_options(points, choices_of(options))
    data = load_dataset(options.dataset, **{name: getattr(options, name) for name in DATA_FLAGS})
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


def choices_of(options: Options) -> Choices:
    """A metric from a file goes by its name, so a report needs no import."""
    given = {k: v for k, v in options.given.items() if k in Choices.__annotations__}
    named = {"metric": options.metric.rpartition(":")[2]} if is_file(options.metric) else {}
    return cast(Choices, given | named)
