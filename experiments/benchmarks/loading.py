"""Loading 100 MB of CSV, beside `pandas.read_csv`. The clock starts after the imports."""

import statistics
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from experiments.benchmarks import child
from jaxdrop.analysis.tables import Table

BYTES, ROUNDS = 10**8, 3
SCRIPT = """
import sys, time, warnings, pandas, jaxdrop, sklearn.model_selection, sklearn.preprocessing
warnings.simplefilter("ignore")
load = pandas.read_csv if sys.argv[1] == "pandas" else jaxdrop.load_dataset
began = time.perf_counter()
load(sys.argv[2])
print(time.perf_counter() - began)
"""


def _table(kind: str, rows: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    if kind == "784 pixels":
        table = pd.DataFrame(rng.integers(256, size=(rows, 784)) * (rng.random((rows, 784)) < 0.2))
    else:
        table = pd.DataFrame(rng.normal(size=(rows, 20)).round(4))
    if "text" in kind:
        table = table.mask(rng.random(table.shape) < 0.02)
        table[[20, 21, 22]] = rng.choice(["north", "south", "east", "west"], (rows, 3))
    return table.add_prefix("x").assign(label=rng.choice(["cat", "dog", "bird"], rows))


def tables(scratch: Path) -> Iterator[Table]:
    rows, path = [["100 MB of CSV", "pandas s", "jaxdrop s", "ratio", "peak MB"]], scratch / "t.csv"
    for kind in ("20 numbers", "20 numbers with gaps, 3 of text", "784 pixels"):
        count = 1000 * BYTES // len(_table(kind, 1000).to_csv(index=False))
        _table(kind, count).to_csv(path, index=False)
        turns = [
            [child.measure(["-c", SCRIPT, who, str(path)]) for who in ("pandas", "jaxdrop")]
            for _ in range(ROUNDS)
        ]
        theirs, ours = (statistics.median(float(t[i].output[-1]) for t in turns) for i in (0, 1))
        peak = max(turn[1].peak for turn in turns)
        rows.append(
            [kind, f"{theirs:.2f}", f"{ours:.2f}", f"{ours / theirs:.1f}", f"{peak / 1e6:.0f}"]
        )
    yield rows
