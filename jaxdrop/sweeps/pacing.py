"""The host's loop around a compiled program: pacing, checkpoints and signals."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from jaxdrop.store.points import Row
from jaxdrop.sweeps.trainer import Trainer

SLICE_SECONDS = 1.5  # The host regains control about this often, also within a long epoch.
CHECKPOINT_SECONDS = 6.0  # Leaves room for one more slice and an evaluation within 10 s.
CHECKPOINT_SHARE = 0.02  # Of the time; slower checkpoints are spaced further apart.
FIRST_SLICE = 4


def train_to_the_end(
    trainer: Trainer,
    save: Callable[[], None],
    steps_a_slice: int,
    on_rows: Callable[[list[Row]], None],
    on_steps: Callable[[int], None],
) -> int:
    """Returns the steps that fill a slice, for the next chunk of the same program."""
    next_checkpoint = time.monotonic() + CHECKPOINT_SECONDS
    with _signals_deferred() as received:
        while True:
            if not trainer.finished:
                began = time.perf_counter()
                count = trainer.train(steps_a_slice)
                took = time.perf_counter() - began
                if count == steps_a_slice or took > SLICE_SECONDS:
                    steps_a_slice = max(int(count * SLICE_SECONDS / took), 1)
                if trainer.between_epochs and (rows := trainer.end_epoch()):
                    on_rows(rows)
                on_steps(count)
            if trainer.finished or received or time.monotonic() >= next_checkpoint:
                began = time.monotonic()
                save()
                took = time.monotonic() - began
                next_checkpoint = began + max(CHECKPOINT_SECONDS, took / CHECKPOINT_SHARE)
            if trainer.finished or received:
                return steps_a_slice


@contextlib.contextmanager
def _signals_deferred() -> Iterator[list[int]]:
    """Holds back Ctrl-C and SIGTERM until the block ends. A second one acts at once."""
    received: list[int] = []
    previous: dict[int, Any] = {}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def note(number: int, _: object) -> None:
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
