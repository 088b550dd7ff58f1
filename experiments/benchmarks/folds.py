"""The whole command with folds, beside as many seeds on one split."""

import statistics
from collections.abc import Iterator
from pathlib import Path

from experiments.benchmarks import child
from jaxdrop.analysis.tables import Table

STUDY = ["--hidden=128", "--epochs=60", "--num_seeds=20", "--arm=plain:keep=1", "--arm=dropout"]
ENTRIES = {"one split": [], "5 folds, 4 shuffles": ["--folds=5"]}
ROUNDS = 3


def tables(scratch: Path) -> Iterator[Table]:
    times: dict[str, list[float]] = {name: [] for name in ENTRIES}
    for turn in range(ROUNDS):
        for name, flags in ENTRIES.items():
            own = scratch / f"{turn} {name}"
            command = ["-m", "jaxdrop", "run", *STUDY, *flags, f"--workdir={own}/run"]
            times[name].append(
                child.measure(command, JAX_COMPILATION_CACHE_DIR=f"{own}/cache").seconds
            )
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    yield [["40 runs on digits, cold", "seconds", "ratio to first"]] + [
        [name, f"{seconds:.1f}", f"{seconds / medians['one split']:.2f}"]
        for name, seconds in medians.items()
    ]
