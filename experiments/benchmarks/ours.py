"""jaxdrop's contenders. All take their plan from the flags of `jaxdrop run`."""

import dataclasses
import queue
import threading
from pathlib import Path
from typing import Any
from unittest import mock

from experiments.benchmarks.work import Contender, Work
from jaxdrop.cli.commands import make_request
from jaxdrop.cli.flags import parse
from jaxdrop.settings.build import KEEPS
from jaxdrop.sweeps.live import LiveChunk
from jaxdrop.sweeps.plan import Plan
from jaxdrop.sweeps.request import Request
from jaxdrop.sweeps.runner import Runner, planned


def request_for(work: Work, *flags: str) -> Request:
    model = f"--hidden={'/'.join(map(str, work.hidden))}" if work.hidden else "--model=softmax"
    rates = f"--learning_rate={','.join(map(str, work.rates))}"
    arguments = ["--dataset=mnist", "--epochs=100", model, rates, f"--num_seeds={work.seeds}"]
    return make_request(parse("run", [*arguments, *flags]))


def command(work: Work, folder: Path) -> Contender:
    """The command's whole loop, checkpoints included, paused after each epoch."""
    request = request_for(work, "--eval_every=100")
    go: queue.Queue[bool] = queue.Queue()
    done: queue.Queue[Any] = queue.Queue()
    end_epoch = LiveChunk.end_epoch

    def pause(live: LiveChunk) -> Any:
        if live.family.request is request:  # The patch outlasts the race.
            done.put(None)
            go.get()
        return end_epoch(live)

    def train() -> None:
        go.get()
        with planned(request, folder) as plan, mock.patch.object(LiveChunk, "end_epoch", pause):
            Runner(plan).run()

    def turn() -> None:
        go.put(True)
        done.get(timeout=600)

    threading.Thread(target=train, daemon=True).start()
    # Its latest checkpoint is what a resumed sweep would start from.
    return Contender(turn, lambda: _worst_error(_live_chunks(request, folder)))


def chunks(work: Work, folder: Path, *flags: str) -> Contender:
    """The command's own chunks and programs, taking turns so that every run advances."""
    request = request_for(work, *flags)
    if "--keep=1" in flags:  # Compiled in, so that "no dropout" really draws no masks.
        request = dataclasses.replace(request, static=lambda _: [*KEEPS, *request.implied])
    lives = _live_chunks(request, folder)

    def turn() -> None:
        for live in lives:
            left = work.steps
            while left:
                left -= live.train(left)

    return Contender(turn, lambda: _worst_error(lives))


def _live_chunks(request: Request, folder: Path) -> list[LiveChunk]:
    runner = Runner(plan := Plan(request, folder))
    (family,) = plan.families
    found: list[LiveChunk] = []
    for chunk in plan.unfinished.get(family, []) + runner.new_chunks(family):
        program, data = runner.program(family, chunk), found[0].data if found else None
        found.append(LiveChunk(program, chunk, plan.manifest.settings, folder, data))
    return found


def _worst_error(lives: list[LiveChunk]) -> float:
    return max(float(live.evaluate()["validation_error"].max()) for live in lives)
