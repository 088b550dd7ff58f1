"""Runs the benchmarks and prints their tables. Nothing else should be running meanwhile."""

import importlib.metadata
import os
import tempfile
from pathlib import Path

from absl import app, flags, logging

from experiments.benchmarks import (
    coverage,
    coverage_search,
    coverage_targets,
    h100,
    loading,
    long_run,
    race,
    ranges,
    scaling,
    search,
    suite,
)
from jaxdrop.analysis.tables import as_markdown
from jaxdrop.errors import InputError
from jaxdrop.sweeps.devices import device_kind

PARTS = {
    "search": search.tables,
    "suite": suite.dozen,
    "images": suite.images,
    "big": race.big,
    "grids": race.grids,
    "variants": race.variants,
    "long_run": long_run.tables,
    "scaling": scaling.tables,
    "loading": loading.tables,
    "h100": h100.tables,
    "h100_brief": h100.brief,
    "ranges": ranges.tables,
    "coverage_search": coverage_search.tables,
    "coverage": coverage.tables,
    "coverage_brier": coverage.under_brier,
    "coverage_targets": coverage_targets.tables,
}
EVERYTHING = [part for part in PARTS if part != "h100_brief"]  # `h100` has its rows.
CHOSEN = flags.DEFINE_list("parts", EVERYTHING, "The benchmarks to run.")
DATA_DIR = flags.DEFINE_string("data_dir", None, "Where MNIST is kept; else $JAXDROP_DATA_DIR.")
flags.register_validator(
    CHOSEN, lambda parts: set(parts or ()) <= set(PARTS), f"Choose from {list(PARTS)}."
)


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    if DATA_DIR.value:
        os.environ["JAXDROP_DATA_DIR"] = DATA_DIR.value
    print(f"{device_kind()}, {os.cpu_count()} cores, jax {importlib.metadata.version('jax')}\n")
    try:
        for part in CHOSEN.value or ():
            with tempfile.TemporaryDirectory() as scratch:
                for table in PARTS[part](Path(scratch)):
                    print(as_markdown(table), flush=True)
    except InputError as error:
        raise SystemExit(f"error: {error}") from error


app.run(main)
