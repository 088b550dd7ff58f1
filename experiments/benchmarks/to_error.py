"""The time to a given error: a cheaper step gains nothing if it needs as many more of them."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path

from experiments.benchmarks import ours, race
from experiments.benchmarks.work import Contender, Work
from jaxdrop.analysis.tables import Table

ERROR, MOST_EPOCHS = 0.02, 20
RATES = (0.05, 0.02, 0.1)  # The likeliest first, since a rate is dropped once it falls behind.
WORK = Work(name="784-1000-1000-10, 2 seeds", hidden=(1000, 1000), seeds=2, rates=(), steps=500)
AS_PYTORCH = "--init_scale=0.02"  # Its 1 / sqrt(3 * fan_in), for these widths.
SUBMATRIX = ("--noise=fixed_count", "--mask_per=batch", "--update=matched")
STEPS = {
    "jaxdrop, dense": (AS_PYTORCH,),
    "jaxdrop, matched submatrix": (AS_PYTORCH, *SUBMATRIX),
    "jaxdrop, dense, He's weights": (),
    "jaxdrop, matched submatrix, He's weights": SUBMATRIX,
}


def tables(scratch: Path) -> Iterator[Table]:
    def jaxdrop(*flags: str) -> Callable[[Work], Contender]:
        return lambda work: ours.chunks(work, "--scaling=train", *flags)

    entries = {name: jaxdrop(*flags) for name, flags in STEPS.items()}
    if race.has_torch():
        data = race.mnist_for_torch(scratch)
        entries["PyTorch loop"] = lambda work: race.torch("loop", work, data)
    rows = [[f"{WORK.name}, to {ERROR:.0%}", "best rate", "epochs", "s an epoch", "s a run"]]
    for name, make in entries.items():
        best, row = MOST_EPOCHS + 1, ["", f"over {MOST_EPOCHS}", "", ""]
        for rate in RATES:
            epochs, pace = _train(make(dataclasses.replace(WORK, rates=(rate,))), best - 1)
            if epochs:
                best, row = epochs, [str(rate), str(epochs), f"{pace:.2f}", f"{epochs * pace:.1f}"]
        rows.append([name, *row])
    yield rows


def _train(contender: Contender, most: int) -> tuple[int | None, float]:
    """The epochs until every seed is at the error, and a run's median seconds for one."""
    seconds = []
    for epoch in range(1, most + 1):
        seconds.append(race.seconds_of(contender.turn) / WORK.seeds)
        if contender.error() <= ERROR:
            return epoch, statistics.median(seconds)
    return None, math.nan
