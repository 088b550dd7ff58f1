"""The whole command with folds, beside as many seeds on one split."""

import statistics
from collections.abc import Iterator
from pathlib import Path

from experiments.benchmarks import child
from experiments.benchmarks.work import ROOT
from jaxdrop.analysis.tables import Table

STUDY = ["--hidden=128", "--epochs=60", "--num_seeds=20", "--arm=plain:keep=1", "--arm=dropout"]
ENTRIES = {"one split": (ROOT, STUDY), "5 folds, 4 shuffles": (ROOT, [*STUDY, "--folds=5"])}


def tables(scratch: Path) -> Iterator[Table]:
    times = child.cold_runs(ENTRIES, scratch)
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    yield [["40 runs on digits, cold", "seconds", "ratio to first"]] + [
        [name, f"{seconds:.1f}", f"{seconds / medians['one split']:.2f}"]
        for name, seconds in medians.items()
    ]
