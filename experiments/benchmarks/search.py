"""From the command to a fairly tuned verdict, cold, beside PyTorch doing the same search."""

import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import jaxdrop as jd
from experiments.benchmarks import child
from jaxdrop.analysis.study import Study
from jaxdrop.analysis.tables import Table

SEEDS, TURNS = 10, 3
STUDY = ["--hidden=64/64", "--batch_size=32", "--scale=standard", "--trials=16"]
STUDY += ["--arm=plain", "--arm=dropout"]
# The loop is so slow that it gets one turn, at the shorter length.
RACES = {60: {"batched": TURNS, "loop": 1}, 300: {"batched": TURNS}}


def write_table(path: Path, seed: int = 0) -> None:
    """768 rows of 8 features, with two noisy classes."""
    x, noise = np.hsplit(np.random.default_rng(seed).normal(size=(768, 9)), [8])
    label = x[:, :4].sum(axis=1) / 2 + x[:, 4] * x[:, 5] + 0.7 * noise[:, 0] > 0
    pd.DataFrame(x.round(3)).add_prefix("x").assign(label=label.astype(int)).to_csv(
        path, index=False
    )
    examples = jd.load_dataset(path).examples
    assert examples
    rows = examples.rows(None, seed=1)
    np.savez(f"{path}.npz", *(rows[split] for split in ("train", "validation", "test")))


def ours(table: Path, epochs: int) -> tuple[float, float]:
    """The seconds, and the mean test error of the chosen trials."""
    with tempfile.TemporaryDirectory() as scratch:
        flags = [*STUDY, f"--dataset={table}", f"--epochs={epochs}", f"--workdir={scratch}/run"]
        used = child.measure(
            ["-m", "jaxdrop", "run", *flags], JAX_COMPILATION_CACHE_DIR=f"{scratch}/cache"
        )
        study = Study(jd.load_results(f"{scratch}/run").stored)
        return used.seconds, statistics.mean(study.mean(group, "test") for group in study.groups)


def peer(table: Path, epochs: int, way: str) -> tuple[float, float]:
    """Likewise, with a process on each core."""
    script = [os.environ["JAXDROP_TORCH_PYTHON"], str(Path(__file__).with_name("peer_search.py"))]
    shares = np.array_split(np.arange(1, SEEDS + 1), min(os.cpu_count() or 1, SEEDS))
    began = time.perf_counter()
    children = [
        subprocess.Popen(
            [*script, str(table), str(epochs), way, *map(str, seeds)], stdout=subprocess.PIPE
        )
        for seeds in shares
    ]
    errors = [float(line) for process in children for line in process.communicate()[0].split()]
    if len(errors) != 2 * SEEDS:
        raise RuntimeError("PyTorch's search failed.")
    return time.perf_counter() - began, statistics.mean(errors)


def tables(scratch: Path) -> Iterator[Table]:
    write_table(table := scratch / "table.csv")
    rows = [["320 runs, cold", "epochs", "seconds", "range", "ratio to jaxdrop", "test error %"]]
    for epochs, ways in RACES.items():
        found: dict[str, list[tuple[float, float]]] = {"jaxdrop": []}
        for turn in range(TURNS):
            found["jaxdrop"].append(ours(table, epochs))
            for way in ways if "JAXDROP_TORCH_PYTHON" in os.environ else ():
                if turn < ways[way]:
                    found.setdefault(f"PyTorch, {way}", []).append(peer(table, epochs, way))
        our_seconds = statistics.median(seconds for seconds, _ in found["jaxdrop"])
        for name, turns in found.items():
            seconds, errors = zip(*turns, strict=True)
            median = statistics.median(seconds)
            rows.append(
                [name, str(epochs), f"{median:.1f}", f"{min(seconds):.1f} to {max(seconds):.1f}"]
            )
            rows[-1] += [f"{median / our_seconds:.2f}", f"{100 * errors[0]:.1f}"]
    yield rows
