"""The wait for a first verdict, with an empty cache, beside the first release's."""

import io
import statistics
import subprocess
import tarfile
from collections.abc import Iterator
from pathlib import Path

from experiments.benchmarks import child
from experiments.benchmarks.work import ROOT
from jaxdrop.analysis.tables import Table

RELEASE = "f2bd4a3"
STUDY = [
    *("--dataset=digits", "--hidden=128/128", "--epochs=40", "--eval_every=1", "--num_seeds=12"),
    *("--margin=0.5", "--arm=plain:keep=1", "--arm=dropout", "--arm=batch_dropout:mask_per=batch"),
    "--arm=masked:mask_per=batch:update=masked",
]


def tables(scratch: Path) -> Iterator[Table]:
    archive = subprocess.check_output(["git", "archive", RELEASE, "jaxdrop"], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(scratch, filter="data")
    entries = {
        f"its quickstart, by {RELEASE}": (scratch, STUDY),
        "the same study now": (ROOT, STUDY),
        "today's quickstart": (ROOT, ["--experiment=quickstart"]),
    }
    times = child.cold_runs(entries, scratch)
    rows, first = [["cold", "seconds", "range", "ratio to first"]], next(iter(times.values()))
    for name, seconds in times.items():
        ratio = statistics.median(a / b for a, b in zip(seconds, first, strict=True))
        spread = f"{min(seconds):.1f} to {max(seconds):.1f}"
        rows.append([name, f"{statistics.median(seconds):.1f}", spread, f"{ratio:.2f}"])
    yield rows
