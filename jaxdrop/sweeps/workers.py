"""The threads of a sweep, and how they stop. Compiling and training release Python's lock."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from jaxdrop.sweeps import devices


class Workers:
    """Make it with `workers()`.

    Attributes:
        compilers, trainers: A pool for each kind of work.
        stopping: Once it is set, each chunk saves itself and returns.
    """

    def __init__(self) -> None:
        self.compilers = ThreadPoolExecutor(devices.host_cores(), "jaxdrop-compile")
        self.trainers = ThreadPoolExecutor(devices.cores(), "jaxdrop-train")
        self.stopping = threading.Event()
        self._running: dict[Future, Callable[[Future], None]] = {}

    def submit(self, train: Callable[[], None], when_done: Callable[[Future], None]) -> None:
        """`when_done` is called by `wait_for_fewer_than`, and so in the caller's thread."""
        self._running[self.trainers.submit(train)] = when_done

    def wait_for_fewer_than(self, chunks: int) -> None:
        """If they are stopping, it waits for all, among which is the error that stopped them."""
        while len(self._running) >= (1 if self.stopping.is_set() else chunks):
            for future in wait(self._running, return_when=FIRST_COMPLETED).done:
                self._running.pop(future)(future)


@contextlib.contextmanager
def workers() -> Iterator[Workers]:
    """However the block ends, running chunks save themselves, and queued work is cancelled."""
    pools = Workers()
    try:
        yield pools
    finally:
        pools.stopping.set()
        pools.compilers.shutdown(wait=False, cancel_futures=True)
        pools.trainers.shutdown(cancel_futures=True)


class _Terminated(BaseException):
    pass


@contextlib.contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """SIGTERM would end the process at once. This lets the block clean up, and then ends it."""

    def unwind(*_: object) -> None:
        raise _Terminated

    is_main = threading.current_thread() is threading.main_thread()
    if not (is_main and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL):
        yield
        return
    signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    except _Terminated:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
        raise SystemExit(128 + signal.SIGTERM) from None  # A container's first process survives it.
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
