"""The host's loop around a compiled program: pacing, checkpoints and signals."""

import contextlib
import dataclasses
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from jaxdrop.errors import warn
from jaxdrop.sweeps.cohort import Cohort
from jaxdrop.updates import freezes

SLICE_SECONDS = 1.5  # The host regains control about this often, also within a long epoch.
CHECKPOINT_SECONDS = 6.0  # Leaves room for one more slice and an evaluation within 10 s.
CHECKPOINT_SHARE = 0.02  # Of the time; slower checkpoints are spaced further apart.
_NOTHING_FROZEN = 1e-3

Callback = Callable[[list[dict[str, Any]]], None]


@dataclasses.dataclass(kw_only=True)
class Engine:
    """Takes the cohorts of one program to their end, learning its pace as it goes."""

    eval_every: int | None
    save_weights: bool
    callback: Callback | None
    progress: Callable[[float], None]
    _steps_a_slice: int = 4
    _warned: set[str] = dataclasses.field(default_factory=set)

    def finish(self, cohort: Cohort) -> None:
        family = cohort.family
        step_cost = len(cohort.runs) * family.epoch_cost / family.steps_per_epoch
        next_checkpoint = time.monotonic() + CHECKPOINT_SECONDS
        with _signals_deferred() as received:
            while not cohort.finished:
                self.progress(self._train_a_slice(cohort) * step_cost)
                if cohort.step % family.steps_per_epoch == 0:
                    self._end_epoch(cohort)
                if cohort.finished or received or time.monotonic() >= next_checkpoint:
                    began = time.monotonic()
                    cohort.save(weights=self.save_weights)
                    took = time.monotonic() - began
                    next_checkpoint = began + max(CHECKPOINT_SECONDS, took / CHECKPOINT_SHARE)
                if received:
                    break
        self.progress((family.steps - cohort.step) * step_cost)  # If every run diverged.

    def _train_a_slice(self, cohort: Cohort) -> int:
        began = time.perf_counter()
        count = cohort.train(self._steps_a_slice)
        took = time.perf_counter() - began
        if count == self._steps_a_slice or took > SLICE_SECONDS:
            self._steps_a_slice = max(int(count * SLICE_SECONDS / took), 1)
        return count

    def _end_epoch(self, cohort: Cohort) -> None:
        rows = cohort.end_epoch(self.eval_every or math.ceil(cohort.family.epochs / 10))
        if freezes(cohort.family.state.opt_state):
            idle = {row["arm"] for row in rows if row["frozen_fraction"] < _NOTHING_FROZEN}
            for arm in sorted(idle - self._warned):
                warn(
                    f"The masked update of arm {arm!r} freezes practically nothing, so it equals "
                    "the standard one. It needs units that a whole batch drops: use "
                    '--mask_per=batch (per="batch"), a keep below 1, and non-Gaussian noise.'
                )
            self._warned |= idle
        if rows and self.callback:
            self.callback(rows)


@contextlib.contextmanager
def _signals_deferred() -> Iterator[list[int]]:
    """Holds back Ctrl-C and SIGTERM until the block ends. A second one acts at once."""
    received: list[int] = []
    previous: dict[int, Any] = {}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def note(number: int, _: Any) -> None:
        received.append(number)
        restore()

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                previous[number] = signal.signal(number, note)
    try:
        yield received
    finally:
        restore()
    if received:
        signal.raise_signal(received[0])
        raise KeyboardInterrupt  # The caller's own handler returned, but the chunk has stopped.
