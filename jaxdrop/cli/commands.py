"""`jaxdrop run`, `report` and `predict`."""

import contextlib
import os
import re
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jaxdrop.analysis.report import report as write_report
from jaxdrop.analysis.study import check_options
from jaxdrop.cli import terminal
from jaxdrop.cli.flags import Options
from jaxdrop.core.metrics import BUILT_IN
from jaxdrop.data.dataset import describe
from jaxdrop.data.sources import load_dataset
from jaxdrop.data.targets import is_number
from jaxdrop.errors import InputError
from jaxdrop.inference.ensemble import load_ensemble
from jaxdrop.settings.arms import parse_arm, parse_level
from jaxdrop.settings.build import BUILD_VERSION, build, static_settings
from jaxdrop.settings.crossing import expand, fit_to_data
from jaxdrop.settings.declarations import SETTINGS, implied
from jaxdrop.store import tidy
from jaxdrop.store.files import replacing
from jaxdrop.store.folder import folder_for, shards_in
from jaxdrop.store.manifest import MANIFEST, Manifest
from jaxdrop.store.points import Point, digest, identity, without
from jaxdrop.store.results import load_results
from jaxdrop.sweeps.devices import split_cpu
from jaxdrop.sweeps.plan import Plan
from jaxdrop.sweeps.points import clean_points, clean_seeds
from jaxdrop.sweeps.request import Request
from jaxdrop.sweeps.runner import Runner, planned

_DATA_FLAGS = ("data_dir", "label_column", "validation", "scale", "center", "task", "folds")
_TABLE_FLAGS = ("feature_columns", "ignore_columns", "text_columns", "group_column", "group_copies")
_ANALYSIS_FLAGS = ("baseline", "margin", "tune", "metric", "select", "covers")


def run(options: Options) -> None:
    request = make_request(options)
    root = _workdir(options, request)
    folder = folder_for(root, request.shard)
    split_cpu(len(request.own_seeds) or 1)
    _cache_compilations()
    hint = None if options.workdir or root.exists() else _shorter_study(root, request)
    if options.dry_run:
        terminal.show_study(plan := Plan(request, folder), hint)
        terminal.show_needs(plan)
        plan.check_disk()
        return
    with _terminating_gently(), planned(request, folder) as plan:
        terminal.show_study(plan, hint)
        print(f"\n{write_report(Runner(plan).run(lines=True))}")


def report(options: Options) -> None:
    results = load_results(*options.positional)
    if not (results.workdir / MANIFEST).exists():  # A folder of shards has no table of its own.
        results.write_table()
    print(write_report(results, **_analysis(options), output=options.output))


def predict(options: Options) -> None:
    if not (options.positional and options.input and options.output):
        raise InputError("Give all three: jaxdrop predict WORKDIR --input=FILE --output=FILE.")
    source, output = (Path(name).expanduser() for name in (options.input, options.output))
    if output.suffix.lower() != ".csv" or output.resolve() == source.resolve():
        raise InputError(f"--output is {output}. Name a .csv file other than the input.")
    results = load_results(*options.positional)
    ensemble = load_ensemble(results, arm=options.arm, seed=options.seed, model=options.model)
    found = ensemble.predict(
        source, samples=options.samples, header=options.header, decimal=options.decimal
    )
    table = found.to_dataframe()
    if found.classes:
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


def make_request(options: Options) -> Request:
    """Checks every flag, the cheap ones before the data is loaded."""
    texts = {name: text for name, text in options.given.items() if name in SETTINGS}
    points = expand(parse_level(texts, "globally"), dict(map(parse_arm, options.arm)), options.task)
    seeds, shard = clean_seeds(_seeds(options), len(points)), _shard(options.shard)
    check_options(points, **_analysis(options))
    named = {name: getattr(options, name) for name in (*_DATA_FLAGS, *_TABLE_FLAGS)}
    data = load_dataset(options.dataset, header=options.header, decimal=options.decimal, **named)
    points = clean_points([fit_to_data(point, data) for point in points], None)
    return Request(
        build=build,
        points=points,
        data=data,
        seeds=seeds,
        static=static_settings(points),
        max_parallel=options.max_parallel,
        eval_every=options.eval_every,
        precision=options.precision,
        shard=shard,
        deterministic=options.deterministic,
        save_weights=options.save_weights,
        save_predictions=options.save_predictions,
        build_version=BUILD_VERSION,
        command=options.replay() or ["--dataset=digits"],
        analysis=_analysis(options),
        implied=implied(),
    )


def _analysis(options: Options) -> dict[str, Any]:
    return {name: options.given[name] for name in _ANALYSIS_FLAGS if name in options.given}


def _seeds(options: Options) -> int | list[int]:
    if options.seeds is None:
        if options.num_seeds is not None and options.num_seeds < 1:
            raise InputError(f"--num_seeds is {options.num_seeds}. Give a positive whole number.")
        return options.num_seeds or max(options.folds or 1, 1)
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


def _workdir(options: Options, request: Request) -> Path:
    """The derived name leaves the seeds out, so that more of them grow the same folder."""
    if options.workdir:
        return Path(options.workdir).expanduser()
    name = re.sub(r"\W+", "_", options.experiment or request.data.name)
    points = [without(request.implied, point) for point in request.points]
    study = [describe(request.data)["checksum"], request.precision, points]
    if request.best_by or request.metric in BUILT_IN:  # These change what the runs record.
        study += [request.metric, request.best_by]
    return Path("runs", f"{name}-{digest(study)[:8]}")


def _shorter_study(root: Path, request: Request) -> Path | None:
    """A folder beside `root` that holds these points with fewer epochs."""

    def recipe(point: Point) -> str:
        return identity(without(request.implied, point) | {"epochs": None})

    asked, found = {recipe(point): point["epochs"] for point in request.points}, {}
    conditions = describe(request.data)["checksum"], request.precision, request.best_by
    for folder in sorted(root.parent.glob(f"{root.name.rpartition('-')[0]}-*")):
        with contextlib.suppress(InputError, OSError):  # Any other folder may be there.
            old = Manifest.load(next(iter(shards_in(folder).values()), folder))
            shorter = [p["epochs"] for p in old.settings if p["epochs"] < asked.get(recipe(p), 0)]
            if shorter and (old.data["checksum"], old.precision, old.best_by) == conditions:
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

    def stop(number: int, _: Any) -> None:
        raise KeyboardInterrupt(number)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, stop))
        yield
