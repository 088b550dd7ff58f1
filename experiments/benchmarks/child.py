"""The time and peak memory of a new Python process."""

import os
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from experiments.benchmarks.work import ROOT

# A child's peak starts from its parent's size, so a small process stands in between.
_WAITER = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)
_ROUNDS = 3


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


def cold_runs(
    entries: Mapping[str, tuple[Path, list[str]]], scratch: Path
) -> dict[str, list[float]]:
    """The seconds of `jaxdrop run` for each folder of code and its flags, in interleaved turns."""
    times: dict[str, list[float]] = {name: [] for name in entries}
    for turn in range(_ROUNDS):
        for number, (name, (code, flags)) in enumerate(entries.items()):
            own = scratch / f"{turn}-{number}"
            command = ["-m", "jaxdrop", "run", *flags, f"--workdir={own}/run"]
            used = measure(command, code, JAX_COMPILATION_CACHE_DIR=f"{own}/cache")
            times[name].append(used.seconds)
    return times
