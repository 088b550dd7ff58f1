"""`jaxdrop run` and `jaxdrop report`."""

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
from jaxdrop.data.dataset import describe
from jaxdrop.data.sources import load_dataset
from jaxdrop.errors import InputError
from jaxdrop.results.folder import RESULTS, folder_for
from jaxdrop.results.manifest import MANIFEST, digest
from jaxdrop.results.results import load_results
from jaxdrop.results.table import write_csv
from jaxdrop.settings.arms import parse_arm, parse_level
from jaxdrop.settings.build import BUILD_VERSION, build, static_settings
from jaxdrop.settings.crossing import expand, fit_to_data
from jaxdrop.settings.declarations import SETTINGS
from jaxdrop.sweeps.devices import split_cpu
from jaxdrop.sweeps.plan import Plan, planned
from jaxdrop.sweeps.points import clean_points, clean_seeds
from jaxdrop.sweeps.request import Request


def run(options: Options) -> None:
    request = make_request(options)
    folder = folder_for(_workdir(options, request), request.shard)
    share, count = request.shard or (1, 1)
    split_cpu(sum((seed - 1) % count == share - 1 for seed in request.seeds) or 1)
    _cache_compilations()
    if options.dry_run:
        plan = Plan(request, folder)
        terminal.show_study(plan)
        terminal.show_needs(plan)
        return
    with _terminating_gently(), planned(request, folder) as plan:
        terminal.show_study(plan)
        with terminal.progress(sum(job.cost for job in plan.jobs) or 1) as progress:
            results = plan.carry_out(progress=progress)
        print(f"\n{write_report(results)}")


def report(options: Options) -> None:
    results = load_results(*options.positional)
    if not (results.workdir / MANIFEST).exists():  # A folder of shards has no table of its own.
        write_csv(results.workdir / RESULTS, results.points, results.runs)
    print(write_report(results, **_analysis(options), output=options.output))


def make_request(options: Options) -> Request:
    """Checks every flag, the cheap ones before the data is loaded."""
    texts = {name: text for name, text in options.given.items() if name in SETTINGS}
    points = expand(parse_level(texts, "globally"), dict(map(parse_arm, options.arm)))
    seeds, shard = clean_seeds(_seeds(options), len(points)), _shard(options.shard)
    check_options(points, **_analysis(options))
    data = load_dataset(
        options.dataset,
        data_dir=options.data_dir,
        label_column=options.label_column,
        validation=options.validation,
        scale=options.scale,
        center=options.center,
    )
    return Request(
        build=build,
        points=clean_points([fit_to_data(point, data) for point in points], None),
        data=data,
        seeds=seeds,
        static=static_settings,
        max_parallel=options.max_parallel,
        eval_every=options.eval_every,
        precision=options.precision,
        shard=shard,
        deterministic=options.deterministic,
        save_weights=options.save_weights,
        build_version=BUILD_VERSION,
        command=options.replay() or ["--dataset=digits"],
        analysis=_analysis(options),
    )


def _analysis(options: Options) -> dict[str, Any]:
    return {
        name: options.given[name]
        for name in ("baseline", "margin", "tune")
        if name in options.given
    }


def _seeds(options: Options) -> int | list[int]:
    if options.seeds is None:
        if options.num_seeds is not None and options.num_seeds < 1:
            raise InputError(f"--num_seeds is {options.num_seeds}. Give a positive whole number.")
        return options.num_seeds or 1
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
    study = [describe(request.data)["checksum"], request.precision, request.points]
    return Path("runs", f"{name}-{digest(study)[:8]}")


def _cache_compilations() -> None:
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
