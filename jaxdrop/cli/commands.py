"""`jaxdrop run`, `report` and `predict`."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from pathlib import Path

import jax

from jaxdrop.analysis.pooling import pool
from jaxdrop.analysis.report import report as write_report
from jaxdrop.cli import suite
from jaxdrop.cli.flags import Options
from jaxdrop.cli.run import choices_of, run_study
from jaxdrop.data.targets import is_number
from jaxdrop.errors import InputError
from jaxdrop.inference.ensemble import load_ensemble
from jaxdrop.settings import user_files
from jaxdrop.store import tidy
from jaxdrop.store.files import replacing
from jaxdrop.store.manifest import MANIFEST
from jaxdrop.store.results import load_results


def run(options: Options) -> None:
    _cache_compilations()
    with _terminating_gently():
        if not options.suite:
            run_study(options)
        elif pooled := suite.run_suite(options):
            print(f"\nPooled\n\n{pooled}")


def report(options: Options) -> None:
    folders = [Path(folder).expanduser() for folder in options.positional]
    is_suite = len(folders) == 1 and (folders[0] / suite.INDEX).exists()
    if is_suite or options.pool:
        if unused := choices_of(options).keys() - {"baseline", "margin"}:
            raise InputError(
                f"Each data set is pooled as its sweep judged it. Leave --{unused.pop()} out."
            )
        if not (is_suite or options.output):
            raise InputError("--pool needs a folder for the pooled report. Add --output=DIR.")
        given = {
            name: getattr(options, name) for name in ("baseline", "margin", "output", "figures")
        }
        print(
            suite.report_suite(folders[0], options)
            if is_suite
            else pool(map(load_results, folders), **given)
        )
        return
    results = load_results(*options.positional)
    if not (results.workdir / MANIFEST).exists():  # A folder of shards has no table of its own.
        results.write_table()
    print(
        write_report(results, **choices_of(options), output=options.output, figures=options.figures)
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
