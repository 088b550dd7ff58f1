"""Time and peak memory of the whole command, as the number of small runs grows."""

from collections.abc import Iterator
from pathlib import Path

from experiments.benchmarks import child
from jaxdrop.analysis.tables import Table

RATES = ",".join(str(n / 100) for n in range(1, 11))
FLAGS = ["--dataset=digits", "--hidden=32", "--epochs=3", f"--learning_rate={RATES}"]


def tables(scratch: Path) -> Iterator[Table]:
    rows = [["64-32-10 on digits, 3 epochs", "seconds", "peak memory MB"]]
    for runs in (100, 1_000, 10_000):
        flags = [f"--num_seeds={runs // 10}", f"--workdir={scratch}/{runs}"]
        # Each size compiles afresh, so that none gains from the one before.
        rows.append([f"{runs:,} runs", *_measure(flags, f"{scratch}/cache-{runs}")])
    rows.append(["the finished 10,000 again", *_measure(flags, f"{scratch}/cache")])
    yield rows


def _measure(flags: list[str], cache: str) -> list[str]:
    used = child.measure(["-m", "jaxdrop", "run", *FLAGS, *flags], JAX_COMPILATION_CACHE_DIR=cache)
    return [f"{used.seconds:.1f}", f"{used.peak / 1e6:,.0f}"]
