"""Where the time of a 100-epoch run goes, and whether it slows down."""

import contextlib
import io
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax

from jaxdrop.analysis.tables import Table
from jaxdrop.cli.main import main
from jaxdrop.sweeps.trainer import Trainer


def tables(folder: Path) -> Iterator[Table]:
    seeds = 1 if jax.default_backend() == "cpu" else 250
    epochs: Any = Counter()
    train = Trainer.train

    def timed(trainer: Trainer, most: int) -> int:
        first, began = trainer.step, time.perf_counter()
        count = train(trainer, most)
        took = time.perf_counter() - began
        for step in range(first, first + count):  # A call may end in a later epoch.
            epochs[step // trainer.job.family.steps_per_epoch] += took / count
        return count

    with (
        mock.patch.object(Trainer, "train", timed),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        began = time.perf_counter()
        flags = ["--dataset=mnist", "--hidden=1000/1000", "--epochs=100", f"--num_seeds={seeds}"]
        if main(["run", *flags, f"--workdir={folder}"]):
            raise RuntimeError("The long run failed.")
        total = time.perf_counter() - began

    early, late = (statistics.median(epochs[e] for e in range(s, s + 10)) for s in (1, 90))
    training = sum(epochs.values())
    yield [
        [f"784-1000-1000-10, 100 epochs, {seeds} seed{'s' * (seeds > 1)}", "seconds", "share"],
        ["the whole command", f"{total:.1f}", ""],
        ["training steps", f"{training:.1f}", f"{training / total:.1%}"],
        [
            "all else, from loading to the report",
            f"{total - training:.1f}",
            f"{1 - training / total:.1%}",
        ],
        ["median of epochs 2 to 11", f"{early:.2f}", ""],
        ["median of epochs 91 to 100", f"{late:.2f}", f"{late / early:.0%} of the above"],
    ]
