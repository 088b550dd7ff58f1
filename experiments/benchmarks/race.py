"""jaxdrop against its peers and the machine's limits, in interleaved turns."""

import contextlib
import dataclasses
import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from experiments.benchmarks import ours, peer_flax
from experiments.benchmarks.work import ROOT, Contender, Work
from jaxdrop import load_dataset
from jaxdrop.analysis.tables import Table
from jaxdrop.sweeps.devices import cores

ROUNDS = 5
LEARNED = 0.2  # Chance is 0.9.
RATES = tuple(n / 200 for n in range(2, 10))
BIG = Work(name="784-1000-1000-10, one run", hidden=(1000, 1000), seeds=1, rates=(0.03,), steps=500)
SOFTMAX = Work(name="softmax, 8 seeds x 8 rates", hidden=(), seeds=8, rates=RATES, steps=100)
SMALL = Work(name="784-128-10, 8 seeds x 8 rates", hidden=(128,), seeds=8, rates=RATES, steps=50)
MASKED = ("--mask_per=batch", "--update=masked")
VARIANTS = {
    "dropout": (),
    "no dropout": ("--keep=1",),
    "masked, dense": MASKED,
    "masked, submatrix": (*MASKED, "--noise=fixed_count"),
    "bfloat16": ("--precision=bfloat16",),
}
Entries = dict[str, Callable[[], Contender]]


def big(scratch: Path) -> Iterator[Table]:
    command = {"jaxdrop run": partial(ours.command, BIG, scratch / "run")}
    yield _race(BIG, command | _peers(BIG, scratch), with_limits=True)


def grids(scratch: Path) -> Iterator[Table]:
    for work in (SOFTMAX, SMALL):
        yield _race(work, {"jaxdrop": partial(ours.chunks, work)} | _peers(work, scratch))


def variants(_: Path) -> Iterator[Table]:
    """Ours alone, on as many seeds as fill the devices."""
    on_cpu = jax.default_backend() == "cpu"
    seeds = cores() if on_cpu else 250
    work = dataclasses.replace(BIG, name=f"784-1000-1000-10, {seeds} seeds", seeds=seeds, steps=100)
    flags = VARIANTS | ({} if on_cpu else {"tensorfloat32": ("--precision=tensorfloat32",)})
    entries: Entries = {k: partial(ours.chunks, work, *v) for k, v in flags.items()}
    yield _race(work, entries, with_limits=not on_cpu)


def _peers(work: Work, scratch: Path) -> Entries:
    entries: Entries = {"Flax loop": partial(peer_flax.loop, work, load_dataset("mnist"))}
    for kind in ("loop", "vmap")[: min(work.runs, 2)] if has_torch() else ():
        entries[f"PyTorch {kind}"] = partial(torch, kind, work, mnist_for_torch(scratch))
    return entries


def has_torch() -> bool:
    return bool(os.environ.get("JAXDROP_TORCH_PYTHON"))


def mnist_for_torch(scratch: Path) -> Path:
    splits = load_dataset("mnist").splits
    arrays: Any = {f"{p}_{k}": split[p == "y"] for k, split in splits.items() for p in "xy"}
    np.savez(path := scratch / "mnist.npz", **arrays)
    return path


def torch(kind: str, work: Work, data: Path) -> Contender:
    """A child process, which ends when its standard input is closed."""
    device = "cpu" if jax.default_backend() == "cpu" else "cuda"
    command = [os.environ["JAXDROP_TORCH_PYTHON"], "-m", "experiments.benchmarks.peer_torch"]
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    arguments = [kind, device, json.dumps(vars(work)), str(data)]
    child: Any = subprocess.Popen([*command, *arguments], cwd=ROOT, **pipes)

    def ask(part: str) -> float:
        print(part, file=child.stdin, flush=True)
        return float(child.stdout.readline())

    return Contender(partial(ask, "turn"), partial(ask, "error"), child.communicate)


def seconds_of(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    jax.block_until_ready(action())
    return time.perf_counter() - began


def _limits(work: Work) -> dict[str, Callable[[], float]]:
    """The seconds that a step's arithmetic, and its memory traffic, would take at peak rates."""
    on_cpu = jax.default_backend() == "cpu"
    side = 2048 if on_cpu else 8192
    square, long = jnp.ones((side, side)), [jnp.ones(2**26)]
    products: list[Callable] = [
        partial(jax.jit(partial(jnp.matmul, precision="highest")), square, square)
    ]
    if on_cpu:  # NumPy's BLAS can beat XLA's own, and the limit is the machine's.
        products.append(partial(np.matmul, np.array(square), np.array(square)))
    negate = jax.jit(jnp.negative, donate_argnums=0)

    def sweep_memory() -> jax.Array:
        long.append(negate(long.pop()))
        return long[0]

    def fastest(action: Callable[[], object]) -> float:
        return min(seconds_of(action) for _ in range(3))

    # Weights are read forwards and backwards; weights and velocities are read and written.
    traffic = 6 * 4 * work.weights
    return {
        "limit: matmul": lambda: work.flops_a_step * min(map(fastest, products)) / (2 * side**3),
        "limit: memory": lambda: traffic * fastest(sweep_memory) / (2 * 4 * 2**26),
    }


def _race(work: Work, entries: Entries, *, with_limits: bool = False) -> Table:
    contenders, first_turn = {}, {}
    with contextlib.ExitStack() as at_the_end:
        for name, make in entries.items():
            began = time.perf_counter()
            contenders[name] = make()
            at_the_end.callback(contenders[name].stop)
            contenders[name].turn()
            first_turn[name] = time.perf_counter() - began
        return _take_turns(work, contenders, first_turn, with_limits)


def _take_turns(
    work: Work, contenders: dict[str, Contender], first_turn: dict[str, float], with_limits: bool
) -> Table:
    def timer(contender: Contender) -> Callable[[], float]:
        return lambda: seconds_of(contender.turn) / (work.steps * work.runs)

    timers = {name: timer(c) for name, c in contenders.items()} | (
        _limits(work) if with_limits else {}
    )
    times: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(ROUNDS):
        for name, measure in timers.items():
            time.sleep(0.2)  # Lets the last contender's threads stop spinning.
            times[name].append(measure())

    header = [work.name, "µs a step and run", "range", "ratio to first", "set-up s", "error %"]
    rows = []
    for name, seconds in times.items():
        median = statistics.median(seconds)
        ratios = [a / b for a, b in zip(seconds, next(iter(times.values())), strict=True)]
        row = [
            name,
            f"{1e6 * median:,.0f}",
            f"{1e6 * min(seconds):,.0f} to {1e6 * max(seconds):,.0f}",
        ]
        row += [f"{statistics.median(ratios):.2f}", "", ""]
        if name in contenders:
            if not (error := contenders[name].error()) < LEARNED:
                raise RuntimeError(f"{name} did not learn {work.name}: its error is {error:.0%}.")
            set_up = max(first_turn[name] - median * work.steps * work.runs, 0)
            row[-2:] = f"{set_up:.1f}", f"{100 * error:.1f}"
        rows.append(row)
    return [header, *rows]
