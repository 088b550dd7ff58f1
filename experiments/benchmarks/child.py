"""The time and peak memory of a new Python process."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from experiments.benchmarks.work import ROOT

# A child's peak starts from its parent's size, so a small process stands in between.
_WAITER = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


class Used(NamedTuple):
    seconds: float
    peak: int
    output: list[str]


def measure(arguments: list[str], folder: Path = ROOT, **environment: str) -> Used:
    """It runs in `folder`, and so imports the jaxdrop that is there."""
    began = time.perf_counter()
    finished = subprocess.run(
        [sys.executable, "-c", _WAITER, sys.executable, *arguments],
        cwd=folder,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    *output, peak = finished.stdout.splitlines()
    unit = 1 if sys.platform == "darwin" else 1024
    return Used(time.perf_counter() - began, int(peak) * unit, output)
