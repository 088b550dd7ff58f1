"""Showing what a sweep is doing, and how long it has left."""

import sys
import time

from tqdm import tqdm

_LINE_SECONDS = 10  # Between progress lines, when they go to a file.
_SETTLED_SECONDS = 1.0  # Of training, before which its pace is not trusted.


class Progress:
    """A bar on a terminal or in a notebook. Elsewhere it prints plain `lines`, or nothing.

    Compiling and training are timed apart, since the one says nothing about the other's pace.
    """

    def __init__(self, work: float, programs: int, *, lines: bool) -> None:
        self._work, self._programs = work or 1, programs
        self._done = self._training = self._compiling = 0.0
        self._compiled = 0
        self._began = self._last = self._shown = time.monotonic()
        self._bar = None
        if programs and (sys.stderr.isatty() or "ipykernel" in sys.modules):
            self._bar = tqdm(total=1000, bar_format="|{bar:20}| {desc}", file=sys.stderr)
        self._lines = lines and self._bar is None

    def compiling(self) -> None:
        self._last = time.monotonic()
        text = f"compiling program {self._compiled + 1} of {self._programs}"
        self._show(text, line=self._compiled < 3 or self._last - self._shown >= _LINE_SECONDS)

    def compiled(self) -> None:
        self._compiled += 1
        self._compiling += self._lap()

    def trained(self, cost: float, steps: int) -> None:
        self._done += cost * steps
        self._training += self._lap()
        left = self.seconds_left()
        text = self._account() + ("" if left is None else f", {tqdm.format_interval(left)} left")
        self._show(text, line=self._last - self._shown >= _LINE_SECONDS and left is not None)

    def skipped(self, work: float) -> None:
        self._work = max(self._work - work, self._done, 1)

    def seconds_left(self) -> float | None:
        if self._training < _SETTLED_SECONDS or not self._done:
            return None
        compiling = self._compiling / max(self._compiled, 1) * (self._programs - self._compiled)
        return compiling + self._training * max(self._work / self._done - 1, 0)

    def close(self, *, finished: bool) -> None:
        if finished:
            self._done = self._work
            self._show(self._account(), line=True)
        if self._bar is not None:
            self._bar.close()

    def _lap(self) -> float:
        before, self._last = self._last, time.monotonic()
        return self._last - before

    def _account(self) -> str:
        elapsed = tqdm.format_interval(self._last - self._began)
        return f"training {min(self._done / self._work, 1):4.0%}, {elapsed} so far"

    def _show(self, text: str, *, line: bool) -> None:
        if self._bar is not None:
            self._bar.set_description_str(text, refresh=text.startswith("compiling"))
            self._bar.update(min(int(1000 * self._done / self._work), 1000) - self._bar.n)
        elif self._lines and line:
            self._shown = self._last
            print(text, file=sys.stderr, flush=True)
